"""Instructions per request in user space, as callgrind counts them."""

import json
import re
import shutil
import subprocess
import time
from argparse import Namespace
from pathlib import Path

import rivals
from report import Figures, progress, say
from rig import TIMEOUT, Failure, Rig, Server
from rivals import GATE, MAIN_PEERS
from sites import Sites
from tools import debian
from workloads import STORE_SECONDS, WORKLOADS, Workload, overfill_pool

NAMES = list(WORKLOADS)
# Handshakes are slow under callgrind, and each connection needs two.
CONNECTIONS = 16
USUAL_REQUESTS = 1024
# Fewer, where a request takes many more instructions.
REQUESTS = {"large": 512, "h2": 256, "connect": 64, "origin": 256, "origin-https": 64}
COUNTS, RATIOS = "Instructions per request", "The gate's instructions ÷ the peer's"


def run(rig: Rig, options: Namespace) -> None:
    peers = [name for name in MAIN_PEERS if name in options.peers]
    proxies = rivals.proxies(rig.gate, peers, options.baseline)
    say("## Instructions")
    say(", ".join(proxy.version() for proxy in proxies) + ". User space only, all threads.")
    sites, figures = Sites(rig), Figures()
    callgrind = [debian("valgrind", "valgrind"), "--tool=callgrind"]
    callgrind += ["--callgrind-out-file=callgrind.out", f"--vgdb-prefix={rig.home}/vgdb"]
    servers = {proxy.name: proxy.serve(rig, sites, callgrind) for proxy in proxies}
    for name in (name for name in NAMES if name in options.workloads):
        workload, counts = WORKLOADS[name], {}
        for proxy in (it.name for it in workload.among(proxies)):
            progress(f"{workload.title}: {proxy}")
            requests = REQUESTS.get(name, USUAL_REQUESTS)
            file = profile(rig, sites, proxy, servers[proxy], workload, requests)
            counts[proxy] = total(file) / requests
            figures.cells[COUNTS, workload.title, proxy] = [counts[proxy]]
            if proxy != GATE:
                figures.cells[RATIOS, workload.title, proxy] = [counts[GATE] / counts[proxy]]
            if options.profiles:
                options.profiles.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, options.profiles / f"{proxy}.{name}.{requests}.out")
            file.unlink()
    figures.print()


def profile(
    rig: Rig, sites: Sites, proxy: str, server: Server, workload: Workload, requests: int
) -> Path:
    """Callgrind's output for exactly `requests` requests, and the work that they put off."""
    warm_up(rig, sites, server, workload)
    load = {**workload.load(sites), "connections": CONNECTIONS, "seconds": TIMEOUT}
    load["visits"] = requests + (CONNECTIONS if load["warm"] else 0)
    with rig.generator(server, load) as generator:
        finish(server, workload)
        fetches = sites.robots_fetches()
        command(rig, server, "zero")
        if json.loads(generator.run(TIMEOUT, lambda: None))["requests"] != requests:
            raise Failure(f"{proxy} took over {TIMEOUT} s for {requests} requests")
        finish(server, workload)
        command(rig, server, "dump")
    workload.check_fetches(proxy, sites.robots_fetches() - fetches, requests)
    [file] = server.home.glob("callgrind.out.*")
    return file


def warm_up(rig: Rig, sites: Sites, server: Server, workload: Workload) -> None:
    """Fills the pool of connections to sites, so that none is opened needlessly while counting."""
    load = workload.load(sites)
    if workload.new_origins:
        command(rig, server, "instrumentation off")
        overfill_pool(rig, sites, server)
        command(rig, server, "instrumentation on")
    elif not load.get("reconnect"):
        spare = CONNECTIONS * 3 // 2
        rig.measure(server, {**load, "connections": spare, "visits": 4 * spare}, TIMEOUT)


def finish(server: Server, workload: Workload) -> None:
    if workload.new_origins:
        time.sleep(STORE_SECONDS)
    server.settle()


def command(rig: Rig, server: Server, words: str) -> None:
    vgdb = [debian("vgdb", "valgrind"), f"--vgdb-prefix={rig.home}/vgdb", f"--pid={server.pid}"]
    subprocess.run([*vgdb, *words.split()], check=True, capture_output=True, timeout=TIMEOUT)


def total(file: Path) -> int:
    if found := re.search(r"^totals: ([1-9]\d*)", file.read_text(), re.MULTILINE):
        return int(found[1])
    raise Failure("callgrind counted nothing")
