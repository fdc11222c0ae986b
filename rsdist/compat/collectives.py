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
    """Reduces `tensor` over all ranks, and gives every rank the result.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        tensor: An array, or a pytree of arrays.
        op: A `ReduceOp`, or its name.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        The reduction, with the same bits on all ranks.

    Raises:
        TypeError: `op` cannot reduce the dtype.
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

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

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        tensor: An array, or a pytree of arrays.
        dst: The global rank that receives.
        op: A `ReduceOp`, or its name.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.
        group_dst: Instead of `dst`, that rank's number within the group.

    Returns:
        The reduction on `dst`, and `tensor` unchanged elsewhere.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.reduce(jnp.array([dist.get_rank() + 1]), dst=0, op="max").tolist()
        [2]
    """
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
    """Reduces entry r of all ranks' lists, and gives rank r the result.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        output: Arrays to write the result to, or None.
        input_list: An entry for each rank. Entry r has one shape on all ranks.
        op: A `ReduceOp`, or its name.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        The reduction of this rank's entry.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.reduce_scatter(None, [jnp.array([1, 2]), jnp.array([5])]).tolist()
        [2, 4]
    """
    comm = communicator(group, "reduce_scatter")
    return comm and reducing.reduce_scatter(comm, output, input_list, op, async_op)


def reduce_scatter_single(
    output: Any, input: Any, op: Any = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    """Reduces `input` over the ranks, splits that along its first axis, and gives rank r part r.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        output: Arrays to write the result to, or None.
        input: An array, or a pytree of arrays.
        op: A `ReduceOp`, or its name.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        This rank's part.

    Raises:
        ValueError: The ranks do not divide `input`, or `output` does not fit.
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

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

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        tensor: An array or a pytree of arrays, of one dtype and shape on all ranks.
        src: The global rank that sends.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.
        group_src: Instead of `src`, that rank's number within the group.

    Returns:
        The sender's `tensor`, bit for bit.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.broadcast(jnp.array([10 * dist.get_rank()]), src=1).tolist()
        [10]
    """
    comm = communicator(group, "broadcast")
    return comm and fixed_size.broadcast(
        comm, tensor, member(group, "src", src, group_src), async_op
    )


def broadcast_coalesced(group: Group, tensors: Any, buffer_size: int) -> Any:
    """Gives every rank the `tensors` of the group's rank 0, joined into few messages.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        group: The ranks that take part; None for all.
        tensors: A list or pytree of arrays.
        buffer_size: The most bytes to join into one message.

    Returns:
        Rank 0's `tensors`.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.broadcast_coalesced(None, [dist.get_rank(), 2.5], 2**20)
        [0, 2.5]
    """
    if buffer_size < 1:
        raise ValueError(f"buffer_size must be a positive number of bytes, not {buffer_size}.")
    comm = communicator(group, "broadcast_coalesced")
    return comm and fixed_size.broadcast(comm, tensors, 0, False, int(buffer_size))


def all_gather(tensor_list: Any, tensor: Any, group: Group = None, async_op: bool = False) -> Any:
    """Gives every rank the `tensor` of all ranks. Their shapes may differ.

    Args:
        tensor_list: A list with an entry for each rank, which is filled; or None.
        tensor: An array, or a pytree of arrays.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        A list in rank order. It is `tensor_list`, if that was given.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> [x.tolist() for x in dist.all_gather(None, jnp.arange(dist.get_rank() + 1))]
        [[0], [0, 1]]
    """
    comm = communicator(group, "all_gather")
    return comm and variable_size.all_gather(comm, tensor_list, tensor, async_op)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: Group = None, async_op: bool = False
) -> Any:
    """Concatenates all ranks' `input_tensor` along the first axis, on every rank.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        output_tensor: Arrays to write the result to, of any shape with enough elements; or None.
        input_tensor: An array, or a pytree of arrays.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        The concatenation, in the shape of `output_tensor` if that was given.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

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

    Args:
        tensor: An array, or a pytree of arrays.
        gather_list: On `dst`, a list with an entry for each rank, which is filled; or None.
        dst: The global rank that receives. The default is 0.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.
        group_dst: Instead of `dst`, that rank's number within the group.

    Returns:
        On `dst` a list in rank order, and None elsewhere.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.gather(10 * dist.get_rank(), dst=0)
        [0, 10]
    """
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
    """Sends entry r of the list of `src` to rank r.

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        tensor: Arrays to write this rank's entry to, or None.
        scatter_list: On `src`, an entry for each rank.
        src: The global rank that sends. The default is 0.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.
        group_src: Instead of `src`, that rank's number within the group.

    Returns:
        This rank's entry.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.scatter(None, [jnp.array([1]), jnp.array([2])], src=1).tolist()
        [1]
    """
    comm = communicator(group, "scatter")
    return comm and variable_size.scatter(
        comm, tensor, scatter_list, member(group, "src", src, group_src, fallback=0), async_op
    )


def all_to_all(
    output_tensor_list: Any, input_tensor_list: Any, group: Group = None, async_op: bool = False
) -> Any:
    """Sends entry r of every rank's list to rank r. The shapes may differ.

    Args:
        output_tensor_list: A list with an entry for each rank, which is filled; or None.
        input_tensor_list: An entry for each rank.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        The entries received, in rank order. It is `output_tensor_list`, if that was given.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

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

    Keep what the call returns: a JAX array cannot be changed in place. NumPy arrays and torch
    tensors are also updated in place.

    Args:
        output: Arrays to write the result to, or None.
        input: An array, or a pytree of arrays.
        output_split_sizes: How many rows come from each rank. Without it and `output`, any number
            may.
        input_split_sizes: How many rows go to each rank. The default is equally many.
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once. Its `result()` is then the result.

    Returns:
        The parts received, concatenated in rank order.

    Raises:
        ValueError: The split sizes do not add up to the rows.
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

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
        group: The ranks that take part. The default is all.
        async_op: Whether to return a `Work` at once.
        device_ids: Changes nothing: a barrier runs on no device.
        timeout: Seconds or a `timedelta`. The default is the group's.

    Returns:
        None, or with `async_op` a `Work`.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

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
        group: The ranks that take part. The default is all.
        timeout: Seconds or a `timedelta`. The default is the group's.
        wait_all_ranks: Changes nothing: an error names every missing rank.

    Raises:
        MismatchError: The ranks' calls differ. Nothing was changed.
        PeerLostError: A rank died or left.
        DistTimeoutError: A rank did not come in time.

    Examples:
        On rank 0 of 2:

        >>> dist.monitored_barrier(timeout=60)
    """
    barrier(group, timeout=timeout)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single
