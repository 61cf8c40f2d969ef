#!/usr/bin/env python3
"""Runs a gate between faulty sites and vanishing clients on loopback, and checks its promises."""

import argparse
import itertools
import random
import resource
import shutil
import ssl
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from clients import HOSTS_PER_KIND, STAGES, Client, Crawl, visit
from gate import VARIANTS, Gate, Level, make_site_certificate
from sites import ROBOTS, Server

CLIENTS = 48
SCHEMES = ["http", "https"]
# The gate keeps an idle connection to a site for up to 35 s.
SETTLING_SECONDS = 50
# With no leak, the level after a wave wanders between 27 and 35 MiB.
MEMORY_SLACK_KIB = 8 * 1024
# Above this, the gate leaks or its allocator ignores `gate.MALLOC`, which makes the growth noise.
IDLE_MEMORY_KIB = 40 * 1024

# What went wrong, by check. A check whose list is empty has passed.
Findings = dict[str, list[str]]


def main() -> int:
    options = parse_options()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    home = Path(tempfile.mkdtemp(prefix="crawlgate-soak-"))
    make_site_certificate(home)
    gate = Gate(options.binary.resolve(), home)
    try:
        findings = soak(gate, options.seconds, options.keep_alive)
    finally:
        gate.stop()
    for check, found in findings.items():
        print(f"{'FAIL' if found else 'ok  '} {check}" + (f" ({len(found)})" if found else ""))
        for finding in found[:5]:
            print(f"       {finding.replace('a' * 2000, 'a…')}")
    if any(findings.values()):
        print(f"The gate's settings, state and logs are in {home}")
        return 1
    shutil.rmtree(home)
    return 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    binary = Path(__file__).resolve().parents[2] / "target/debug/crawlgate"
    parser.add_argument("--binary", type=Path, default=binary, help="the gate to test")
    parser.add_argument("--seconds", type=float, default=60, help="of load, over both waves")
    parser.add_argument(
        "--keep-alive", type=float, default=2, help="seconds until sites close an idle connection"
    )
    options = parser.parse_args()
    if not options.binary.is_file():
        parser.error(f"{options.binary} is not a file; run `cargo build`, or give --binary")
    return options


def soak(gate: Gate, seconds: float, keep_alive: float) -> Findings:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(gate.home / "site.pem", gate.home / "site.key")
    sites = {"http": Server(None, keep_alive), "https": Server(tls, keep_alive)}
    http1, http2 = (ssl.create_default_context(cafile=gate.home / "state/ca.pem") for _ in "12")
    http2.set_alpn_protocols(["h2"])
    crawl = Crawl(gate.port, {scheme: site.port for scheme, site in sites.items()}, http1, http2)

    time.sleep(1)
    start = gate.level()
    print(f"at the start: {start}", flush=True)
    warm_up(crawl)
    levels = []
    for number in (1, 2):
        wave(gate, crawl, seconds / 2)
        levels.append(settle(gate, crawl, start))
        print(f"after wave {number}: {levels[-1]}", flush=True)
    first, second = levels

    unserved = [scheme for scheme in SCHEMES if not serves(crawl, scheme)]
    time.sleep(0.5)
    # Read before the stop, which would end a request that is stuck and so record its response.
    records = gate.records()
    status = gate.stop()
    replay = gate.verify()
    grown = second.memory_kib - first.memory_kib
    return {
        "no panic": gate.panics(),
        "no disallowed request at a site": [u for site in sites.values() for u in site.disallowed],
        **check_log(records, [url for site in sites.values() for url in site.seen]),
        "the log verifies and replays": [replay.stdout + replay.stderr] * bool(replay.returncode),
        "descriptors return": [
            f"{level.descriptors}, from {start.descriptors}"
            for level in levels
            if level.descriptors > start.descriptors
        ],
        "memory returns": [str(level) for level in levels if level.memory_kib > IDLE_MEMORY_KIB],
        "memory does not grow": [f"{grown} KiB more after wave 2"] * (grown > MEMORY_SLACK_KIB),
        "no client waits for ever": crawl.unanswered,
        "no broken page passes as whole": crawl.garbled,
        "no reserved page passes": crawl.reserved,
        "the gate still serves": unserved,
        "the gate stops cleanly": [f"exit status {status}"] * bool(status),
        "every stage was reached": [stage for stage in STAGES if not crawl.stages[stage]],
    }


def warm_up(crawl: Crawl) -> None:
    """Fills the caches, so that what the second wave adds is a leak."""

    def touch(origin: tuple[str, str, int]) -> None:
        scheme, kind, n = origin
        visit(
            crawl, scheme, "warm-up", lambda it: it.set_host(kind, n).open().fetch("whole", "/open")
        )

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(touch, itertools.product(SCHEMES, ROBOTS, range(HOSTS_PER_KIND))))


def wave(gate: Gate, crawl: Crawl, seconds: float) -> None:
    end = time.monotonic() + seconds

    def run_clients() -> None:
        while time.monotonic() < end and gate.process.poll() is None:
            visit(crawl, random.choice(SCHEMES), *random.choice(list(STAGES.items())))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(run_clients) for _ in range(CLIENTS)]
        while wait(clients, timeout=1).not_done:
            gate.reload(random.choice([*VARIANTS, "not TOML"]))
    gate.configure(VARIANTS[0])
    gate.level()
    for client in clients:
        client.result()


def settle(gate: Gate, crawl: Crawl, start: Level) -> Level:
    """Waits for the gate to let go of what the wave left behind."""
    end = time.monotonic() + SETTLING_SECONDS
    while gate.level().descriptors > start.descriptors and time.monotonic() < end:
        time.sleep(0.2)
    level = gate.level()
    while crawl.silent:
        crawl.silent.pop().close()
    return level


def serves(crawl: Crawl, scheme: str) -> bool:
    statuses: list[int | None] = []

    def fetch(client: Client) -> None:
        client.set_host("plain").open()
        statuses.extend(client.fetch("whole", folder) for folder in ("/open", "/private"))

    visit(crawl, scheme, "last", fetch)
    return statuses == [200, 403]


def check_log(records: list[dict[str, Any]], seen: list[str]) -> Findings:
    decisions = [record for record in records if record["event"] == "decision"]
    forwarded = [d for d in decisions if d["verdict"] == "allow" or not d["enforced"]]
    retries = [record for record in records if record["event"] == "retry"]
    attempts = Counter(record["url"] for record in forwarded + retries)
    urls = Counter(d["url"] for d in decisions if "url" in d and d["method"] != "CONNECT")
    responses = Counter(record["id"] for record in records if record["event"] == "response")
    reasons = Counter(decision["reason"] for decision in decisions)
    reloads = sum(record["event"] == "reload" for record in records)
    print(f"{len(seen)} requests at sites, {reloads} reloads, {len(retries)} retries")
    print(f"{len(decisions)} decisions:", end=" ")
    print(", ".join(f"{count} {reason}" for reason, count in reasons.most_common()))
    unscanned = Counter(record["unscanned"] for record in records if "unscanned" in record)
    withheld = sum("withheld" in record for record in records)
    print(f"{withheld} pages withheld; unscanned: {dict(unscanned)}")
    return {
        "every request at a site has a decision or a retry": list(Counter(seen) - attempts),
        "no request has two decisions": [url for url, count in urls.items() if count > 1],
        "every forwarded request has one response": [
            f"{d['id']} {d['url']}" for d in forwarded if responses[d["id"]] != 1
        ],
    }


if __name__ == "__main__":
    sys.exit(main())
