"""The eager collectives of one machine, carried out by the native core."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rsdist.backends import metadata
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import Buffer, Out, copy, empty
from rsdist.backends.call import Call, mismatch
from rsdist.backends.messenger import Listener, Messenger
from rsdist.backends.shm import core
from rsdist.backends.shm.discovery import Machines
from rsdist.backends.shm.eager_queue import EagerQueue
from rsdist.backends.shm.messenger import EagerMessenger
from rsdist.backends.shm.reductions import find_kernel
from rsdist.backends.shm.segment import Segment
from rsdist.collectives.ops import ReduceOp
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers

# A handshake's details travel as a record of this size: their length, and their text if it fits.
_RECORD, _LENGTH = 512, 8


@functools.lru_cache(256)
def _record(details: Any) -> bytes:
    text = metadata.encode(details)
    return (len(text).to_bytes(_LENGTH) + text)[:_RECORD].ljust(_RECORD)


@functools.lru_cache(256)
def _read_records(records: bytes) -> tuple[list[int], tuple[Any, ...] | None]:
    """The length of each rank's details, and those details unless some did not fit."""
    starts = range(_LENGTH, len(records), _RECORD)
    lengths = [int.from_bytes(records[start - _LENGTH : start]) for start in starts]
    if max(lengths) > _RECORD - _LENGTH:
        return lengths, None
    return lengths, metadata.decode(
        *(records[s : s + n] for s, n in zip(starts, lengths, strict=True))
    )


def _kernel(dtype: np.dtype, op: ReduceOp) -> int:
    kernel = find_kernel(dtype, op)
    assert kernel is not None, "callers ask `reduces` first"
    return kernel


