"""Several ranks on each of several machines: shared memory within them, Gloo between them."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from rsdist.backends import fallbacks, kernels
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import BYTE, Buffer, Out, Scratch, deliver, empty
from rsdist.backends.call import Call
from rsdist.backends.messenger import Listener, Messenger
from rsdist.backends.shm.backend import ShmBackend
from rsdist.backends.shm.discovery import Machines
from rsdist.backends.shm.messenger import EagerMessenger
from rsdist.backends.xla.gloo import GlooTcpBackend
from rsdist.collectives.ops import ReduceOp
from rsdist.control.worker import Worker

_PART = 1 << 21


class TieredBackend(BaseBackend):
    """Reductions and broadcasts cross the network once, between the machines' lowest ranks."""

    transport = "shared memory, and Gloo over TCP between machines"

    def __init__(self, network: GlooTcpBackend, machines: Machines) -> None:
        super().__init__(peers := network.peers)
        self._network, self._machines = network, machines.ranks
        self._here, self._local = machines.here, ShmBackend(peers, machines)
        self._scratch, self._network_thread = Scratch(), Worker("network")

    def handshake(self, call: Call, details: Any = None) -> tuple[Any, ...]:
        return self._network.handshake(call, details)

    def all_reduce(self, call: Call, source: Buffer, op: ReduceOp, out: Out) -> Buffer:
        self._network.enter(call)
        wide = kernels.accumulator(source.dtype)
        if wide == source.dtype and op is not ReduceOp.MEAN:
            return self._all_reduce(call, source, op, out)
        # Rounding or dividing a machine's subtotal would change the result.
        total = source.astype(wide)
        self._all_reduce(call, total, ReduceOp.SUM if op is ReduceOp.MEAN else op, total)
        with np.errstate(all="ignore"):
            if op is ReduceOp.MEAN:
                kernels.divide(total, self.peers.size)
            return deliver(total.astype(source.dtype, copy=False), out)

    def broadcast(self, call: Call, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        self._network.enter(call)
        # On the root's machine, the root is the one that uses the network.
        leaders = [root if root in ranks else ranks[0] for ranks in self._machines]
        leader = leaders[self._machines.index(self._here)]
        if leader == self.peers.rank:
            source = self._network.broadcast_among(leaders, call, source, size, root, out)
        return self._local.broadcast(call, source, size, self._here.index(leader), out)

    def all_gather(
        self, call: Call, source: Buffer, sizes: Sequence[int], outs: Sequence[Out]
    ) -> list[Buffer]:
        return self._network.all_gather(call, source, sizes, outs)

    def all_to_all(
        self,
        call: Call,
        pieces: Sequence[Buffer],
        sizes: Sequence[Sequence[int]],
        outs: Sequence[Out],
    ) -> list[Buffer]:
        return self._network.all_to_all(call, pieces, sizes, outs)

    def messenger(self, listener: Listener) -> Messenger:
        return EagerMessenger(self, listener, self._local.eager_queue)

    def send(self, source: Buffer, dst: int) -> None:
        if dst in self._here:
            self._local.send(source, self._here.index(dst))
        else:
            self._network.send(source, dst)

    def recv(self, size: int, src: int, out: Out) -> Buffer:
        if src in self._here:
            return self._local.recv(size, self._here.index(src), out)
        return self._network.recv(size, src, out)

    def close(self) -> None:
        self._network_thread.close()
        self._network.close()

    def _all_reduce(self, call: Call, source: Buffer, op: ReduceOp, out: Out) -> Buffer:
        """In parts, so that a machine sums and hands out two while a third crosses the network."""
        out = empty(source.size, source.dtype) if out is None else out
        length = _PART // source.itemsize
        spans = [slice(start, start + length) for start in range(0, source.size, length)]
        subtotals = self._scratch.like(source) if self.peers.rank == self._here[0] else None
        crossing: deque[tuple[slice, Future[Buffer] | None]] = deque()
        for span in spans:
            if subtotals is None:
                fallbacks.reduce(self._local, call, source[span], op, 0, None)
                crossing.append((span, None))
            else:
                subtotal = fallbacks.reduce(self._local, call, source[span], op, 0, subtotals[span])
                crossing.append(
                    (span, self._network_thread.start(partial(self._cross, call, subtotal, op)))
                )
            if len(crossing) > 1:
                self._hand_out(call, out, *crossing.popleft())
        if crossing:
            self._hand_out(call, out, *crossing.popleft())
        return out

    def _cross(self, call: Call, subtotal: np.ndarray, op: ReduceOp) -> Buffer:
        self.peers.raise_if_failed(call.name)
        leaders = [ranks[0] for ranks in self._machines]
        return self._network.all_reduce_among(leaders, call, subtotal, op, None)

    def _hand_out(
        self, call: Call, out: np.ndarray, span: slice, total: Future[Buffer] | None
    ) -> None:
        target = out[span].view(BYTE)
        if total is None:
            self._local.broadcast(call, None, target.size, 0, target)
        else:
            self._local.broadcast(call, result := total.result().view(BYTE), target.size, 0, None)
            deliver(result, target)
