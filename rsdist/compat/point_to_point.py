"""Sending and receiving, with torch's signatures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rsdist.compat.addressing import communicator, member
from rsdist.compat.collectives import Group
from rsdist.engine import Work, messages


def send(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends `tensor`, and waits until `dst` has received it."""
    if comm := communicator(group, "send"):
        messages.send(comm, tensor, member(group, "dst", dst, group_dst), tag, async_op=False)


def isend(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Starts a `send`. Messages with one source, destination and tag arrive in order."""
    if not (comm := communicator(group, "isend")):
        return None
    return messages.send(comm, tensor, member(group, "dst", dst, group_dst), tag, True)


def recv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Any:
    """Returns the next message with this tag from `src`, or from any rank."""
    comm = communicator(group, "recv")
    return comm and messages.recv(
        comm, tensor, member(group, "src", src, group_src, None), tag, False
    )


def irecv(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """Starts a `recv`. The `Work`'s `source_rank()` tells who sent the message."""
    if not (comm := communicator(group, "irecv")):
        return None
    return messages.recv(comm, tensor, member(group, "src", src, group_src, None), tag, True)


@dataclass(eq=False)
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Work | None]
    tensor: Any
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise ValueError(f"P2POp takes rsdist.compat's isend or irecv, not {self.op!r}.")


def batch_isend_irecv(p2p_op_list: list[P2POp]) -> list[Work]:
    """Starts the sends and receives, and returns a `Work` for each."""
    if not all(isinstance(call, P2POp) for call in p2p_op_list):
        raise ValueError("batch_isend_irecv takes a list of P2POp.")
    works = [c.op(c.tensor, c.peer, c.group, c.tag, c.group_peer) for c in p2p_op_list]
    return [work for work in works if work is not None]
