"""Starts the program again in the same process, with its committed state.

This is the last resort for a thread that nothing can wake. Gloo does not fail an operation whose
data was under way when its connection broke, and a GPU waits in NCCL for a rank that is gone.
"""

import os
import pickle
import sys
import tempfile
import threading
from typing import Any

import cloudpickle
import psutil

from rsdist.control.deadline import logger
from rsdist.timeouts import Stopwatch

_VARIABLE = "RSDIST_KEPT_STATE"


class Progress:
    """Tells for how long the thread that made this has been at one instruction."""

    def __init__(self) -> None:
        self._thread, self._place = threading.get_ident(), None
        self._clock = Stopwatch()

    def seconds_stuck(self, topic: object) -> float:
        """It counts from zero again for another `topic`."""
        frame = sys._current_frames()[self._thread]
        if (place := (topic, id(frame), frame.f_lasti)) != self._place:
            self._place, self._clock = place, Stopwatch()  # type: ignore[assignment]
        return self._clock.read()


def restart(kept: Any) -> None:
    logger.warning("rsdist: this rank is stuck in a world that has ended, so it starts again.")
    with tempfile.TemporaryFile() as file:
        cloudpickle.dump(kept, file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        os.chdir(psutil.Process(os.getppid()).cwd())  # The program may have left the launcher's.
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, _VARIABLE: str(file.fileno())})


def take_kept() -> Any:
    """What this process passed to `restart`, or None."""
    if descriptor := os.environ.pop(_VARIABLE, None):
        with open(int(descriptor), "rb") as file:
            return pickle.load(file)
    return None
