"""The collectives with torch's signatures. The package describes their common arguments."""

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
    """Reduces `tensor` over all ranks, and gives every rank the result.

    Keep what the call returns: a JAX array cannot be changed in place.

    Returns:
        The reduction, with the same bits on all ranks.

    Raises:
        TypeError: `op` cannot reduce the dtype.

    Examples:
        >>> x = jnp.array([dist.get_rank() + 1.0])
        >>> x = dist.all_reduce(x)
        >>> x.tolist()
        [3.0]
    """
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
    """Reduces `tensor` over all ranks, and gives `dst` the result.

    Returns:
        The reduction on `dst`, and `tensor` unchanged elsewhere.

    Examples:
        >>> dist.reduce(jnp.array([dist.get_rank() + 1]), dst=0, op="max").tolist()
        [2]
    """
    comm = communicator(group, "reduce")
    return comm and reducing.reduce(comm, tensor, member(comm, "dst", dst, group_dst), op, async_op)


def reduce_scatter(
    output: Any,
    input_list: Any,
    op: Any = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Any:
    """Reduces entry r of all ranks' lists, and gives rank r the result.

    Args:
        input_list: An entry for each rank. Entry r has one shape on all ranks.

    Returns:
        The reduction of this rank's entry.

    Examples:
        >>> dist.reduce_scatter(None, [jnp.array([1, 2]), jnp.array([5])]).tolist()
        [2, 4]
    """
    comm = communicator(group, "reduce_scatter")
    return comm and reducing.reduce_scatter(comm, output, input_list, op, async_op)


def reduce_scatter_single(
    output: Any, input: Any, op: Any = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    """Reduces `input` over the ranks, splits that along its first axis, and gives rank r part r.

    Returns:
        This rank's part.

    Raises:
        ValueError: The ranks do not divide `input`, or `output` does not fit.

    Examples:
        >>> dist.reduce_scatter_single(None, jnp.array([1, 2, 3, 4])).tolist()
        [2, 4]
    """
    comm = communicator(group, "reduce_scatter_single")
    return comm and reducing.reduce_scatter_single(comm, output, input, op, async_op)


def broadcast(
    tensor: Any,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """Gives every rank the `tensor` of rank `src`.

    Args:
        tensor: An array or a pytree of arrays, of one dtype and shape on all ranks.

    Returns:
        The sender's `tensor`, bit for bit.

    Examples:
        >>> dist.broadcast(jnp.array([10 * dist.get_rank()]), src=1).tolist()
        [10]
    """
    comm = communicator(group, "broadcast")
    return comm and fixed_size.broadcast(
        comm, tensor, member(comm, "src", src, group_src), async_op
    )


def broadcast_coalesced(group: Group, tensors: Any, buffer_size: int) -> Any:
    """Gives every rank the `tensors` of the group's rank 0, joined into few messages.

    Args:
        tensors: A list or pytree of arrays.
        buffer_size: The most bytes to join into one message.

    Returns:
        Rank 0's `tensors`.

    Examples:
        >>> dist.broadcast_coalesced(None, [dist.get_rank(), 2.5], 2**20)
        [0, 2.5]
    """
    if buffer_size < 1:
        raise ValueError(f"buffer_size must be a positive number of bytes, not {buffer_size}.")
    comm = communicator(group, "broadcast_coalesced")
    return comm and fixed_size.broadcast(comm, tensors, 0, False, int(buffer_size))


def all_gather(tensor_list: Any, tensor: Any, group: Group = None, async_op: bool = False) -> Any:
    """Gives every rank the `tensor` of all ranks. Their shapes may differ.

    Returns:
        A list in rank order. It is `tensor_list`, if that was given.

    Examples:
        >>> [x.tolist() for x in dist.all_gather(None, jnp.arange(dist.get_rank() + 1))]
        [[0], [0, 1]]
    """
    comm = communicator(group, "all_gather")
    return comm and variable_size.all_gather(comm, tensor_list, tensor, async_op)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = None, async_op: bool = False
) -> Any:
    """Concatenates all ranks' `input_tensor` along the first axis, on every rank.

    Args:
        output_tensor: Arrays to write the result to, of any shape with enough elements; or None.

    Returns:
        The concatenation, in the shape of `output_tensor` if that was given.

    Examples:
        >>> dist.all_gather_single(None, jnp.array([dist.get_rank(), 5])).tolist()
        [0, 5, 1, 5]
    """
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
    """Gives `dst` the `tensor` of all ranks. Their shapes may differ.

    Returns:
        On `dst` a list in rank order, and None elsewhere.

    Examples:
        >>> dist.gather(10 * dist.get_rank(), dst=0)
        [0, 10]
    """
    comm = communicator(group, "gather")
    return comm and variable_size.gather(
        comm, tensor, gather_list, member(comm, "dst", dst, group_dst, fallback=0), async_op
    )


def scatter(
    tensor: Any,
    scatter_list: Any = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """Sends entry r of the list of `src` to rank r.

    Args:
        tensor: Arrays to write this rank's entry to, or None.

    Returns:
        This rank's entry.

    Examples:
        >>> dist.scatter(None, [jnp.array([1]), jnp.array([2])], src=1).tolist()
        [1]
    """
    comm = communicator(group, "scatter")
    return comm and variable_size.scatter(
        comm, tensor, scatter_list, member(comm, "src", src, group_src, fallback=0), async_op
    )


def all_to_all(
    output_tensor_list: Any, input_tensor_list: Any, group: Group = None, async_op: bool = False
) -> Any:
    """Sends entry r of every rank's list to rank r. The shapes may differ.

    Returns:
        The entries received, in rank order. It is `output_tensor_list`, if that was given.

    Examples:
        >>> dist.all_to_all(None, [10 * dist.get_rank(), 10 * dist.get_rank() + 1])
        [0, 10]
    """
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

    Args:
        output_split_sizes: How many rows come from each rank. Without it and `output`, any number
            may.
        input_split_sizes: How many rows go to each rank. The default is equally many.

    Returns:
        The parts received, concatenated in rank order.

    Raises:
        ValueError: The split sizes do not add up to the rows.

    Examples:
        >>> dist.all_to_all_single(None, jnp.array([1, 2]) + 10 * dist.get_rank()).tolist()
        [1, 11]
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
    """Waits until all ranks have called it.

    Args:
        device_ids: Changes nothing: a barrier runs on no device.

    Returns:
        None, or with `async_op` a `Work`.

    Examples:
        >>> dist.barrier(timeout=60)
    """
    comm = communicator(group, "barrier")
    return comm and fixed_size.barrier(
        comm, async_op, None if timeout is None else as_seconds(timeout)
    )


def monitored_barrier(
    group: Group = None, timeout: float | timedelta | None = None, wait_all_ranks: bool = False
) -> None:
    """`barrier`, by the name under which torch's says who is missing. Here both do.

    Args:
        wait_all_ranks: Changes nothing: an error names every missing rank.

    Examples:
        >>> dist.monitored_barrier(timeout=60)
    """
    barrier(group, timeout=timeout)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single
