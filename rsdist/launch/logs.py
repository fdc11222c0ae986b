"""Which of the ranks' streams go to the console and which to files, by torchrun's flags."""

import re
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

_BITS = {"stdout": 1, "stderr": 2}

Streams = Mapping[int | None, int]
"""For each local rank, or under None for all: 1 for stdout, 2 for stderr, 3 for both."""


@dataclass(frozen=True)
class Logs:
    """Where output goes.

    Attributes:
        folder: Holds `attempt_N/LOCAL_RANK/stdout.log` and `stderr.log`.
        redirects: The streams that go to files only.
        tee: Those that go to files and the console.
        shown: The local ranks that may write to the console; None for all.
    """

    folder: Path | None = None
    redirects: Streams = field(default_factory=dict)
    tee: Streams = field(default_factory=dict)
    shown: Collection[int] | None = None

    def file(self, attempt: int, local_rank: int, stream: str) -> Path | None:
        if self.folder and any(_has(s, local_rank, stream) for s in (self.redirects, self.tee)):
            return self.folder / f"attempt_{attempt}" / str(local_rank) / f"{stream}.log"
        return None

    def shows(self, local_rank: int, stream: str) -> bool:
        if self.shown is not None and local_rank not in self.shown:
            return False
        return _has(self.tee, local_rank, stream) or not _has(self.redirects, local_rank, stream)


def new_folder(parent: str | None, run_id: str | None) -> Path:
    """A folder of this launcher's own, so that no earlier log is overwritten."""
    if parent:
        (folder := Path(parent).expanduser()).mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w.-]", "_", run_id or "rsdist")
    return Path(tempfile.mkdtemp(prefix=f"{name}_", dir=folder if parent else None))


def _has(streams: Streams, local_rank: int, stream: str) -> bool:
    return bool(streams.get(local_rank, streams.get(None, 0)) & _BITS[stream])
