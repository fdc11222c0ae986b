"""Small messages between two ranks, which need no thread and no socket.

The sender fills one of its envelopes and tells the receiver which. The envelope stays taken until
the receiver has answered, so a pair's ring of envelope numbers cannot overflow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rsdist.backends.shm import core
from rsdist.backends.shm.segment import ENVELOPES, Envelope, Segment

_WRAP = 1 << 32
LARGEST_LETTER = max(ENVELOPES)


class Letter(NamedTuple):
    """A message in its sender's memory, valid until it is answered."""

    src: int
    label: bytes
    contents: memoryview
    envelope: Envelope


class Letterbox:
    """One thread at a time may `listen`, and one may mail and take letters and answers.

    Args:
        rank: This rank.
        team: The ranks that share `segment`. All ranks are numbered as in their group.
    """

    def __init__(
        self, rank: int, team: Sequence[int], segment: Segment, oversubscribed: bool
    ) -> None:
        me, self._oversubscribed = team.index(rank), oversubscribed
        others = {other: place for place, other in enumerate(team) if other != rank}
        self.neighbours = frozenset(others)
        self._bells = {other: segment.bell(place) for place, other in enumerate(team)}
        self._signs = {other: segment.sign(place) for place, other in enumerate(team)}
        self._bell, self._sign, self._rings_heard = self._bells[rank], self._signs[rank], 0
        self._outgoing = {other: segment.ring(me, place) for other, place in others.items()}
        self._incoming = {
            other: (*segment.ring(place, me), segment.envelopes(place))
            for other, place in others.items()
        }
        self._received = dict.fromkeys(others, 0)
        self._envelopes = segment.envelopes(me)
        # For each envelope in use, how many answers it had got before.
        self._taken: dict[int, int] = {}

    def mail(self, dst: int, label: bytes, contents: np.ndarray) -> int | None:
        """Sends the bytes in `contents`. Returns the envelope's number, if one fits."""
        start, size = -(-len(label) // 64) * 64, contents.size
        for number, room in enumerate(ENVELOPES):
            if start + size <= room and number not in self._taken:
                break
        else:
            return None
        lengths, body, answered = self._envelopes[number]
        body[start : start + size] = contents.data
        body[: len(label)] = label
        lengths[0], lengths[1], lengths[2] = len(label), start, size
        self._taken[number] = core.count(answered)
        mailed, ring = self._outgoing[dst]
        ring[core.count(mailed) % len(ring)] = number
        core.advance(mailed)
        core.advance(self._bells[dst])
        return number

    def letters(self) -> list[Letter]:
        """What has arrived since the last call, in each sender's order."""
        found = []
        for src in self._incoming:
            while letter := self.peek(src):
                self.take(letter)
                found.append(letter)
        return found

    def peek(self, src: int) -> Letter | None:
        """The next letter of one sender, if it has come."""
        mailed, ring, envelopes = self._incoming[src]
        if (received := self._received[src]) == core.count(mailed):
            return None
        envelope = envelopes[ring[received % len(ring)]]
        (length, start, size), body, _ = envelope
        return Letter(src, body[:length].tobytes(), body[start : start + size], envelope)

    def take(self, letter: Letter) -> None:
        self._received[letter.src] = (self._received[letter.src] + 1) % _WRAP

    def expect(self, src: int) -> bool:
        """Whether one sender's next letter comes within a millisecond. Any thread may ask."""
        mailed = self._incoming[src][0]
        return core.await_count(mailed, self._received[src] + 1, self._oversubscribed, False)

    def answer(self, letter: Letter, refusal: str | None) -> None:
        lengths, body, answered = letter.envelope
        lengths[0] = 0
        if refusal:
            text = refusal.encode(errors="replace")[: len(body)]
            lengths[0], body[: len(text)] = len(text), text
        core.advance(answered)
        core.advance(self._bells[letter.src])

    def answers(self) -> list[tuple[int, str]]:
        """The envelopes that have come free, each with its refusal or else ""."""
        found = []
        for number, before in tuple(self._taken.items()):
            lengths, body, answered = self._envelopes[number]
            if core.count(answered) != before:
                found.append((number, str(body[: lengths[0]], errors="replace")))
                del self._taken[number]
        return found

    def listen(self, sleep: bool) -> bool:
        """Whether news may have come, after a millisecond, or with `sleep` a tick, at most."""
        rung = core.await_count(self._bell, self._rings_heard + 1, self._oversubscribed, sleep)
        self._rings_heard = core.count(self._bell)
        return rung

    def wake(self) -> None:
        core.advance(self._bell)

    def ask_for_knocks(self, wanted: bool) -> None:
        """Shows whether a receive is open with no thread listening. It is a hint, so unordered."""
        self._sign[0] = wanted

    def wants_knocks(self, rank: int) -> bool:
        return bool(self._signs[rank][0])
