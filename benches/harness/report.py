"""Markdown on stdout, progress on stderr."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

KIB = 1 << 10
MIB = 1 << 20


def describe_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    system = os.uname()
    say(
        f"{model[1] if model else system.machine}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"Linux {system.release}; load average {os.getloadavg()[0]:.1f} at the start."
    )


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    if lines:
        top = ["| " + " | ".join(head) + " |", "|---" * len(head) + "|"]
        say("\n".join([f"### {title}", "", *top, *lines]))


class Goals:
    def __init__(self) -> None:
        self.rows: list[list[str]] = []

    def add(self, what: str, figure: float, limit: float, note: str = "") -> None:
        verdict = "met" if figure <= limit else "**missed**"
        self.rows.append([what, f"{number(figure)} {note}".strip(), number(limit), verdict])

    def add_ratios(self, what: str, ratios: Sequence[float], limit: float) -> None:
        self.add(what, median(ratios), limit, f"({number(min(ratios))} to {number(max(ratios))})")

    def print(self) -> None:
        table("Goals", ["figure", "measured", "at most", "goal"], self.rows)


def number(value: float) -> str:
    """Three significant digits, or the whole number if it has more."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def say(paragraph: str) -> None:
    print(paragraph, end="\n\n", flush=True)


def progress(text: str) -> None:
    print(text, file=sys.stderr)
