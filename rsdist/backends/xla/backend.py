"""Runs compiled collectives on a thread of their own, and waits for them with a deadline."""

import functools
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import (
    BYTE,
    NOTHING,
    Buffer,
    Out,
    Scratch,
    deliver,
    is_sub_byte,
    join_padded,
)
from rsdist.backends.xla.buffer_pool import BufferPool
from rsdist.backends.xla.programs import Program, padded_size
from rsdist.collectives.ops import ReduceOp
from rsdist.control.channel import TICK
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers
from rsdist.control.worker import Worker
from rsdist.errors import DistError

COLLECTIVES, SENDS, RECEIVES = STREAMS = range(3)

_WORD = np.dtype(np.uint32)
_SECONDS_TO_LEARN_THE_CAUSE = 3.0


class XlaBackend(BaseBackend):
    """The part that NCCL and Gloo have in common.

    Args:
        peers: The group.
        devices: For each of the three streams, the device of each rank.
        cache_size: How many compiled programs to keep.
    """

    def __init__(self, peers: Peers, devices: Sequence[Sequence[Any]], cache_size: int) -> None:
        super().__init__(peers)
        self._devices = devices
        build = functools.partial(Program, f"{peers.control.token} {peers.name}", not self.platform)
        self._program = functools.lru_cache(cache_size)(build)
        self._runners = [Worker("xla") for _ in STREAMS]
        self._scratch = [Scratch() for _ in STREAMS]
        self._pools = [BufferPool() for _ in STREAMS]

    def reduces(self, dtype: np.dtype, op: ReduceOp) -> bool:
        return not is_sub_byte(dtype)

    def reduce(self, source: Buffer, op: ReduceOp, root: int | None, out: Out) -> Buffer:
        return self.all_reduce_among(range(self.size), source, op, out)

    def all_reduce_among(
        self, ranks: Sequence[int], source: Buffer, op: ReduceOp, out: Out
    ) -> Buffer:
        """For some ranks only, which have shaken hands."""
        if not source.size:
            self.enter()
            return source
        return deliver(self._run("all_reduce", source, ranks, op=_pure(op, source)), out)

    def reduce_scatter(self, pieces: Sequence[Buffer], op: ReduceOp, out: Out) -> Buffer:
        rows = join_padded(pieces, max(piece.size for piece in pieces) or 1)
        total = self._run("reduce_scatter", rows, op=_pure(op, rows), tiled=True)
        return deliver(total[: pieces[self.rank].size], out)

    def broadcast(self, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        return self.broadcast_among(range(self.size), source, size, root, out)

    def broadcast_among(
        self, ranks: Sequence[int], source: Buffer, size: int, root: int, out: Out
    ) -> Buffer:
        """For some ranks only, which have shaken hands."""
        is_root = root == self.rank
        words = as_words([source if is_root else NOTHING], padded_size(size))
        result = self._run("broadcast", words, ranks, root=ranks.index(root))
        return source if is_root else self._unpack(result, [size], [out])[0]

    def all_gather(self, source: Buffer, sizes: Sequence[int], outs: Sequence[Out]) -> list[Buffer]:
        words = as_words([source], padded_size(max(sizes)))
        return self._unpack(self._run("all_gather", words, tiled=True), sizes, outs)

    def all_to_all(
        self, pieces: Sequence[Buffer], sizes: Sequence[Sequence[int]], outs: Sequence[Out]
    ) -> list[Buffer]:
        words = as_words(pieces, padded_size(max(map(max, sizes))))
        result = self._run("all_to_all", words, tiled=True)
        return self._unpack(result, [row[self.rank] for row in sizes], outs)

    def send(self, source: Buffer, dst: int) -> None:
        words = as_words([source], padded_size(source.size))
        self.peers.post([dst], "sending")  # Only when nothing is left to prepare: see `_launching`.
        self._transfer(SENDS, words, self.rank, dst)

    def recv(self, size: int, src: int, out: Out) -> Buffer:
        # The sender may be serving others, and XLA must not be entered long before it comes.
        self.peers.take([src], "sending", Deadline(self.peers, "recv", [src]))
        words = as_words([NOTHING], padded_size(size))
        return self._unpack(self._transfer(RECEIVES, words, src, self.rank), [size], [out])[0]

    def close(self) -> None:
        patience = None if self.peers.failure is None else 1.0
        self._stuck = [runner for runner in self._runners if not runner.close(patience)]
        self._program.cache_clear()
        self._devices, self._scratch, self._pools = (), [], []

    def _launching(
        self, ranks: Sequence[int], topic: str, deadline: Deadline
    ) -> AbstractContextManager[None]:
        """The right to start a program with `ranks`, on devices that run one at a time.

        All of them must have said that they are coming, and have no work left for their device.
        Such work waits for the running program, whose partner may be waiting for this launch.
        """
        return nullcontext()

    def _run(
        self, function: str, operand: Buffer, ranks: Sequence[int] = (), **keywords: Any
    ) -> Buffer:
        ranks = ranks or range(self.size)
        devices = tuple(self._devices[COLLECTIVES][rank] for rank in ranks)
        self.enter()
        deadline = Deadline(self.peers, self.call.name)
        with self._launching(ranks, "launch", deadline):
            return self._execute(COLLECTIVES, function, operand, devices, deadline, keywords)

    def _transfer(self, stream: int, words: Buffer, src: int, dst: int) -> Buffer:
        devices = (self._devices[SENDS][src], self._devices[RECEIVES][dst])
        # On GPUs XLA logs an error for devices that are not in rising order.
        order = 1 if devices[0].id < devices[1].id else -1
        one_way = {"pairs": ((0, 1)[::order],)}
        deadline = Deadline(self.peers, *(("send", [dst]) if stream == SENDS else ("recv", [src])))
        with self._launching([src, dst], f"launch {src} to {dst}", deadline):
            return self._execute(stream, "permute", words, devices[::order], deadline, one_way)

    def _execute(
        self,
        stream: int,
        function: str,
        operand: Buffer,
        devices: tuple[Any, ...],
        deadline: Deadline,
        keywords: dict[str, Any],
    ) -> Buffer:
        own = self._devices[stream][self.rank]

        def compute() -> Buffer:
            program = self._program(function, operand.dtype, operand.size, devices, own, **keywords)
            if self.platform:
                return program.run_on_device(operand)
            return program.run_on_host(self._scratch[stream].aligned(operand), self._pools[stream])

        try:
            return self._runners[stream].run(compute, deadline)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # XLA says that a connection broke; the control channel is about to say whose.
            for _ in range(int(_SECONDS_TO_LEARN_THE_CAUSE / TICK)):
                deadline.check()
                time.sleep(TICK)
            me = self.peers.members[self.rank]
            failure = DistError(f"{function} failed in XLA on rank {me}: {error}", [me])
            self.peers.fail(failure)
            raise failure from error

    def _unpack(self, words: Buffer, sizes: Sequence[int], outs: Sequence[Out]) -> list[Buffer]:
        if all(out is not None for out in outs):
            words = np.asarray(words)
        rows = words.view(BYTE).reshape(len(sizes), -1)
        return [deliver(rows[r, : sizes[r]], out) for r, out in enumerate(outs)]


def as_words(parts: Sequence[Buffer], width: int) -> Buffer:
    return join_padded(parts, width).view(_WORD)


def _pure(op: ReduceOp, operand: Buffer) -> ReduceOp:
    """torch's sum of bools is an "or", for which the pure functions take MAX."""
    return ReduceOp.MAX if op is ReduceOp.SUM and operand.dtype == bool else op
