"""Waits for conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Generous, since only a run that has already failed waits this long.
PATIENCE_SECONDS = 120


def wait_for(what: str, condition: Callable[[], T | None], pause: float = 0.05) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(pause)
    return value
