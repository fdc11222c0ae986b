"""Timeouts, as callers give them and as the code uses them."""

import numbers
import time
from datetime import timedelta

DEFAULT_TIMEOUT = 1800.0
GRACE_SECONDS = 10.0
"""How long the other ranks get to save their work after one has failed."""

# 23 days. poll() counts milliseconds in 32 bits, and callers add a margin to a timeout.
_LONGEST = 2_000_000.0

SUSPENSION = 3.0
"""A waiting thread that has not woken for this many seconds takes it that it was suspended."""


class Stopwatch:
    """Counts seconds, except those in which the process was suspended. Read it every second."""

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0

    def read(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - last, SUSPENSION)
        return self._seconds


def as_seconds(timeout: float | timedelta | None, default: float = DEFAULT_TIMEOUT) -> float:
    """Seconds that every waiting call of the system accepts: 23 days at most, also for infinity."""
    if timeout is None:
        return default
    if isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}")
    if not seconds > 0:
        raise ValueError(f"timeout must be above zero, not {timeout!r}")
    return min(seconds, _LONGEST)
