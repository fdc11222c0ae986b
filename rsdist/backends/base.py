"""The interface of a backend."""

import abc
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rsdist.backends.buffers import Buffer, Out, copy, join
from rsdist.backends.call import Call, mismatch
from rsdist.backends.metadata import frozen
from rsdist.collectives.ops import ReduceOp
from rsdist.control.peers import Peers

_CALLS_REMEMBERED = 1024


class BaseBackend(abc.ABC):
    """Moves bytes and reduces flat buffers among `peers`.

    Collectives are called by one thread at a time, in the same order on all ranks; one more thread
    may be in `send`, and one in `recv`. A result is written to `out` where that is given, and is
    returned either way. Ranks whose `call` differs all get a `MismatchError` before any `out` is
    touched.

    Attributes:
        call: The user's call that the collectives since `begin` belong to.
        rank: This rank's place among the `size` ranks that it connects.
        platform: The JAX platform whose arrays it takes as they are; None for host memory only.
        transport: What carries the data, for reports.
        checks_every_call: If false, only the first of equal calls is compared between ranks.
        mail: The core's mailbox and the ranks that share it, if small messages can go through one.
    """

    call: Call
    platform: str | None = None
    transport: str
    checks_every_call = True
    mail: tuple[Any, Sequence[int]] | None = None

    def __init__(self, peers: Peers) -> None:
        self.peers, self.rank, self.size = peers, peers.rank, peers.size
        self._compared: set[int] = set()
        self._waiting = 0

    def begin(self, call: Call) -> None:
        self.call, self._is_compared = call, False

    def handshake(self, details: Any = None) -> tuple[Any, ...]:
        """Checks that all ranks are making this call, and returns each one's `details`.

        Those are anything that `metadata` can encode.
        """
        self._is_compared, start = True, time.perf_counter_ns()
        everyone = self._meet(details)
        self._waiting += time.perf_counter_ns() - start
        if any(fingerprint != self.call.fingerprint for fingerprint, _ in everyone):
            raise mismatch(self.peers, self.call)
        return tuple(frozen(theirs) for _, theirs in everyone)

    def enter(self) -> None:
        """Checks that all ranks are making the same call. Skipped if that was already checked."""
        if self._is_compared or self.call.fingerprint in self._compared:
            return
        self.handshake()
        if not self.checks_every_call:
            if len(self._compared) == _CALLS_REMEMBERED:
                self._compared.clear()
            self._compared.add(self.call.fingerprint)

    def take_waiting(self) -> int | None:
        """The nanoseconds spent waiting for late ranks since it was last asked, if it can tell."""
        waiting, self._waiting = self._waiting, 0
        return waiting if self.checks_every_call else None

    def reduces(self, dtype: np.dtype, op: ReduceOp) -> bool:
        """Whether the reductions take this. `fallbacks` builds the others from moves."""
        return True

    @abc.abstractmethod
    def reduce(self, source: Buffer, op: ReduceOp, root: int | None, out: Out) -> Buffer:
        """Only the root's result counts, and only the root passes an `out`, which may be `source`.

        With None, every rank is a root.
        """

    def reduce_scatter(self, pieces: Sequence[Buffer], op: ReduceOp, out: Out) -> Buffer:
        """The reduction of every rank's `pieces[rank]`. The pieces may differ in size."""
        start = sum(piece.size for piece in pieces[: self.rank])
        total = self.reduce(join(pieces), op, None, None)
        return copy(total[start : start + pieces[self.rank].size], out)

    @abc.abstractmethod
    def broadcast(self, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        """The root's `size` bytes. The root passes a `source`, and the others an `out`."""

    def all_gather(self, source: Buffer, sizes: Sequence[int], outs: Sequence[Out]) -> list[Buffer]:
        """Every rank's bytes, of which rank r has `sizes[r]`."""
        count = self.size
        return self.all_to_all([source] * count, [[size] * count for size in sizes], outs)

    @abc.abstractmethod
    def all_to_all(
        self, pieces: Sequence[Buffer], sizes: Sequence[Sequence[int]], outs: Sequence[Out]
    ) -> list[Buffer]:
        """Sends `pieces[r]` to each rank r. Rank s has `sizes[s][d]` bytes for rank d."""

    def carrier(self, peer: int) -> "BaseBackend":
        """The backend whose `send` and `recv` reach that rank."""
        return self

    def send(self, source: Buffer, dst: int) -> None:
        """Called once `dst` is in `recv`, or on its way there."""
        raise NotImplementedError

    def recv(self, size: int, src: int, out: Out) -> Buffer:
        """The `size` bytes that `src` sends."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (most hold nothing but memory)
        """Frees what the backend holds. No call is running."""

    def _meet(self, details: Any) -> list[Any]:
        """Each rank's fingerprint and details."""
        call = self.call
        return self.peers.exchange(call.name, [call.fingerprint, details], timeout=call.timeout)
