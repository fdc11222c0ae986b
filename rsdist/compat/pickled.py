"""The collectives on Python objects, with torch's signatures.

Objects travel as pickles, and loading one can run any code: a job trusts its own ranks. Each
function fills the list that it is given, and also returns the result.
"""

from typing import Any

from rsdist.compat.addressing import communicator, member
from rsdist.compat.collectives import Group
from rsdist.engine import objects


def all_gather_object(object_list: list[Any] | None, obj: Any, group: Group = None) -> Any:
    """A list of every rank's `obj`."""
    comm = communicator(group, "all_gather_object")
    return comm and objects.all_gather(comm, object_list, obj)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> Any:
    """A list of every rank's `obj` on `dst` (by default 0), and None elsewhere."""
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
    """The list of rank `src` (by default 0). The backend places the bytes, and not `device`."""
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
    """Sends a list of objects to a rank that calls `recv_object_list`."""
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
    """Fills `object_list` with the objects that a rank sent, and returns that rank."""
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
    """This rank's object from the list of `src` (by default 0); also the output's first entry."""
    comm = communicator(group, "scatter_object_list")
    return comm and objects.scatter(
        comm,
        scatter_object_output_list,
        scatter_object_input_list,
        member(group, "src", src, group_src, fallback=0),
    )
