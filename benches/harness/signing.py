"""The cost of signing a request."""

import subprocess
from argparse import Namespace
from statistics import median

from report import Goals, number, say, spread, table
from rig import Failure, Rig, microseconds
from sites import SIGNED_ONLY, SMALL, Sites, drop_rotated_logs, gate, gate_version

NAMES = ["signed"]
GOAL_MICROSECONDS = 40


def run(rig: Rig, options: Namespace) -> None:
    say("## Signing")
    say(f"{gate_version(rig)}. Medians of {options.rounds} rounds of {options.seconds} s.")
    sites, key = Sites(rig), rig.home / "bot.key"
    subprocess.run([rig.gate, "identity", "keygen", key], check=True, capture_output=True)
    identity = f'identity = {{ url = "https://bot.test", key_file = "{key}" }}'
    gates = {
        name: gate(rig.enter_context(rig.inner()), sites, more=more)
        for name, more in {"signed": identity, "unsigned": ""}.items()
    }
    load = sites.one(SMALL, tls=True)
    try:
        rig.measure(gates["signed"], {**load, "paths": SIGNED_ONLY, "size": None}, 0.1)
    except Failure as failure:
        raise Failure("the gate does not sign") from failure

    samples = rig.interleave(gates, load, options.rounds, options.seconds, drop_rotated_logs)
    costs = [number(microseconds(samples[name])) for name in gates]
    table("CPU per request, µs", ["workload", *gates], [["HTTPS 1 KB", *costs]])
    added = [
        microseconds([signed]) - microseconds([unsigned])
        for signed, unsigned in zip(*samples.values(), strict=True)
    ]
    goals = Goals()
    goals.add("CPU that a signature adds, µs", median(added), GOAL_MICROSECONDS, spread(added))
    goals.print()
