"""The eager collectives of one machine, carried out by the native core."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rsdist.backends import metadata
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import Buffer, Out, deliver, empty
from rsdist.backends.call import Call, mismatch
from rsdist.backends.shm import core
from rsdist.backends.shm.discovery import Machines
from rsdist.backends.shm.reductions import eager_kernel
from rsdist.collectives.ops import ReduceOp
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers
from rsdist.errors import PeerLostError

# A handshake's details travel as a record: the length of their text, and themselves if that fits.
_RECORD, _FITS = 512, 496


class Kind(enum.IntEnum):
    """As in native/bindings.h."""

    ALL_REDUCE = 0
    REDUCE_SCATTER = 1
    ALL_GATHER = 2
    ALL_TO_ALL = 3


@functools.lru_cache(256)
def _record(details: Any) -> bytes:
    length = len(metadata.encode(details))
    return metadata.encode((length, details if length <= _FITS else None)).ljust(_RECORD)


class ShmBackend(BaseBackend):
    """Every rank sums in rank order, so all get the same bits, run after run.

    Its collectives are among the ranks of `peers` that are on this machine, numbered from 0.

    Attributes:
        made: While it is a list, it gets the kind, the ins, the outs and the setting of each
            collective of the core since the latest handshake with details.
        agreed: What that handshake gave.
    """

    transport = "shared memory"
    made: list[tuple[Kind, list[Any], list[Any], int]] | None = None
    agreed: tuple[Any, ...] | None = None

    def __init__(self, peers: Peers, machines: Machines) -> None:
        super().__init__(peers)
        self._here = here = machines.here
        self.rank, self.size = rank, size = here.index(peers.rank), len(here)
        self.handle = core.open_rank(machines.memory, size, rank, machines.cores)
        self._nothing: list[Out] = [None] * size
        self._records = [bytearray(_RECORD) for _ in here]
        self.mail = self.handle, here

    def handshake(self, details: Any = None) -> tuple[Any, ...]:
        if details is None:
            self._run(Kind.ALL_GATHER, [None], self._nothing, 0)
            return tuple(self._nothing)
        self._run(Kind.ALL_GATHER, [_record(details)], self._records, _RECORD)
        lengths, everyone = zip(*metadata.decode(*map(bytes, self._records)), strict=True)
        if max(lengths) > _FITS:
            texts = self.all_gather(metadata.encode(details), lengths, self._nothing)
            everyone = metadata.decode(*map(bytes, texts))
        if self.made is not None:
            self.made, self.agreed = [], everyone
        return everyone

    def reduces(self, dtype: np.dtype, op: ReduceOp) -> bool:
        return eager_kernel(dtype, op) is not None

    def reduce(self, source: Buffer, op: ReduceOp, root: int | None, out: Out) -> Buffer:
        if out is None and root in (None, self.rank):
            out = empty(source.size, source.dtype)
        self._run(Kind.ALL_REDUCE, [source], [out], eager_kernel(source.dtype, op))
        return source if out is None else out

    def reduce_scatter(self, pieces: Sequence[Buffer], op: ReduceOp, out: Out) -> Buffer:
        mine, result = pieces[self.rank], out
        if result is None or any(np.may_share_memory(result, piece) for piece in pieces):
            result = empty(mine.size, mine.dtype)
        self._run(Kind.REDUCE_SCATTER, list(pieces), [result], eager_kernel(mine.dtype, op))
        return deliver(result, out)

    def broadcast(self, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        outs = self._nothing.copy()
        if root != self.rank:
            source, outs[root] = None, empty(size) if out is None else out
        self._run(Kind.ALL_GATHER, [source], outs, size)
        return source if root == self.rank else outs[root]

    def all_gather(self, source: Buffer, sizes: Sequence[int], outs: Sequence[Out]) -> list[Buffer]:
        results = [empty(n) if out is None else out for n, out in zip(sizes, outs, strict=True)]
        self._run(Kind.ALL_GATHER, [source], results, max(sizes))
        return results

    def all_to_all(
        self, pieces: Sequence[Buffer], sizes: Sequence[Sequence[int]], outs: Sequence[Out]
    ) -> list[Buffer]:
        me = self.rank
        results = [empty(sizes[src][me]) if out is None else out for src, out in enumerate(outs)]
        self._run(Kind.ALL_TO_ALL, list(pieces), results, max(map(max, sizes)))
        return results

    def send(self, source: Buffer, dst: int) -> None:
        on_stall = self.watching(Call("send"), [dst])
        core.transfer(self.handle, on_stall, self._here.index(dst), False, source)

    def recv(self, size: int, src: int, out: Out) -> Buffer:
        out, place = empty(size) if out is None else out, self._here.index(src)
        core.transfer(self.handle, self.watching(Call("recv"), [src]), place, True, out)
        # A thread goes on sending after an interrupt, when the array may have changed.
        if core.has_withdrawn(self.handle, place):
            sender = self.peers.members[src]
            raise PeerLostError(f"recv failed: rank {sender} broke off its send.", [sender])
        return out

    def on_mismatch(self, call: Call) -> None:
        raise mismatch(self.peers, call)

    def watching(self, call: Call, partners: list[int] | None = None) -> "core.OnStall":
        deadline: Deadline

        def on_stall(member: int, first: int) -> None:
            nonlocal deadline
            if first:
                deadline = Deadline(self.peers, call.name, partners, call.timeout)
            deadline.check(partners or [self._here[member]])

        return on_stall

    def _run(self, kind: Kind, ins: list[Any], outs: list[Any], setting: Any) -> None:
        call = self.call
        if self.made is not None:
            self.made.append((kind, ins, outs, setting))
        fingerprint, on_stall = call.fingerprint + self.peers.calls, self.watching(call)
        waited = core.run(self.handle, kind, on_stall, fingerprint, ins, outs, setting)
        if waited is None:
            return self.on_mismatch(call)
        self._waiting += waited
