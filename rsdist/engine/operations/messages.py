"""send and recv."""

import operator
from functools import partial
from typing import Any

from rsdist.engine import profiling
from rsdist.engine.communicator import Communicator
from rsdist.engine.operations.common import checked_rank, optional
from rsdist.engine.packed_tree import DensePackedTree, PackedTree
from rsdist.engine.transfer import Transfer


def send(comm: Communicator, tensor: Any, dst: Any, tag: int, async_op: bool) -> Any:
    if profiling.is_on():
        return profiling.record("send", tensor, partial(_send, comm, tensor, dst, tag, async_op))
    return _send(comm, tensor, dst, tag, async_op)


def recv(comm: Communicator, tensor: Any, src: Any, tag: int, async_op: bool) -> Any:
    if profiling.is_on():
        return profiling.record("recv", tensor, partial(_recv, comm, tensor, src, tag, async_op))
    return _recv(comm, tensor, src, tag, async_op)


def _send(comm: Communicator, tensor: Any, dst: Any, tag: int, async_op: bool) -> Any:
    if (dst := checked_rank(comm.size, dst, "send: dst")) == comm.rank and not async_op:
        raise ValueError("A blocking send to the sender itself would never end. Use isend.")
    work = comm.matcher.send(
        _dense(comm, tensor) or PackedTree(tensor, "send: tensor"), dst, operator.index(tag)
    )
    return work if async_op else _await(comm, work)


def _recv(comm: Communicator, tensor: Any, src: Any, tag: int, async_op: bool) -> Any:
    src = None if src is None else checked_rank(comm.size, src, "recv: src")
    dense, tag = _dense(comm, tensor), operator.index(tag)
    if dense and not async_op and comm.matcher.receive_at_once(dense, src, tag):
        return tensor
    work = comm.matcher.recv(dense or optional(tensor, "recv: tensor"), src, tag)
    return work if async_op else _await(comm, work)


def _dense(comm: Communicator, tensor: Any) -> PackedTree | None:
    return DensePackedTree.of(tensor) if comm.backend.releases_buffers else None


def _await(comm: Communicator, transfer: Transfer) -> Any:
    # Left open by an interrupt, it would take the message that is meant for a later call.
    with comm.peers.abandoning(transfer.what):
        return transfer.result()
