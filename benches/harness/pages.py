"""The cost of scanning a page for meta tags."""

import gzip
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

from markup import Writer
from report import Goals, number, progress, say, table
from rig import Failure, Load, Rig, cpu_ratios, microseconds
from sites import GZIPPED, SMALL, Sites, drop_rotated_logs, gate, gate_version

# This is for a page that is not compressed. Most of what the others cost is decompression.
GOAL = 1.5
# The same code runs in both gates, so this is the allowance for noise.
GOAL_WITHOUT_PURPOSE = 1.05
RESERVATION = b'<meta name="robots" content="noai">'
TRAINING, OFF = 'purposes = ["ai-train"]\n', "page_signals = false\n"
GATES = {
    "scanning": TRAINING,
    "scanning off": TRAINING + OFF,
    "no purpose": "",
    "no purpose, off": OFF,
}


@dataclass
class Workload:
    title: str
    # Gives the size that is to be 100 KB.
    size: Callable[[bytes], int]
    is_gzipped: bool = True


WORKLOADS = {
    "page-plain": Workload("100 KB, not compressed", len, is_gzipped=False),
    "page": Workload("100 KB before gzip", len),
    "page-sent": Workload("100 KB after gzip", lambda page: len(gzip.compress(page))),
}
NAMES = list(WORKLOADS)


def run(rig: Rig, options: Namespace) -> None:
    say("## Scanning pages")
    say(f"{gate_version(rig)}. Medians of {options.rounds} rounds of {options.seconds} s.")
    sites, goals, rows = Sites(rig), Goals(), []
    gates = {
        name: gate(rig.enter_context(rig.inner()), sites, more=more) for name, more in GATES.items()
    }
    for name, workload in WORKLOADS.items():
        if name not in options.workloads:
            continue
        progress(workload.title)
        page = Writer().page(workload.size, "index, follow")
        reserved = serve(sites, f"{name}-reserved", workload, page + RESERVATION)
        try:
            rig.measure(gates["scanning"], {**reserved, "status": 403, "size": None}, 0.1)
        except Failure as failure:
            raise Failure("the gate does not read the whole page") from failure

        load = serve(sites, name, workload, page)
        samples = rig.interleave(gates, load, options.rounds, options.seconds, drop_rotated_logs)
        comparisons = [("no purpose", "no purpose, off", GOAL_WITHOUT_PURPOSE)]
        if not workload.is_gzipped:
            comparisons.append(("scanning", "scanning off", GOAL))
        for one, other, goal in comparisons:
            ratios = cpu_ratios(samples[one], samples[other])
            goals.add_ratios(f"CPU, {workload.title}: {one} ÷ {other}", ratios, goal)
        costs = [number(microseconds(samples[name])) for name in gates]
        rows.append([workload.title, f"{load['size']:,}", *costs])
    table("CPU per request, µs", ["page", "bytes sent", *gates], rows)
    goals.print()


def serve(sites: Sites, name: str, workload: Workload, page: bytes) -> Load:
    folder, body = (GZIPPED, gzip.compress(page, 6)) if workload.is_gzipped else ("/docs/", page)
    path = f"{folder}{name}.html"
    sites.add_page(path, body)
    return {**sites.one(SMALL), "paths": path, "size": len(body)}
