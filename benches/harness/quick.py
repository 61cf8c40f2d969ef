"""The main ratios of `peers`, against nginx and the baseline only."""

from argparse import Namespace

import peers
from rig import Rig
from rivals import MAIN_PEERS
from workloads import WORKLOADS

NAMES = [name for name in WORKLOADS if name != "connect"]


def run(rig: Rig, options: Namespace) -> None:
    fewer = {
        "workloads": [name for name in NAMES if name in options.workloads],
        "peers": [name for name in MAIN_PEERS if name in options.peers],
    }
    peers.run(rig, Namespace(**vars(options) | fewer))
