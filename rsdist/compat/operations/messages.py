"""send and recv."""

import operator
from typing import Any

from rsdist.compat.communicator import Communicator
from rsdist.compat.operations.common import checked_rank, optional
from rsdist.compat.parcel import DenseParcel, Parcel
from rsdist.compat.transfer import Transfer
from rsdist.errors import DistError


def send(comm: Communicator, tensor: Any, dst: Any, tag: int, async_op: bool) -> Any:
    if (dst := checked_rank(comm, dst, "send: dst")) == comm.rank and not async_op:
        raise ValueError("A blocking send to the sender itself would never end. Use isend.")
    work = comm.mailroom.send(
        _dense(comm, tensor) or Parcel(tensor, "send: tensor"), dst, operator.index(tag)
    )
    return work if async_op else _await(comm, work)


def recv(comm: Communicator, tensor: Any, src: Any, tag: int, async_op: bool) -> Any:
    src = None if src is None else checked_rank(comm, src, "recv: src")
    parcel, tag = _dense(comm, tensor), operator.index(tag)
    if parcel and not async_op and comm.mailroom.receive_at_once(parcel, src, tag):
        return tensor
    work = comm.mailroom.recv(parcel or optional(tensor, "recv: tensor"), src, tag)
    return work if async_op else _await(comm, work)


def _dense(comm: Communicator, tensor: Any) -> Parcel | None:
    return DenseParcel.of(tensor) if comm.backend.lets_go else None


def _await(comm: Communicator, transfer: Transfer) -> Any:
    try:
        return transfer.result()
    except DistError:
        raise
    except BaseException as error:
        # Left open, it would take the message that is meant for a later call.
        comm.peers.abandon(transfer.what, error)
        raise
