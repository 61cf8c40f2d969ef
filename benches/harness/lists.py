"""The cost of a request when a list in the settings is long, against when it has ten entries."""

from argparse import Namespace
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass

from report import MIB, Goals, number, progress, say, table
from rig import Load, Rig, Server, cpu_ratios, microseconds
from sites import SMALL, Sites, drop_rotated_logs, gate, gate_version

SHORT = 10
GOAL = 1.2
ORIGINS = 100
CLIENT = '[[client]]\nname = "otter"\n'


@dataclass
class Workload:
    title: str
    length: int
    # Starts a gate whose list has this many entries before any that matches the load.
    start: Callable[[Rig, Sites, int], Server]
    # The value of Proxy-Authorization.
    authorization: str | None = None


def pattern(n: int) -> str:
    """Exact hosts and suffixes in turn, none of which the load asks for."""
    return f"{'*.' if n % 2 else ''}listed{n}.test"


def network(n: int) -> str:
    """Loopback ranges that are not adjacent, and do not hold 127.0.0.1."""
    return f"127.{1 + n // 256}.{n % 256}.0/25"


def blocked(rig: Rig, sites: Sites, length: int) -> Server:
    hosts = [pattern(n) for n in range(length)]
    return gate(rig, sites, more=f"[[site]]\nblock = true\nhosts = {hosts}")


def site_entries(rig: Rig, sites: Sites, length: int) -> Server:
    entries = (f'[[site]]\nhosts = "{pattern(n)}"\ndelay = "2s"\n' for n in range(length))
    return gate(rig, sites, more="".join(entries) + '[[site]]\nhosts = "*.test"')


def passwords(rig: Rig, sites: Sites, length: int) -> Server:
    entries = (f'[[client]]\nname = "c{n}"\npassword = "p{n}"\n' for n in range(length))
    return gate(rig, sites, more="".join(entries) + CLIENT + 'password = "secret"')


def networks(rig: Rig, sites: Sites, length: int) -> Server:
    entries = (f'[[client]]\nname = "c{n}"\nnetworks = "{network(n)}"\n' for n in range(length))
    return gate(rig, sites, more="".join(entries) + CLIENT + 'networks = "127.0.0.1"')


def upstream(rig: Rig, sites: Sites, length: int) -> Server:
    hosts = {pattern(n): "127.0.0.1" for n in range(length)}
    return gate(rig, sites, hosts=hosts, allow=[network(n) for n in range(length)])


BASIC = "Basic " + b64encode(b"otter:secret").decode()
WORKLOADS = {
    "blocked": Workload("blocked hosts", 1_000_000, blocked),
    "sites": Workload("[[site]] entries", 100_000, site_entries),
    "passwords": Workload("clients with passwords", 10_000, passwords, BASIC),
    "networks": Workload("clients with networks", 10_000, networks),
    "upstream": Workload("upstream.hosts and upstream.allow entries", 10_000, upstream),
}
NAMES = list(WORKLOADS)


def run(rig: Rig, options: Namespace) -> None:
    say("## Long lists in the settings")
    say(f"{gate_version(rig)}. Medians of {options.rounds} rounds of {options.seconds} s.")
    sites, goals, rows = Sites(rig), Goals(), []
    for name, workload in WORKLOADS.items():
        if name in options.workloads:
            with rig.inner() as inner:
                rows.append(compare(inner, sites, workload, options, goals))
    head = ["list", f"CPU per request with {SHORT}, µs", "with all, µs"]
    table("Lists", [*head, "CPU to start, s", "memory, MiB", "peak RSS, MiB"], rows)
    goals.print()


def compare(
    rig: Rig, sites: Sites, workload: Workload, options: Namespace, goals: Goals
) -> list[str]:
    title = f"{workload.length:,} {workload.title}"
    progress(title)
    short = workload.start(rig.enter_context(rig.inner()), sites, SHORT)
    long = workload.start(rig.enter_context(rig.inner()), sites, workload.length)
    start_seconds = long.cpu()

    first_visits = {**sites.many(ORIGINS, [SMALL]), "authorization": workload.authorization}
    for server in short, long:
        rig.measure(server, first_visits, 60)
    load: Load = {**first_visits, "visits": None, "warm": True}
    servers = {"short": short, "long": long}
    samples = rig.interleave(servers, load, options.rounds, options.seconds, drop_rotated_logs)

    goals.add_ratios(f"CPU, {title} ÷ {SHORT}", cpu_ratios(samples["long"], samples["short"]), GOAL)
    costs = [microseconds(samples[name]) for name in servers]
    memory = [long.memory() / MIB, long.peak_memory() / MIB]
    return [title, *map(number, [*costs, start_seconds, *memory])]
