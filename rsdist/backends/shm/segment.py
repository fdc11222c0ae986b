"""The layout of the memory that the ranks of an eager group share on one machine."""

import itertools
import mmap
from typing import NamedTuple

import numpy as np

from rsdist.backends.shm import core

_LABEL = 1 << 12
BUFFER_SIZES = [_LABEL + (1 << 16)] * 12 + [_LABEL + (1 << 21)] * 4
"""The bytes that each of a rank's buffers holds: a round size, and room for a label."""

# Words that different ranks write lie this far apart, so that they share no cache line.
_LINE = 128

Counter = int
"""The address of one of the core's counters."""


class SendBuffer(NamedTuple):
    lengths: memoryview
    body: memoryview
    answered: Counter


def _offsets(size: int) -> list[int]:
    """Where each buffer starts in a rank's region, and then the region's length."""
    rooms = (2 * _LINE + room for room in BUFFER_SIZES)
    return list(itertools.accumulate(rooms, initial=(size + 2) * _LINE))


def segment_bytes(size: int) -> int:
    return core.channel_bytes(size) + core.channel_bytes(2 * size) + size * _offsets(size)[-1]


class Segment:
    """Two of the core's channels, and then a region for each rank's small messages.

    Attributes:
        collectives: A channel with a member for each rank.
        transfers: A channel for large messages. Rank r sends as member 2r and receives as 2r + 1.
    """

    def __init__(self, memory: mmap.mmap, size: int) -> None:
        self._size = size
        *self._buffers_at, self._stride = _offsets(size)
        ends = list(itertools.accumulate(map(core.channel_bytes, (size, 2 * size))))
        self.collectives, self.transfers, self._regions = np.split(
            np.frombuffer(memory, np.uint8), ends
        )

    def ring(self, sender: int, receiver: int) -> tuple[Counter, memoryview]:
        """The count of a pair's messages, and the numbers of the latest ones' buffers."""
        start = sender * _LINE
        numbers = self._region(receiver, start + _LINE // 4, len(BUFFER_SIZES))
        return self._counter(receiver, start), numbers.data

    def events(self, rank: int) -> Counter:
        """Counts the messages and answers that reach the rank."""
        return self._counter(rank, self._size * _LINE)

    def wakeup_flag(self, rank: int) -> memoryview:
        return self._region(rank, (self._size + 1) * _LINE, 1).data

    def buffers(self, rank: int) -> list[SendBuffer]:
        return [
            SendBuffer(
                self._region(rank, start + _LINE, 3 * 8).data.cast("q"),
                self._region(rank, start + 2 * _LINE, room).data,
                self._counter(rank, start),
            )
            for start, room in zip(self._buffers_at, BUFFER_SIZES, strict=True)
        ]

    def _region(self, rank: int, start: int, length: int) -> np.ndarray:
        return self._regions[rank * self._stride + start :][:length]

    def _counter(self, rank: int, start: int) -> Counter:
        return self._region(rank, start, 1).ctypes.data
