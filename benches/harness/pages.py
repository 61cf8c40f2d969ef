"""The cost of scanning a gzipped page's head for meta tags."""

import gzip
import json
import random
import string
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

from report import KIB, Goals, number, progress, say, table
from rig import Failure, Load, Rig, cpu_ratios, microseconds
from sites import GZIPPED, SMALL, Sites, drop_rotated_logs, gate, gate_version

HEAD_SIZE, PAGE_SIZE = 10 * KIB, 100 * KIB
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


class Writer:
    """Markup that compresses about as well as an article does, and is the same in every run."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        lengths = self.random.choices(range(2, 10), k=3000)
        self.vocabulary = ["".join(self.random.sample(string.ascii_lowercase, n)) for n in lengths]
        self.weights = [1 / rank for rank, _ in enumerate(lengths, 1)]

    def words(self, count: int, between: str = " ") -> str:
        return between.join(self.random.choices(self.vocabulary, self.weights, k=count))

    def url(self) -> str:
        return f"https://news.test/{self.words(2, '/')}/{self.words(4, '-')}"

    def head_part(self) -> str:
        data = json.dumps({self.words(1): self.words(6) for _ in range(8)})
        rules = "".join(f".{self.words(2, '-')}>a{{margin:{n}px;color:#{n}a{n}}}" for n in range(9))
        return f"""
            <meta name="{self.words(1)}" content="{self.words(14)} &amp; {self.words(3)}">
            <meta property="og:{self.words(1)}" content="{self.url()}">
            <meta name="twitter:{self.words(1)}" content="{self.words(8)}">
            <link rel="preload" as="font" type="font/woff2" href="{self.url()}.woff2" crossorigin>
            <link rel="stylesheet" href="{self.url()}.css">
            <script defer src="{self.url()}.js"></script>
            <script type="application/ld+json">{data}</script>
            <style>{rules}</style>""".replace(" " * 12, "")

    def page(self, size: Callable[[bytes], int], robots: str) -> bytes:
        """Its robots tag is the last of the head."""
        page = f"<!doctype html><html><head><meta charset=utf-8><title>{self.words(9)}</title>"
        while len(page) < HEAD_SIZE:
            page += self.head_part()
        page += f'<meta name="robots" content="{robots}"></head><body>'
        while size(page.encode()) < PAGE_SIZE:
            page += f'<p>{self.words(200)} <a href="{self.url()}">{self.words(3)}</a></p>\n'
        return page.encode()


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
