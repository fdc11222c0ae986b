"""The collectives with torch's signatures.

Each takes NumPy arrays, JAX arrays, `jax.Ref`s and torch tensors, alone or in a pytree. A blocking
call returns its result, and also writes it to a mutable argument. **A JAX array is immutable, so
keep what the call returns.** Outputs may be None. With `async_op=True` a call returns a `Work`.
`src` and `dst` are global ranks; `group_src` and `group_dst` count within the group.
"""

from datetime import timedelta
from typing import Any

from rsdist.collectives.ops import ReduceOp
from rsdist.compat.addressing import communicator, member
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine import fixed_size, reducing, variable_size
from rsdist.timeouts import as_seconds

Group = ProcessGroup | None


def all_reduce(
    tensor: Any, op: Any = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    """The reduction of every rank's `tensor`, with the same bits on all."""
    comm = communicator(group, "all_reduce")
    return comm and reducing.all_reduce(comm, tensor, op, async_op)


def reduce(
    tensor: Any,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """The reduction on `dst`, and `tensor` unchanged elsewhere."""
    comm = communicator(group, "reduce")
    return comm and reducing.reduce(
        comm, tensor, member(group, "dst", dst, group_dst), op, async_op
    )


def reduce_scatter(
    output: Any,
    input_list: Any,
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Any:
    """Reduces entry r of all ranks' lists onto rank r. The entries may differ in shape."""
    comm = communicator(group, "reduce_scatter")
    return comm and reducing.reduce_scatter(comm, output, input_list, op, async_op)


def reduce_scatter_single(
    output: Any, input: Any, op: Any = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    """Reduces `input` over the ranks, splits that along its first axis, and gives rank r part r."""
    comm = communicator(group, "reduce_scatter_single")
    return comm and reducing.reduce_scatter_single(comm, output, input, op, async_op)


def broadcast(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """The `tensor` of rank `src`, bit for bit."""
    comm = communicator(group, "broadcast")
    return comm and fixed_size.broadcast(
        comm, tensor, member(group, "src", src, group_src), async_op
    )


def broadcast_coalesced(group: Group, tensors: Any, buffer_size: int) -> Any:
    """The `tensors` of the group's rank 0, sent in buckets of `buffer_size` bytes."""
    if buffer_size < 1:
        raise ValueError(f"buffer_size must be a positive number of bytes, not {buffer_size}.")
    comm = communicator(group, "broadcast_coalesced")
    return comm and fixed_size.broadcast(comm, tensors, 0, False, int(buffer_size))


def all_gather(tensor_list: Any, tensor: Any, group: Group = None, async_op: bool = False) -> Any:
    """A list of every rank's `tensor`. Their shapes may differ."""
    comm = communicator(group, "all_gather")
    return comm and variable_size.all_gather(comm, tensor_list, tensor, async_op)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = None, async_op: bool = False
) -> Any:
    """Every rank's `input_tensor`, joined along the first axis or in the shape of the output."""
    comm = communicator(group, "all_gather_single")
    return comm and fixed_size.all_gather_single(comm, output_tensor, input_tensor, async_op)


def gather(
    tensor: Any,
    gather_list: Any = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """A list of every rank's `tensor` on `dst` (by default 0), and None elsewhere."""
    comm = communicator(group, "gather")
    return comm and variable_size.gather(
        comm, tensor, gather_list, member(group, "dst", dst, group_dst, fallback=0), async_op
    )


def scatter(
    tensor: Any,
    scatter_list: Any = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """Sends entry r of the list of `src` (by default 0) to rank r, and returns this rank's."""
    comm = communicator(group, "scatter")
    return comm and variable_size.scatter(
        comm, tensor, scatter_list, member(group, "src", src, group_src, fallback=0), async_op
    )


def all_to_all(
    output_tensor_list: Any, input_tensor_list: Any, group: Group = None, async_op: bool = False
) -> Any:
    """Sends entry r to rank r, and returns the list of entries received. Shapes may differ."""
    comm = communicator(group, "all_to_all")
    return comm and variable_size.all_to_all(comm, output_tensor_list, input_tensor_list, async_op)


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    group: Group = None,
    async_op: bool = False,
) -> Any:
    """Splits `input` along its first axis, sends part r to rank r, and joins the parts received.

    Without split sizes, the rows divide evenly.
    """
    comm = communicator(group, "all_to_all_single")
    return comm and fixed_size.all_to_all_single(
        comm, output, input, output_split_sizes, input_split_sizes, async_op
    )


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Any = None,
    timeout: float | timedelta | None = None,
) -> Any:
    """Waits for all ranks. It runs on no device, so `device_ids` changes nothing."""
    comm = communicator(group, "barrier")
    return comm and fixed_size.barrier(
        comm, async_op, None if timeout is None else as_seconds(timeout)
    )


def monitored_barrier(
    group: Group = None, timeout: float | timedelta | None = None, wait_all_ranks: bool = False
) -> None:
    """`barrier`. Its error names every missing rank, whatever `wait_all_ranks` says."""
    barrier(group, timeout=timeout)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single
