"""Waiting for a condition, so that no check depends on the machine's speed."""

import time
from collections.abc import Callable

DEADLINE_SECONDS = 60


def wait_until(condition: Callable[[], object], seconds: float = DEADLINE_SECONDS) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.1)
    return True
