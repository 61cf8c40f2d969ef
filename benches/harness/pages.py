"""The cost of scanning a gzipped page for meta tags."""

import gzip
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

from markup import Writer
from report import Goals, number, progress, say, table
from rig import Failure, Load, Rig, cpu_ratios, microseconds
from sites import GZIPPED, SMALL, Sites, drop_rotated_logs, gate, gate_version

GOAL = 1.5
# The same code runs in both gates, so this is the allowance for noise.
GOAL_WITHOUT_PURPOSE = 1.05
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


WORKLOADS = {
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
        reserved = serve(sites, f"{name}-reserved", Writer().page(workload.size, "noai"))
        try:
            rig.measure(gates["scanning"], {**reserved, "status": 403, "size": None}, 0.1)
        except Failure as failure:
            raise Failure("the gate does not read the whole head") from failure

        load = serve(sites, name, Writer().page(workload.size, "index, follow"))
        samples = rig.interleave(gates, load, options.rounds, options.seconds, drop_rotated_logs)
        for one, other, goal in [
            ("scanning", "scanning off", GOAL),
            ("no purpose", "no purpose, off", GOAL_WITHOUT_PURPOSE),
        ]:
            ratios = cpu_ratios(samples[one], samples[other])
            goals.add_ratios(f"CPU, {workload.title}: {one} ÷ {other}", ratios, goal)
        costs = [number(microseconds(samples[name])) for name in gates]
        rows.append([workload.title, f"{load['size']:,}", *costs])
    table("CPU per request, µs", ["page", "bytes sent", *gates], rows)
    goals.print()


def serve(sites: Sites, name: str, page: bytes) -> Load:
    path, body = f"{GZIPPED}{name}.html", gzip.compress(page, 6)
    sites.add_page(path, body)
    return {**sites.one(SMALL), "paths": path, "size": len(body)}
