"""Several ranks on each of several machines: shared memory within them, Gloo between them."""

from collections.abc import Sequence

import numpy as np

from rsdist.backends import fallbacks, kernels
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import BYTE, NOTHING, Buffer, Out, deliver, empty
from rsdist.backends.call import Call
from rsdist.backends.shm.backend import ShmBackend
from rsdist.backends.shm.discovery import Machines
from rsdist.backends.xla.gloo import SMALL, GlooTcpBackend
from rsdist.collectives.ops import ReduceOp
from rsdist.control.peers import Peers

# The network idles while a machine sums a part and hands it out, so parts are few.
_PART = 1 << 23


class TieredBackend(GlooTcpBackend):
    """Reductions and broadcasts cross the network once, between the machines' lowest ranks."""

    transport = "shared memory, and Gloo over TCP between machines"
    reduce_scatter = BaseBackend.reduce_scatter

    def __init__(self, peers: Peers, host: str, cache_size: int, machines: Machines) -> None:
        super().__init__(peers, host, cache_size)
        self._machines, self._here = machines.ranks, machines.here
        self._local = ShmBackend(peers, machines)
        self.mail = self._local.mail

    def begin(self, call: Call) -> None:
        super().begin(call)
        self._local.begin(call)

    def reduce(self, source: Buffer, op: ReduceOp, root: int | None, out: Out) -> Buffer:
        """In parts, so that the subtotals of a huge array take little memory."""
        self.enter()
        out = empty(source.size, source.dtype) if out is None else out
        # Rounding or dividing a machine's subtotal would change the result.
        wide, length = kernels.accumulator(source.dtype), _PART // source.itemsize
        for start in range(0, source.size, length):
            part = source[start : start + length].astype(wide, copy=False)
            subtotal = fallbacks.reduce(self._local, part, _undivided(op), 0, None)
            total = self._cross(subtotal, op, source.dtype) if self._local.rank == 0 else NOTHING
            result = out[start : start + length].view(BYTE)
            deliver(self._local.broadcast(total.view(BYTE), result.size, 0, result), result)
        return out

    def broadcast(self, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        self.enter()
        # On the root's machine, the root is the one that uses the network.
        leaders = [root if root in ranks else ranks[0] for ranks in self._machines]
        leader = leaders[self._machines.index(self._here)]
        if leader == self.rank:
            source = self.broadcast_among(leaders, source, size, root, out)
        return self._local.broadcast(source, size, self._here.index(leader), out)

    def carrier(self, peer: int) -> BaseBackend:
        return self._local if peer in self._here else self

    def _cross(self, subtotal: np.ndarray, op: ReduceOp, dtype: np.dtype) -> np.ndarray:
        """The result in `dtype`, from a subtotal of each machine."""

        def finished(total: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                total = kernels.divide(total, self.size) if op is ReduceOp.MEAN else total
                return total.astype(dtype, copy=False)

        def combine(subtotals: Sequence[np.ndarray]) -> np.ndarray:
            return finished(kernels.combine(_undivided(op), subtotals))

        self.peers.raise_if_failed(self.call.name)
        leaders = [ranks[0] for ranks in self._machines]
        if subtotal.size * dtype.itemsize > SMALL and kernels.widens(dtype, op):
            return self.reduce_in_pieces(leaders, subtotal, combine)
        return finished(self.all_reduce_among(leaders, subtotal, _undivided(op), None))


def _undivided(op: ReduceOp) -> ReduceOp:
    return ReduceOp.SUM if op is ReduceOp.MEAN else op
