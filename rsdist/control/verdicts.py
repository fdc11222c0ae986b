"""Tells rsdist's launcher whom a rank blames, which its exit status does not show."""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rsdist.control.channel import ControlChannel
from rsdist.identity import variable

FILE_VARIABLE = "RSDIST_VERDICT_FILE"

# A rank that lived on for longer has got over that error.
_RELEVANT_SECONDS = 120.0


class Verdict(NamedTuple):
    message: str = ""
    ranks: Sequence[int] = ()


def record(control: ControlChannel, message: str, ranks: Sequence[int]) -> None:
    """Does nothing if this rank blames itself, or its job is numbered unlike the launcher's."""
    place = str(control.rank), str(control.size)
    path = variable(FILE_VARIABLE)
    if path and control.rank not in ranks and place == (variable("RANK"), variable("WORLD_SIZE")):
        with contextlib.suppress(OSError):
            Path(path).write_text(json.dumps([message, ranks]))


def read(path: Path) -> Verdict:
    with contextlib.suppress(OSError, ValueError):
        if time.time() - path.stat().st_mtime < _RELEVANT_SECONDS:
            return Verdict(*json.loads(path.read_text()))
    return Verdict()
