"""MPI, through mpi4py."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rsdist.backends import fallbacks
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import Buffer, Out, copy, empty
from rsdist.collectives.ops import ReduceOp
from rsdist.control.channel import TICK
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers
from rsdist.errors import BackendUnavailableError

_COLLECTIVE_TAG, _MESSAGE_TAG = 1, 2
# Before version 4, MPI counts elements in a C int. Open MPI 5 still does.
_MOST_ELEMENTS = 1 << 30


def load() -> Any:
    """mpi4py's `MPI` module. Importing it initialises MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"The mpi backend needs mpi4py and an MPI library ({str(error).splitlines()[0]}). "
            "Run `pip install mpi4py mpich`, or use the gloo backend."
        ) from error
    return MPI


def require(rank: int, size: int) -> None:
    world = (mpi := load()).COMM_WORLD
    if size > 1 and mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise BackendUnavailableError(
            "The mpi backend calls MPI from several threads, and MPI was started without "
            "MPI_THREAD_MULTIPLE. Leave `mpi4py.rc.thread_level` at its default, or use the gloo "
            "backend."
        )
    if size > 1 and (world.rank, world.size) != (rank, size):
        raise BackendUnavailableError(
            f"This is rank {rank} of {size}, but to MPI it is rank {world.rank} of {world.size}. "
            f"Start the job with the `mpiexec -n {size}` of the library that mpi4py uses, "
            "or use the gloo backend."
        )


def _parts(buffer: Buffer) -> list[Buffer]:
    starts = range(0, buffer.size or 1, _MOST_ELEMENTS)
    return [buffer[start : start + _MOST_ELEMENTS] for start in starts]


class MpiBackend(BaseBackend):
    """Uses only non-blocking calls, so that a wait can end in an error."""

    transport = "MPI"
    reduce_scatter = fallbacks.exchange_and_reduce

    def __init__(self, peers: Peers) -> None:
        super().__init__(peers)
        self._mpi = load()
        peers.exchange("creating an MPI communicator")
        everyone = self._mpi.COMM_WORLD.group
        members = everyone.Incl(peers.members)
        self._comm = self._mpi.COMM_WORLD.Create_group(members)
        members.Free()
        everyone.Free()

    def reduces(self, dtype: np.dtype, op: ReduceOp) -> bool:
        # Libraries disagree on bool, on small integers, and on ordering NaN and unsigned integers.
        kinds = {ReduceOp.MEAN: "", ReduceOp.MIN: "i", ReduceOp.MAX: "i"}.get(op, "iufc")
        return dtype.itemsize >= 4 and dtype.kind in kinds

    def reduce(self, source: Buffer, op: ReduceOp, root: int | None, out: Out) -> Buffer:
        self.enter()
        out = empty(source.size, source.dtype) if out is None else out
        its_op = getattr(self._mpi, "PROD" if op is ReduceOp.PRODUCT else op.name)
        in_place = np.may_share_memory(source, out)
        for operand, result in zip(_parts(source), _parts(out), strict=True):
            operand = self._mpi.IN_PLACE if in_place else operand
            self._wait([self._comm.Iallreduce(operand, result, its_op)])
        return out

    def broadcast(self, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        self.enter()
        buffer = source if root == self.rank else empty(size) if out is None else out
        self._wait([self._comm.Ibcast(part, root) for part in _parts(buffer)])
        return buffer

    def all_to_all(
        self, pieces: Sequence[Buffer], sizes: Sequence[Sequence[int]], outs: Sequence[Out]
    ) -> list[Buffer]:
        self.enter()
        me, comm = self.rank, self._comm
        results = [empty(sizes[src][me]) if out is None else out for src, out in enumerate(outs)]
        requests = [
            start(part, other, _COLLECTIVE_TAG)
            for start, buffers in ((comm.Irecv, results), (comm.Isend, pieces))
            for other in self.peers.others
            for part in _parts(buffers[other])
        ]
        copy(pieces[me], results[me])
        self._wait(requests)
        return results

    def send(self, source: Buffer, dst: int) -> None:
        requests = [self._comm.Isend(part, dst, _MESSAGE_TAG) for part in _parts(source)]
        self._wait(requests, Deadline(self.peers, "send", [dst]))

    def recv(self, size: int, src: int, out: Out) -> Buffer:
        out = empty(size) if out is None else out
        requests = [self._comm.Irecv(part, src, _MESSAGE_TAG) for part in _parts(out)]
        self._wait(requests, Deadline(self.peers, "recv", [src]))
        return out

    def close(self) -> None:
        if self.peers.failure is None and not self._mpi.Is_finalized():
            self._comm.Free()

    def _meet(self, details: Any) -> list[Any]:
        call, fingerprints = self.call, np.full(self.size, self.call.fingerprint, np.int64)
        request = self._comm.Iallgather(self._mpi.IN_PLACE, fingerprints)
        self._wait([request], Deadline(self.peers, call.name, timeout=call.timeout), idle=True)
        if details is None or (fingerprints != call.fingerprint).any():
            return [(fingerprint, None) for fingerprint in fingerprints.tolist()]
        return super()._meet(details)

    def _wait(self, requests: list[Any], given: Deadline | None = None, idle: bool = False) -> None:
        """MPI makes progress only while it is polled, so only a wait for late ranks may sleep."""
        deadline, start = given or Deadline(self.peers, self.call.name), time.monotonic()
        try:
            while not self._mpi.Request.Testall(requests):
                os.sched_yield()
                if time.monotonic() - start > TICK:
                    deadline.check()
                    if idle:
                        time.sleep(0.002)
        except BaseException:
            _unfinished.append(sys._getframe(1))
            raise


# MPI may still use the buffers of calls that were given up. Their frames keep those alive.
_unfinished: list[Any] = []
