"""Measures crawlgate on loopback and prints Markdown. docs/benchmarks.md has the method."""

import argparse
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import broad
import fleet
import lists
import pages
import peers
import signing
import tools
from report import describe_machine
from rig import Failure, Rig
from rivals import RIVALS

SUITES = {
    "peers": peers,
    "broad": broad,
    "lists": lists,
    "pages": pages,
    "signing": signing,
    "fleet": fleet,
}
EVERYTHING = [*SUITES, "matcher"]
WORKLOADS = [name for suite in SUITES.values() for name in suite.NAMES]
CORPUS = tools.ROOT.parent / "shared/robots/real.jsonl"


def main() -> None:
    options = parse_options()
    # Lets `with` blocks stop the servers and remove the files.
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

    chosen = [options.suite] if options.suite else EVERYTHING
    if "matcher" in chosen and not CORPUS.is_file():
        raise Failure(
            f"the matcher suite needs {CORPUS}; put it there, or name one of {', '.join(SUITES)}"
        )

    describe_machine()
    for name, suite in SUITES.items():
        if name in chosen and set(suite.NAMES) & set(options.workloads):
            options.gate = options.gate or tools.build_gate()
            options.load = options.load or tools.build_load()
            with Rig(options.gate.resolve(), options.load.resolve()) as rig:
                suite.run(rig, options)
    if "matcher" in chosen:
        tools.cargo("bench", "benches/Cargo.toml", "--bench", "matcher")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=EVERYTHING, help="default: all")
    add("--gate", type=Path, metavar="FILE", help="a crawlgate to use, in place of building one")
    add("--load", type=Path, metavar="FILE", help="the same for the load generator")
    add("--baseline", type=Path, metavar="FILE", help="another crawlgate, to run as a peer")
    add("--workloads", type=some_of(WORKLOADS), default=WORKLOADS, help=", ".join(WORKLOADS))
    add("--peers", type=some_of(RIVALS), default=list(RIVALS), help=", ".join(RIVALS))
    add("--rounds", type=count, default=15, help="default: %(default)s")
    add("--seconds", type=float, default=0.5, help="of one round; default: %(default)s")
    add("--idle", type=count, default=5_000, help="idle connections; default: %(default)s")
    add("--origins", type=count, default=100_000, help="of a crawl; default: %(default)s")
    add("--waiting", type=count, default=10_000, help="held requests; default: %(default)s")
    return parser.parse_args()


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"give some of {','.join(known)}")
        return names

    return parse


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give at least 1")
    return int(text)


try:
    main()
except (Failure, OSError, subprocess.SubprocessError) as error:
    sys.exit(f"benches/run: {error}")
except KeyboardInterrupt:
    sys.exit(130)
