"""What one gate's requests cost the fleet's server."""

import re
import subprocess
import time
from argparse import Namespace
from dataclasses import dataclass

from report import number, progress, say, table
from rig import LOAD_CORE, Rig, Server, free_port, version
from sites import SMALL, Sites, gate, gate_version
from tools import debian


@dataclass
class Workload:
    title: str
    delay: str
    # The origins that it goes round, which the gate has seen before; None is always a new one.
    known: int | None
    connections: int = 64


WORKLOADS = {
    "hit": Workload("cache hit, no delay", "0s", 500),
    "paced": Workload("paced, slot free", "10ms", 500),
    "queued": Workload("paced, queued on one host", "10ms", 1, connections=8),
    "new": Workload("first on a new origin, paced", "1s", None),
}
NAMES = list(WORKLOADS)
BILLION_A_DAY = 1e9 / 86400


def run(rig: Rig, options: Namespace) -> None:
    redis = debian("redis-server", "redis-server")
    say("## The fleet's server")
    say(f"{gate_version(rig)}, {version('Redis', redis, '--version')}. Heartbeats are subtracted.")
    sites, rows = Sites(rig), []
    for name, workload in WORKLOADS.items():
        if name in options.workloads:
            progress(workload.title)
            with rig.inner() as inner:
                port = free_port()
                command = [redis, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
                server = inner.start(command, port, LOAD_CORE)
                rows.append(measure(inner, sites, server, workload, options))
    head = ["request", "round trips", "server CPU, µs", "gate CPU, µs"]
    table("Per request", [*head, "server cores at 10⁹ a day", "server bytes per origin"], rows)


def measure(
    rig: Rig, sites: Sites, redis: Server, workload: Workload, options: Namespace
) -> list[str]:
    proxy = gate(rig, sites, workload.delay, f'fleet.url = "redis://127.0.0.1:{redis.port}"')
    seconds = options.rounds * options.seconds
    load = {**sites.many(workload.known or options.origins, [SMALL])}
    load["connections"] = workload.connections
    if workload.known:
        rig.measure(proxy, load, 60)
        del load["visits"]

    start = Usage.of(redis)
    time.sleep(1)
    before = Usage.of(redis)
    sample = rig.measure(proxy, load, seconds)
    after = Usage.of(redis)

    idle_spans = (after.time - before.time) / (before.time - start.time)
    trips = after.scripts - before.scripts - (before.scripts - start.scripts) * idle_spans
    cpu = after.cpu - before.cpu - (before.cpu - start.cpu) * idle_spans
    trips, cpu, memory = (it / sample.requests for it in (trips, cpu, after.memory - before.memory))
    cpu = max(cpu, 0)
    return [
        workload.title,
        f"{max(trips, 0):.2f}",
        f"{cpu * 1e6:.1f}",
        number(sample.cpu_each * 1e6),
        f"{cpu * BILLION_A_DAY:.2f}",
        "" if workload.known else number(memory),
    ]


@dataclass
class Usage:
    time: float
    # Each round trip of the gate is one script.
    scripts: int
    cpu: float
    memory: int

    @staticmethod
    def of(redis: Server) -> "Usage":
        command = [debian("redis-cli", "redis-tools"), "-p", str(redis.port), "info", "all"]
        info = subprocess.check_output(command, text=True, timeout=10)
        scripts = sum(map(int, re.findall(r"cmdstat_eval\w*:calls=(\d+)", info)))
        memory = int(re.findall(r"used_memory:(\d+)", info)[0])
        return Usage(time.monotonic(), scripts, redis.cpu(), memory)
