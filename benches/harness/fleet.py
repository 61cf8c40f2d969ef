"""What one gate's requests cost the fleet's server."""

import math
import re
import subprocess
import time
from argparse import Namespace
from dataclasses import dataclass

from report import number, progress, say, table
from rig import LOAD_CORE, Failure, Load, Rig, Sample, Server, free_port, version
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
NAMES = [*WORKLOADS, "cluster"]
SHARDS = 3
# How busy a shard may be on average, which leaves room for peaks and for replication.
SHARD_LOAD = 0.5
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
                rows.append(measure(inner, sites, start(inner), workload, options))
    head = ["request", "round trips", "server CPU, µs", "gate CPU, µs"]
    table("Per request", [*head, "server cores at 10⁹ a day", "server bytes per origin"], rows)
    if "cluster" in options.workloads:
        progress("a Cluster")
        with rig.inner() as inner:
            measure_cluster(inner, sites, options)


def start(rig: Rig, is_shard: bool = False) -> Server:
    port, redis = free_port(), debian("redis-server", "redis-server")
    command = [redis, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    if is_shard:
        command += ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
        command += ["--cluster-config-file", f"nodes-{port}.conf"]
    return rig.start(command, port, LOAD_CORE)


def cli(redis: Server, *words: str) -> str:
    command = [debian("redis-cli", "redis-tools"), "-p", str(redis.port), *words]
    return subprocess.check_output(command, text=True, timeout=60)


def measure_cluster(rig: Rig, sites: Sites, options: Namespace) -> None:
    shards = [start(rig, is_shard=True) for _ in range(SHARDS)]
    addresses = [f"127.0.0.1:{shard.port}" for shard in shards]
    cli(shards[0], "--cluster", "create", *addresses, "--cluster-yes")
    deadline = time.monotonic() + 60
    while not all("state:ok" in cli(shard, "cluster", "info") for shard in shards):
        if time.monotonic() > deadline:
            raise Failure("the Cluster did not form")
        time.sleep(0.1)
    proxy = gate(rig, sites, WORKLOADS["new"].delay, f'fleet.url = "redis://{addresses[0]}"')
    load = {**sites.many(options.origins, [SMALL]), "connections": WORKLOADS["new"].connections}
    sample, used = usage_under(rig, proxy, load, shards, options)

    scripts, cpu = sum(it.scripts for it in used), sum(it.cpu for it in used)
    rows = [
        [str(index), f"{it.scripts / scripts:.1%}", f"{it.cpu / cpu:.1%}"]
        for index, it in enumerate(used, 1)
    ]
    table("New origins on a Cluster", ["shard", "round trips", "CPU"], rows)
    cores = cpu / sample.requests * BILLION_A_DAY
    say(
        f"A request takes {cpu / sample.requests * 1e6:.0f} µs of the shards' CPU and "
        f"{sample.cpu_each * 1e6:.0f} µs of the gate's. 10⁹ a day need {cores:.2f} cores: "
        f"{math.ceil(cores / SHARD_LOAD)} shards at {SHARD_LOAD:.0%} load."
    )


def measure(
    rig: Rig, sites: Sites, redis: Server, workload: Workload, options: Namespace
) -> list[str]:
    proxy = gate(rig, sites, workload.delay, f'fleet.url = "redis://127.0.0.1:{redis.port}"')
    load = {**sites.many(workload.known or options.origins, [SMALL])}
    load["connections"] = workload.connections
    if workload.known:
        rig.measure(proxy, load, 60)
        del load["visits"]

    sample, [used] = usage_under(rig, proxy, load, [redis], options)
    trips, cpu, memory = (it / sample.requests for it in (used.scripts, used.cpu, used.memory))
    return [
        workload.title,
        f"{trips:.2f}",
        f"{cpu * 1e6:.1f}",
        number(sample.cpu_each * 1e6),
        f"{cpu * BILLION_A_DAY:.2f}",
        "" if workload.known else number(memory),
    ]


@dataclass
class Usage:
    time: float
    # Each round trip of the gate is one script.
    scripts: float
    cpu: float
    memory: int

    @staticmethod
    def of(redis: Server) -> "Usage":
        info = cli(redis, "info", "all")
        scripts = sum(map(int, re.findall(r"cmdstat_eval\w*:calls=(\d+)", info)))
        memory = int(re.findall(r"used_memory:(\d+)", info)[0])
        return Usage(time.monotonic(), scripts, redis.cpu(), memory)


def usage_under(
    rig: Rig, proxy: Server, load: Load, servers: list[Server], options: Namespace
) -> tuple[Sample, list[Usage]]:
    """What the load adds at each server, beyond what the idle gate's heartbeat does."""
    idle = list(map(Usage.of, servers))
    time.sleep(1)
    before = list(map(Usage.of, servers))
    sample = rig.measure(proxy, load, options.rounds * options.seconds)
    return sample, list(map(added, idle, before, map(Usage.of, servers)))


def added(idle: Usage, before: Usage, after: Usage) -> Usage:
    spans = (after.time - before.time) / (before.time - idle.time)
    scripts = after.scripts - before.scripts - (before.scripts - idle.scripts) * spans
    cpu = after.cpu - before.cpu - (before.cpu - idle.cpu) * spans
    seconds, memory = after.time - before.time, after.memory - before.memory
    return Usage(seconds, max(scripts, 1e-9), max(cpu, 1e-9), memory)
