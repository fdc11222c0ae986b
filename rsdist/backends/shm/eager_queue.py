"""Small messages between two ranks, which need no thread and no socket.

The sender fills one of its buffers and tells the receiver which. The buffer stays taken until
the receiver has answered, so a pair's ring of buffer numbers cannot overflow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rsdist.backends.shm import core
from rsdist.backends.shm.segment import BUFFER_SIZES, Segment, SendBuffer

_WRAP = 1 << 32
LARGEST = max(BUFFER_SIZES)


class EagerMessage(NamedTuple):
    """A message in its sender's memory, valid until it is answered."""

    src: int
    label: bytes
    contents: memoryview
    buffer: SendBuffer


class EagerQueue:
    """One thread at a time may `listen`, and one may put and take messages and answers.

    Args:
        rank: This rank.
        here: The ranks that share `segment`. All ranks are numbered as in their group.
    """

    def __init__(
        self, rank: int, here: Sequence[int], segment: Segment, oversubscribed: bool
    ) -> None:
        me, self._oversubscribed = here.index(rank), oversubscribed
        others = {other: place for place, other in enumerate(here) if other != rank}
        self.neighbours = frozenset(others)
        self._events_of = {other: segment.events(place) for place, other in enumerate(here)}
        self._flags = {other: segment.wakeup_flag(place) for place, other in enumerate(here)}
        self._events, self._flag, self._events_seen = self._events_of[rank], self._flags[rank], 0
        self._outgoing = {other: segment.ring(me, place) for other, place in others.items()}
        self._incoming = {
            other: (*segment.ring(place, me), segment.buffers(place))
            for other, place in others.items()
        }
        self._received = dict.fromkeys(others, 0)
        self._buffers = segment.buffers(me)
        # For each buffer in use, how many answers it had got before.
        self._taken: dict[int, int] = {}

    def put(self, dst: int, label: bytes, contents: np.ndarray) -> int | None:
        """Sends the bytes in `contents`. Returns the buffer's number, if one fits."""
        start, size = -(-len(label) // 64) * 64, contents.size
        for number, room in enumerate(BUFFER_SIZES):
            if start + size <= room and number not in self._taken:
                break
        else:
            return None
        lengths, body, answered = self._buffers[number]
        body[start : start + size] = contents.data
        body[: len(label)] = label
        lengths[0], lengths[1], lengths[2] = len(label), start, size
        self._taken[number] = core.count(answered)
        posted, ring = self._outgoing[dst]
        ring[core.count(posted) % len(ring)] = number
        core.advance(posted)
        core.advance(self._events_of[dst])
        return number

    def take_all(self) -> list[EagerMessage]:
        """What has arrived since the last call, in each sender's order."""
        found = []
        for src in self._incoming:
            while message := self.peek(src):
                self.take(message)
                found.append(message)
        return found

    def peek(self, src: int) -> EagerMessage | None:
        """The next message of one sender, if it has come."""
        posted, ring, buffers = self._incoming[src]
        if (received := self._received[src]) == core.count(posted):
            return None
        buffer = buffers[ring[received % len(ring)]]
        (length, start, size), body, _ = buffer
        return EagerMessage(src, body[:length].tobytes(), body[start : start + size], buffer)

    def take(self, message: EagerMessage) -> None:
        self._received[message.src] = (self._received[message.src] + 1) % _WRAP

    def expect(self, src: int) -> bool:
        """Whether one sender's next message comes within a millisecond. Any thread may ask."""
        posted = self._incoming[src][0]
        return core.await_count(posted, self._received[src] + 1, self._oversubscribed, False)

    def answer(self, message: EagerMessage, refusal: str | None) -> None:
        lengths, body, answered = message.buffer
        lengths[0] = 0
        if refusal:
            text = refusal.encode(errors="replace")[: len(body)]
            lengths[0], body[: len(text)] = len(text), text
        core.advance(answered)
        core.advance(self._events_of[message.src])

    def answers(self) -> list[tuple[int, str]]:
        """The buffers that have come free, each with its refusal or else ""."""
        found = []
        for number, before in tuple(self._taken.items()):
            lengths, body, answered = self._buffers[number]
            if core.count(answered) != before:
                found.append((number, str(body[: lengths[0]], errors="replace")))
                del self._taken[number]
        return found

    def listen(self, sleep: bool) -> bool:
        """Whether news may have come, after a millisecond, or with `sleep` a tick, at most."""
        changed = core.await_count(self._events, self._events_seen + 1, self._oversubscribed, sleep)
        self._events_seen = core.count(self._events)
        return changed

    def wake(self) -> None:
        core.advance(self._events)

    def ask_for_wakeups(self, wanted: bool) -> None:
        """Shows whether a receive is open with no thread listening. It is a hint, so unordered."""
        self._flag[0] = wanted

    def wants_wakeups(self, rank: int) -> bool:
        return bool(self._flags[rank][0])
