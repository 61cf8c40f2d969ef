"""The gate beside other proxies: cost per request and per idle connection."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from report import KIB, MIB, Goals, number, progress, say, table
from rig import Rig, Sample, Server, cpu_ratios
from rivals import RIVALS, Rival
from sites import LARGE, PRIVATE, SMALL, Sites, drop_rotated_logs, gate, gate_version

GATE = Rival("crawlgate", lambda: "", "", lambda rig, sites, _: gate(rig, sites))
BASELINE = "baseline"


@dataclass
class Workload:
    title: str
    path: str
    # The most CPU that the gate may use, as a multiple of a peer's.
    goals: dict[str, float]
    tls: bool = False
    reconnect: bool = False


RELAY = {"nginx": 1.3, "Traffic Server": 0.8, "Squid": 0.4}
WORKLOADS = {
    "small": Workload("1 KB", SMALL, RELAY),
    "large": Workload("100 KB", LARGE, RELAY),
    "refused": Workload("refused", PRIVATE, {"nginx": 1.6, "Traffic Server": 0.8}),
    "https": Workload("HTTPS 1 KB", SMALL, {"Squid": 0.35, "mitmproxy": 0.03}, tls=True),
    "connect": Workload("CONNECT and handshake", SMALL, {"Squid": 0.1}, tls=True, reconnect=True),
}
# Whether it is over TLS, and the goal in KiB.
IDLE = {"idle": (False, 20), "idle-tls": (True, 32)}
NAMES = [*WORKLOADS, *IDLE]

FIGURES: dict[str, Callable[[Sample], float]] = {
    "CPU per request, µs": lambda sample: sample.cpu_each * 1e6,
    "Requests per second": lambda sample: sample.rate,
    "p99, ms": lambda sample: sample.p99 * 1e3,
}


def run(rig: Rig, options: Namespace) -> None:
    rivals = [RIVALS[name] for name in options.peers]
    if options.baseline:
        rivals.insert(0, baseline(options.baseline.resolve()))
    say("## Beside other proxies")
    say(
        ", ".join([gate_version(rig), *(rival.version() for rival in rivals)])
        + f". Medians of {options.rounds} rounds of {options.seconds} s."
    )
    if "nginx" in options.peers:
        say("nginx cannot intercept: its TLS figures are for TLS ended directly, with no CONNECT.")
    sites, goals = Sites(rig), Goals()
    if workloads := [it for name, it in WORKLOADS.items() if name in options.workloads]:
        with rig.inner() as servers:
            requests(servers, sites, [GATE, *rivals], workloads, options, goals)
    idle(rig, sites, [GATE, *rivals], options, goals)
    goals.print()


def baseline(program: Path) -> Rival:
    """Another build of crawlgate, with the same settings."""

    def start(rig: Rig, sites: Sites, _: str) -> Server:
        return gate(rig.enter_context(Rig(program, rig.load)), sites)

    return Rival(BASELINE, lambda: str(program), "--version", start)


def requests(
    rig: Rig,
    sites: Sites,
    proxies: list[Rival],
    workloads: list[Workload],
    options: Namespace,
    goals: Goals,
) -> None:
    servers = {it.name: start(rig.enter_context(rig.inner()), sites, it) for it in proxies}
    samples: dict[str, dict[str, list[Sample]]] = {}
    for workload in workloads:
        load = {**sites.one(workload.path, workload.tls), "reconnect": workload.reconnect}
        names = [it.name for it in proxies if it.has_tls or not workload.tls]
        progress(f"{workload.title}: {', '.join(names)}")
        row = samples[workload.title] = rig.interleave(
            {name: servers[name] for name in names},
            load,
            options.rounds,
            options.seconds,
            drop_rotated_logs,
        )
        for name, limit in {BASELINE: 1, **workload.goals}.items():
            if name in row:
                ratios = cpu_ratios(row[GATE.name], row[name])
                goals.add_ratios(f"{workload.title}: CPU ÷ {name}", ratios, limit)

    for title, figure in FIGURES.items():
        rows = [
            [what, *(number(median(map(figure, row[it]))) if it in row else "" for it in servers)]
            for what, row in samples.items()
        ]
        table(title, ["workload", *servers], rows)
    memory = [number(server.memory() / MIB) for server in servers.values()]
    table("Memory after all rounds, MiB", list(servers), [memory])


def idle(rig: Rig, sites: Sites, proxies: list[Rival], options: Namespace, goals: Goals) -> None:
    rows = []
    for tls, limit in (it for name, it in IDLE.items() if name in options.workloads):
        kind = "TLS" if tls else "plain"
        sizes = {
            proxy.name: idle_bytes(rig, sites, proxy, tls, options.idle) / KIB
            for proxy in proxies
            if proxy.has_tls or not tls
        }
        rows.append([kind, *(number(sizes[it.name]) if it.name in sizes else "" for it in proxies)])
        goals.add(f"KiB per idle connection, {kind}", sizes[GATE.name], limit)
    table("Memory per idle connection, KiB", ["connection", *(it.name for it in proxies)], rows)


def idle_bytes(rig: Rig, sites: Sites, proxy: Rival, tls: bool, connections: int) -> float:
    """Uses a new process, since one that has been under load has free memory to reuse."""
    connections = min(connections, proxy.most_idle or connections)
    progress(f"{connections:,} idle {'TLS' if tls else 'plain'} connections: {proxy.name}")
    with rig.inner() as inner:
        server, load = start(inner, sites, proxy), sites.one(SMALL, tls)
        with rig.holding(server, load):
            before = server.memory()
            with rig.holding(server, {**load, "connections": connections}):
                return (server.memory() - before) / connections


def start(rig: Rig, sites: Sites, proxy: Rival) -> Server:
    return proxy.start(rig, sites, proxy.program())