class ShmBackend(BaseBackend):
    """Every rank sums in rank order, so all get the same bits, run after run.

    Its ranks are those of `peers` that are on this machine, numbered from 0.
    """

    transport = "shared memory"
    releases_buffers = True

    def __init__(self, peers: Peers, machines: Machines) -> None:
        super().__init__(peers)
        self._here = here = machines.here
        self.rank, self.size = rank, size = here.index(peers.rank), len(here)
        segment, oversubscribed = Segment(machines.memory, size), size > machines.cores
        self._endpoint = core.open_endpoint(segment.collectives, size, rank, oversubscribed)
        # A rank may send and receive at once, on two threads.
        self._sender, self._receiver = (
            core.open_endpoint(segment.transfers, 2 * size, member, 2 * size > machines.cores)
            for member in (2 * rank, 2 * rank + 1)
        )
        self._call: Call
        self._deadline: Deadline
        self._nothing = (None,) * size
        self._records = empty(size * _RECORD)
        self._each_record = list(self._records.reshape(size, _RECORD))
        self.eager_queue = EagerQueue(peers.rank, here, segment, oversubscribed)

    def handshake(self, call: Call, details: Any = None) -> tuple[Any, ...]:
        if details is None:
            self._run(core.all_gather, call, None, self._nothing, 0)
            return self._nothing
        self._run(core.all_gather, call, _record(details), self._each_record, _RECORD)
        lengths, short = _read_records(self._records.tobytes())
        if short is not None:
            return short
        texts = self.all_gather(call, metadata.encode(details), lengths, self._nothing)
        return metadata.decode(*(text.tobytes() for text in texts))

    def reduces(self, dtype: np.dtype, op: ReduceOp) -> bool:
        # NumPy rounds a complex product differently, and all eager backends use its result.
        is_complex_product = dtype.kind == "c" and op is ReduceOp.PRODUCT
        return find_kernel(dtype, op) is not None and not is_complex_product

    def all_reduce(self, call: Call, source: Buffer, op: ReduceOp, out: Out) -> Buffer:
        out = empty(source.size, source.dtype) if out is None else out
        self._run(core.all_reduce, call, source, out, _kernel(source.dtype, op))
        return out

    def reduce(self, call: Call, source: Buffer, op: ReduceOp, root: int, out: Out) -> Buffer:
        if root == self.rank:
            return self.all_reduce(call, source, op, out)
        self._run(core.all_reduce, call, source, None, _kernel(source.dtype, op))
        return source

    def in_place_all_reduce(
        self, call: Call, dtype: np.dtype, shape: tuple[int, ...], op: ReduceOp
    ) -> Callable[[np.ndarray], object]:
        kernel, peers, fingerprint = _kernel(dtype, op), self.peers, call.fingerprint
        collective, endpoint, on_stall = core.all_reduce, self._endpoint, self._on_stall

        def all_reduce(array: np.ndarray) -> None:
            """`_run`, with the lookups done in advance."""
            self._call = call
            if not collective(endpoint, on_stall, fingerprint + peers.calls, array, array, kernel):
                raise mismatch(peers, call)

        return all_reduce

    def reduce_scatter(
        self, call: Call, pieces: Sequence[Buffer], op: ReduceOp, out: Out
    ) -> Buffer:
        mine = pieces[self.rank]
        if out is None or any(np.may_share_memory(out, piece) for piece in pieces):
            result = empty(mine.size, mine.dtype)
        else:
            result = out
        self._run(core.reduce_scatter, call, pieces, result, _kernel(mine.dtype, op))
        return result if out is None or out is result else copy(result, out)

    def broadcast(self, call: Call, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        outs: list[Out] = [None] * self.size
        if root == self.rank:
            self._run(core.all_gather, call, source, outs, size)
            return source
        outs[root] = empty(size) if out is None else out
        self._run(core.all_gather, call, None, outs, size)
        return outs[root]

    def all_gather(
        self, call: Call, source: Buffer, sizes: Sequence[int], outs: Sequence[Out]
    ) -> list[Buffer]:
        results = [empty(n) if out is None else out for n, out in zip(sizes, outs, strict=True)]
        self._run(core.all_gather, call, source, results, max(sizes))
        return results

    def all_to_all(
        self,
        call: Call,
        pieces: Sequence[Buffer],
        sizes: Sequence[Sequence[int]],
        outs: Sequence[Out],
    ) -> list[Buffer]:
        me = self.rank
        results = [empty(sizes[src][me]) if out is None else out for src, out in enumerate(outs)]
        self._run(core.all_to_all, call, pieces, results, max(map(max, sizes)))
        return results

    def messenger(self, listener: Listener) -> Messenger:
        return EagerMessenger(self, listener, self.eager_queue)

    def send(self, source: Buffer, dst: int) -> None:
        core.choose_partner(self._sender, 2 * dst + 1)
        core.all_gather(self._sender, self._watching("send"), 0, source, (None, None), source.size)

    def recv(self, size: int, src: int, out: Out) -> Buffer:
        out = empty(size) if out is None else out
        core.choose_partner(self._receiver, 2 * src)
        core.all_gather(self._receiver, self._watching("recv"), 0, None, (None, out), size)
        return out

    def _run(
        self, collective: Callable[..., bool], call: Call, ins: Any, outs: Any, setting: int
    ) -> None:
        self._call, fingerprint = call, call.fingerprint + self.peers.calls
        if not collective(self._endpoint, self._on_stall, fingerprint, ins, outs, setting):
            raise mismatch(self.peers, call)

    def _on_stall(self, member: int, first: int) -> None:
        if first:
            self._deadline = Deadline(self.peers, self._call.name, timeout=self._call.timeout)
        self._deadline.check([self._here[member]])

    def _watching(self, what: str) -> Callable[[int, int], None]:
        """Like `_on_stall`, for a transfer, which needs one other rank and not the group."""
        deadline: Deadline

        def on_stall(member: int, first: int) -> None:
            nonlocal deadline
            if first:
                deadline = Deadline(self.peers, what, [self._here[member // 2]])
            deadline.check()

        return on_stall
