"""The collectives that move values between ranks unchanged. They take every dtype."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from rsdist.collectives import gpu_algorithms
from rsdist.collectives.arguments import (
    Groups,
    Leaf,
    Pairs,
    check_pairs,
    check_rank,
    flatten,
    map_leaves,
    static_int,
)
from rsdist.collectives.axes import AxisName, PyTree
from rsdist.collectives.axis_groups import (
    AxisGroup,
    cut,
    find_axis_group,
    join,
    shifted,
    zero_unless,
)
from rsdist.collectives.bits import move
from rsdist.collectives.buckets import apply_joined, buckets_of
from rsdist.other_names import explaining_calls


@explaining_calls
def broadcast(x: PyTree, axis_name: AxisName, *, root: int = 0, groups: Groups = None) -> PyTree:
    """Gives every rank the `x` of `root`.

    Args:
        root: The rank that sends, counted within its group.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        The root's `x`: bit for bit, unless it is being differentiated.

    Raises:
        ValueError: `root` is no rank.

    Examples:
        >>> step = lambda x: rsdist.broadcast(x, "i", root=2)
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2, 3])).tolist()
        [3, 3, 3]
    """
    group = find_axis_group(axis_name, groups)
    root = check_rank("root", root, group.size)
    route = functools.partial(gpu_algorithms.broadcast, group, root)
    return map_leaves("broadcast", lambda leaf: move(group, route, leaf.array, adds=True), x)


@explaining_calls
def all_gather(
    x: PyTree,
    axis_name: AxisName,
    *,
    axis: int = 0,
    tiled: bool = False,
    groups: Groups = None,
    to: str = "invarying",
) -> PyTree:
    """Gives every rank the `x` of all ranks, in rank order.

    Args:
        axis: The axis of the result along which the ranks' leaves lie.
        tiled: Whether to join the leaves along an axis that they have, or stack them on a new one.
        to: How `check_vma` types the result. "invarying" is equal on all ranks, as `out_specs=P()`
            needs, and its gradient takes an all-reduce. "varying" is lax's default, and its
            gradient is a reduce-scatter. With `groups` the result always varies.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        The ranks' leaves, stacked or joined.

    Raises:
        ValueError: `axis` is out of range.

    Examples:
        >>> step = lambda x: rsdist.all_gather(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2])).tolist()
        [[1, 2], [1, 2]]
    """
    group = find_axis_group(axis_name, groups)
    if to not in ("invarying", "varying"):
        raise ValueError(f"all_gather: to={to!r} is not a type. Pass 'invarying' or 'varying'.")
    varying = to == "varying"
    return map_leaves(
        "all_gather", lambda leaf: _gather(group, leaf, axis, tiled, None, varying), x
    )


@explaining_calls
def gather(
    x: PyTree,
    axis_name: AxisName,
    *,
    root: int = 0,
    axis: int = 0,
    tiled: bool = False,
    groups: Groups = None,
) -> PyTree:
    """Gives `root` the `x` of all ranks, in rank order.

    Args:
        root: The rank that receives, counted within its group.

    The other arguments, and their errors, are as in `all_gather`.

    Returns:
        The result of `all_gather` on `root`, and zeros of that shape on every other rank.

    Raises:
        ValueError: `root` is no rank.

    Examples:
        >>> step = lambda x: rsdist.gather(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2])).tolist()
        [[1, 2], [0, 0]]
    """
    group = find_axis_group(axis_name, groups)
    root = check_rank("root", root, group.size)
    return map_leaves("gather", lambda leaf: _gather(group, leaf, axis, tiled, root, True), x)


def _gather(
    group: AxisGroup, leaf: Leaf, axis: int, tiled: bool, root: int | None, varying: bool
) -> jax.Array:
    axis = leaf.axis("axis", axis, new=not tiled)

    def route(array: jax.Array) -> jax.Array:
        gathered = group.gather(array if tiled else lax.expand_dims(array, [axis]), axis, varying)
        return gathered if root is None else zero_unless(group.rank() == root, gathered)

    return move(group, route, leaf.array)


@explaining_calls
def scatter(
    x: PyTree,
    axis_name: AxisName,
    *,
    root: int = 0,
    axis: int = 0,
    tiled: bool = False,
    groups: Groups = None,
) -> PyTree:
    """Gives rank r piece r of the `x` of `root`.

    Args:
        x: A pytree of arrays. Its values matter only on `root`.
        root: The rank that sends, counted within its group.
        axis: The axis of each leaf that is cut into pieces.
        tiled: If false, `axis` has one entry for each rank and is dropped. If true, its length is
            a multiple of the number of ranks, and is divided by it.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        This rank's piece of each of the root's leaves.

    Raises:
        ValueError: `root` is no rank, or the ranks do not divide `axis`.

    Examples:
        >>> step = lambda x: rsdist.scatter(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([[1, 2], [0, 0]])).tolist()
        [1, 2]
    """
    group = find_axis_group(axis_name, groups)
    root = check_rank("root", root, group.size)

    leaves, structure = flatten("scatter", x)
    splits = [leaf.split_axis("axis", axis, group.size, tiled=tiled) for leaf in leaves]

    def finish(index: int, received: jax.Array) -> jax.Array:
        return received[root] if tiled else received[root].squeeze(splits[index])

    return structure.unflatten(_exchange(group, leaves, splits, finish))


@explaining_calls
def all_to_all(
    x: PyTree,
    axis_name: AxisName,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    tiled: bool = False,
    groups: Groups = None,
) -> PyTree:
    """Gives rank r piece r of the `x` of every rank, in rank order.

    Args:
        split_axis: The axis of each leaf that is cut into pieces.
        concat_axis: The axis of the result along which the received pieces lie.
        tiled: If false, `split_axis` has one entry for each rank and is dropped, and the pieces
            are stacked on a new axis. If true, its length is a multiple of the number of ranks,
            and the pieces are joined along an axis that they have.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        The pieces that were sent to this rank, stacked or joined.

    Raises:
        ValueError: The ranks do not divide `split_axis`.

    Examples:
        >>> step = lambda x: rsdist.all_to_all(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([[1, 2], [3, 4]])).tolist()
        [[1, 3], [2, 4]]
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure = flatten("all_to_all", x)
    splits = [leaf.split_axis("split_axis", split_axis, group.size, tiled=tiled) for leaf in leaves]
    concats = [leaf.axis("concat_axis", concat_axis) for leaf in leaves]

    def finish(index: int, received: jax.Array) -> jax.Array:
        if tiled:
            return join(received, concats[index])
        return jnp.moveaxis(received.squeeze(splits[index] + 1), 0, concats[index])

    def alone(index: int, array: jax.Array) -> jax.Array:  # It compiles to what lax's does.
        return group.exchange(array, splits[index], concats[index])

    return structure.unflatten(_exchange(group, leaves, splits, finish, alone if tiled else None))


