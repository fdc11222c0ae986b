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


class Letter(NamedTuple):
    """A message in its sender's memory, valid until it is answered."""

    src: int
    label: bytes
    contents: memoryview
    envelope: Envelope


class Letterbox:
    """One thread at a time may use `mail`, `letters` and `answers`, and one `listen`.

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
        self._incoming = [
            (other, *segment.ring(place, me), segment.envelopes(place))
            for other, place in others.items()
        ]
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
        body[start : start + size] = contents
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
        for src, mailed, ring, envelopes in self._incoming:
            while (received := self._received[src]) != core.count(mailed):
                envelope = envelopes[ring[received % len(ring)]]
                self._received[src] = (received + 1) % _WRAP
                (length, start, size), body, _ = envelope
                label, contents = body[:length].tobytes(), body[start : start + size]
                found.append(Letter(src, label, contents, envelope))
        return found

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
