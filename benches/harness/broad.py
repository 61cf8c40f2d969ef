"""The gate on a broad crawl, and with many requests waiting on slow hosts."""

from argparse import Namespace
from itertools import pairwise
from math import ceil
from statistics import median

from footprint import Footprint
from report import MIB, Goals, number, progress, say, table
from rig import Failure, Rig
from sites import SMALL, Sites, drop_rotated_logs, gate, gate_version

# A crawl's size as a multiple of --origins, and whether it is over HTTPS.
CRAWLS = {"crawl": (1, False), "crawl-10x": (10, False), "crawl-https": (1, True)}
NAMES = [*CRAWLS, "slow"]

# They are counted for every host, and never reached.
BUDGETS = 'pacing.max_requests = 10000\npacing.max_bytes = "1GB"'
CACHE_MIB = 256
# limits.idle_upstream, both ends of the 64 requests in flight, and the gate's own files.
MOST_DESCRIPTORS = 1024 + 2 * 64 + 128
CRAWL_SECONDS = 1800
WAITING_PER_HOST = 20


def run(rig: Rig, options: Namespace) -> None:
    say("## A broad crawl")
    say(f"{gate_version(rig)}. Each origin has a robots.txt and one page of 1 KB. Budgets are on.")
    sites, goals = Sites(rig), Goals()
    costs, rows = {}, []
    for name, (scale, tls) in CRAWLS.items():
        if name in options.workloads:
            with rig.inner() as inner:
                costs[name], row = crawl(inner, sites, options.origins * scale, tls, goals)
            rows.append(row)
    head = ["origins", "CPU per origin, µs", "origins per second", "p99, ms", "peak RSS, MiB"]
    table("Crawls", [*head, "peak descriptors", "store, MiB"], rows)
    if "crawl" in costs and "crawl-10x" in costs:
        goals.add("CPU per origin at ten times the size", costs["crawl-10x"] / costs["crawl"], 1.3)
    if "slow" in options.workloads:
        with rig.inner() as inner:
            slow_hosts(inner, sites, options, goals)
    goals.print()


def crawl(rig: Rig, sites: Sites, origins: int, tls: bool, goals: Goals) -> tuple[float, list[str]]:
    title = f"{origins:,} over {'HTTPS' if tls else 'HTTP'}"
    progress(title)
    server = gate(rig, sites, more=f'robots.cache_size = "{CACHE_MIB}MiB"\n{BUDGETS}')
    footprint = Footprint(server, CACHE_MIB)
    fetches = sites.robots_fetches()
    sample = rig.measure(server, sites.many(origins, [SMALL], tls), CRAWL_SECONDS, footprint.watch)
    if sample.requests != origins:
        raise Failure(f"{title} took over {CRAWL_SECONDS} s; lower --origins")
    if (fetches := sites.robots_fetches() - fetches) != origins:
        raise Failure(f"{title} made {fetches:,} robots.txt fetches")

    cost, memory = sample.cpu / origins, server.peak_memory() / MIB
    files = [it for it in server.home.glob("state/*") if not it.name.startswith("audit")]
    store = sum(file.stat().st_size for file in files) / MIB
    goals.add(f"{title}: peak RSS, MiB", memory, footprint.limit_mib())
    goals.add(f"{title}: peak descriptors", footprint.descriptors, MOST_DESCRIPTORS)
    rate = origins / sample.seconds
    figures = [cost * 1e6, rate, sample.p99 * 1e3, memory, footprint.descriptors, store]
    return cost, [title, *map(number, figures)]


def slow_hosts(rig: Rig, sites: Sites, options: Namespace, goals: Goals) -> None:
    """Each round measures a fast host before, while and after requests wait on Crawl-delay."""
    title = f"{options.waiting:,} requests waiting"
    progress(title)
    server = gate(rig, sites)
    slow = sites.many(ceil(options.waiting / WAITING_PER_HOST), [SMALL], prefix="slow")
    # The first request to a host never waits.
    rig.measure(server, slow, CRAWL_SECONDS)

    def p99() -> float:
        return rig.measure(server, {**sites.one(SMALL), "connections": 16}, options.seconds).p99

    without, during = [p99()], []
    for _ in range(options.rounds):
        with rig.holding(server, {**slow, "connections": options.waiting, "park": True}):
            during.append(p99())
        without.append(p99())
        drop_rotated_logs(server)

    around = list(pairwise(without))
    ratio = median(it / (sum(pair) / 2) for it, pair in zip(during, around))
    noise = median(max(pair) / min(pair) for pair in around)
    row = [number(median(it) * 1e3) for it in (without, during)]
    table("Another host's p99, ms", ["nothing waiting", title], [row])
    goals.add(f"p99 with {title} ÷ without; the limit is the noise", ratio, noise)
