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
    """Sends `tensor`, and waits until `dst` has received it.

    Two ranks that both send first would wait for each other, so they need `isend`.

    Args:
        tensor: An array, or a pytree of arrays.
        dst: The global rank that receives.
        group: The ranks that take part. The default is all.
        tag: A send matches only a receive with the same tag.
        group_dst: Instead of `dst`, that rank's number within the group.

    Raises:
        MismatchError: The send and the receive differ in dtype or shape.
        PeerLostError: The other rank died or left.
        DistTimeoutError: The matching call did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.send(jnp.ones(2), dst=1) if dist.get_rank() == 0 else dist.recv(None, src=0)
    """
    if comm := communicator(group, "send"):
        messages.send(comm, tensor, member(group, "dst", dst, group_dst), tag, async_op=False)


def isend(
    tensor: Any,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Starts a `send`. Messages with one source, destination and tag arrive in order.

    Args:
        tensor: An array, or a pytree of arrays.
        dst: The global rank that receives.
        group: The ranks that take part. The default is all.
        tag: A send matches only a receive with the same tag.
        group_dst: Instead of `dst`, that rank's number within the group.

    Returns:
        A `Work`. Leave a mutable `tensor` alone until that has completed.

    Raises:
        ValueError: The other rank is not in the group. `wait` raises the errors of the transfer.

    Examples:
        On rank 0 of 2:

        >>> other = 1 - dist.get_rank()
        >>> work = dist.isend(10 * dist.get_rank(), other)
        >>> int(dist.recv(None, other)), work.wait()
        (10, True)
    """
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
    """Waits for the next message with this tag from `src`, or from any rank.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        tensor: Arrays of the sender's dtype and shape to write to, or None.
        src: The global rank that sends. The default is any.
        group: The ranks that take part. The default is all.
        tag: A send matches only a receive with the same tag.
        group_src: Instead of `src`, that rank's number within the group.

    Returns:
        The arrays received. torch returns the sender instead, which `irecv` tells.

    Raises:
        MismatchError: The send and the receive differ in dtype or shape.
        PeerLostError: The other rank died or left.
        DistTimeoutError: The matching call did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.recv(None, src=1) if dist.is_master() else dist.send(jnp.array([7]), dst=0)
        Array([7], dtype=int32)
    """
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
    """Starts a `recv`.

    Args:
        tensor: Arrays of the sender's dtype and shape to write to, or None.
        src: The global rank that sends. The default is any.
        group: The ranks that take part. The default is all.
        tag: A send matches only a receive with the same tag.
        group_src: Instead of `src`, that rank's number within the group.

    Returns:
        A `Work`, whose `result()` is the arrays and whose `source_rank()` is the sender.

    Raises:
        ValueError: The other rank is not in the group. `wait` raises the errors of the transfer.

    Examples:
        On rank 0 of 2:

        >>> work = dist.irecv(None)
        >>> dist.send(7, dst=1 - dist.get_rank())
        >>> int(work.result()), work.source_rank()
        (7, 1)
    """
    if not (comm := communicator(group, "irecv")):
        return None
    return messages.recv(comm, tensor, member(group, "src", src, group_src, None), tag, True)


@dataclass(eq=False)
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`.

    Args:
        op: `isend` or `irecv`.
        tensor: What is sent, or written to.
        peer: The other rank's global rank.
        group: The ranks that take part. The default is all.
        tag: A send matches only a receive with the same tag.
        group_peer: Instead of `peer`, its number within the group.

    Raises:
        ValueError: `op` is another function.
    """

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
    """Starts several sends and receives.

    Args:
        p2p_op_list: A `P2POp` for each.

    Returns:
        A `Work` for each.

    Raises:
        ValueError: An entry is no `P2POp`. `wait` raises the errors of a transfer.

    Examples:
        On rank 0 of 2:

        >>> other = 1 - dist.get_rank()
        >>> calls = [dist.P2POp(dist.irecv, None, other), dist.P2POp(dist.isend, 7, other)]
        >>> receiving, sending = dist.batch_isend_irecv(calls)
        >>> int(receiving.result()), sending.wait()
        (7, True)
    """
    if not all(isinstance(call, P2POp) for call in p2p_op_list):
        raise ValueError("batch_isend_irecv takes a list of P2POp.")
    works = [c.op(c.tensor, c.peer, c.group, c.tag, c.group_peer) for c in p2p_op_list]
    return [work for work in works if work is not None]