def _exchange(
    group: AxisGroup,
    leaves: list[Leaf],
    splits: list[int],
    finish: Callable[[int, jax.Array], jax.Array],
    alone: Callable[[int, jax.Array], jax.Array] | None = None,
) -> list[jax.Array]:
    """For each leaf, `finish` of its index and the stack of the pieces that this rank receives."""

    def route(bucket: list[int], arrays: list[jax.Array]) -> list[jax.Array]:
        if alone and len(bucket) == 1:
            return [alone(bucket[0], arrays[0])]
        stacks = [cut(x, splits[i], group.size) for i, x in zip(bucket, arrays, strict=True)]
        return list(map(finish, bucket, apply_joined(group.exchange, stacks)))

    arrays = [leaf.array for leaf in leaves]
    for bucket in buckets_of(arrays, gpu_algorithms.bucket_bytes(group)):
        moved = move(group, functools.partial(route, bucket), [arrays[i] for i in bucket])
        for index, array in zip(bucket, moved, strict=True):
            arrays[index] = array
    return arrays


@explaining_calls
def permute(x: PyTree, axis_name: AxisName, *, pairs: Pairs, groups: Groups = None) -> PyTree:
    """Sends `x` from the first rank of each pair to the second.

    Args:
        pairs: `(source, destination)` ranks, counted within the group. A rank sends at most once
            and receives at most once.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        What was sent to this rank, or zeros if nothing was.

    Raises:
        ValueError: A rank in `pairs` does not exist, or sends or receives twice.

    Examples:
        >>> step = lambda x: rsdist.permute(x, "i", pairs=[(0, 2), (2, 0)])
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2, 3])).tolist()
        [3, 0, 1]
    """
    group = find_axis_group(axis_name, groups)
    return _permute("permute", group, x, check_pairs(pairs, group.size))


@explaining_calls
def shift(
    x: PyTree, axis_name: AxisName, *, offset: int = 1, wrap: bool = True, groups: Groups = None
) -> PyTree:
    """Gives rank r the `x` of rank `r - offset`.

    Args:
        offset: How many ranks up each value moves; down, if negative.
        wrap: Whether what leaves at one end enters at the other. If not, zeros enter.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        What was sent to this rank.

    Examples:
        >>> step = lambda x: rsdist.shift(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2, 3])).tolist()
        [3, 1, 2]
    """
    group = find_axis_group(axis_name, groups)
    return _permute("shift", group, x, shifted(group.size, static_int("offset", offset), wrap))


def _permute(function: str, group: AxisGroup, x: PyTree, pairs: Pairs) -> PyTree:
    route = functools.partial(group.permute, pairs=pairs)
    return map_leaves(function, lambda leaf: move(group, route, leaf.array), x)
