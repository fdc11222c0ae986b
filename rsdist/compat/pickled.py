"""The collectives on Python objects, with torch's signatures.

Objects travel as pickles, and loading one can run any code: a job trusts its own ranks. Each
function fills the list that it is given, and also returns the result.
"""

from typing import Any

from rsdist.compat.addressing import communicator, member
from rsdist.compat.collectives import Group
from rsdist.engine import objects


def all_gather_object(object_list: list[Any] | None, obj: Any, group: Group = None) -> Any:
    """Gives every rank the `obj` of all ranks.

    Args:
        object_list: A list with an entry for each rank, which is filled; or None.
        obj: Anything that can be pickled.
        group: The ranks that take part. The default is all.

    Returns:
        A list in rank order.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.all_gather_object(None, f"rank {dist.get_rank()}")
        ['rank 0', 'rank 1']
    """
    comm = communicator(group, "all_gather_object")
    return comm and objects.all_gather(comm, object_list, obj)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> Any:
    """Gives `dst` the `obj` of all ranks.

    Args:
        obj: Anything that can be pickled.
        object_gather_list: On `dst`, a list with an entry for each rank, which is filled; or None.
        dst: The global rank that receives. The default is 0.
        group: The ranks that take part. The default is all.
        group_dst: Instead of `dst`, that rank's number within the group.

    Returns:
        On `dst` a list in rank order, and None elsewhere.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.gather_object({dist.get_rank()}, dst=0)
        [{0}, {1}]
    """
    comm = communicator(group, "gather_object")
    return comm and objects.gather(
        comm, obj, object_gather_list, member(group, "dst", dst, group_dst, fallback=0)
    )


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,
    group_src: int | None = None,
) -> Any:
    """Gives every rank the objects of rank `src`.

    Args:
        object_list: A list of one length on all ranks, which is overwritten.
        src: The global rank that sends. The default is 0.
        group: The ranks that take part. The default is all.
        device: Changes nothing: the backend places the bytes.
        group_src: Instead of `src`, that rank's number within the group.

    Returns:
        `object_list`.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.broadcast_object_list([f"rank {dist.get_rank()}"], src=1)
        ['rank 1']
    """
    comm = communicator(group, "broadcast_object_list")
    return comm and objects.broadcast(
        comm, object_list, member(group, "src", src, group_src, fallback=0)
    )


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Sends a list of objects to a rank that calls `recv_object_list`.

    Args:
        object_list: Objects that can be pickled.
        dst: The global rank that receives.
        group: The ranks that take part. The default is all.
        device: Changes nothing: the backend places the bytes.
        group_dst: Instead of `dst`, that rank's number within the group.
        use_batch: Changes nothing: the list travels as one message.

    Raises:
        PeerLostError: The other rank died or left.
        DistTimeoutError: The matching call did not come in time.

    Examples:
        On rank 0 of 2:

        >>> items = [f"rank {dist.get_rank()}"]
        >>> if dist.is_master():
        ...     sender = dist.recv_object_list(items)
        ... else:
        ...     dist.send_object_list(items, dst=0)
        >>> items
        ['rank 1']
    """
    if comm := communicator(group, "send_object_list"):
        objects.send(comm, object_list, member(group, "dst", dst, group_dst))


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Waits for the objects that a rank sends with `send_object_list`.

    Args:
        object_list: A list, which is overwritten.
        src: The global rank that sends. The default is any.
        group: The ranks that take part. The default is all.
        device: Changes nothing: the backend places the bytes.
        group_src: Instead of `src`, that rank's number within the group.
        use_batch: Changes nothing: the list travels as one message.

    Returns:
        The sender's global rank.

    Raises:
        PeerLostError: The other rank died or left.
        DistTimeoutError: The matching call did not come in time.

    Examples:
        On rank 0 of 2:

        >>> items = [f"rank {dist.get_rank()}"]
        >>> if dist.is_master():
        ...     sender = dist.recv_object_list(items)
        ... else:
        ...     dist.send_object_list(items, dst=0)
        >>> items
        ['rank 1']
    """
    if not (comm := communicator(group, "recv_object_list")):
        return -1
    return objects.recv(comm, object_list, member(group, "src", src, group_src, None))


def scatter_object_list(
    scatter_object_output_list: list[Any] | None,
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> Any:
    """Sends object r of the list of `src` to rank r.

    Args:
        scatter_object_output_list: A list whose first entry gets the result, or None.
        scatter_object_input_list: On `src`, an object for each rank.
        src: The global rank that sends. The default is 0.
        group: The ranks that take part. The default is all.
        group_src: Instead of `src`, that rank's number within the group.

    Returns:
        This rank's object.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.scatter_object_list(None, ["first", "second"])
        'first'
    """
    comm = communicator(group, "scatter_object_list")
    return comm and objects.scatter(
        comm,
        scatter_object_output_list,
        scatter_object_input_list,
        member(group, "src", src, group_src, fallback=0),
    )
