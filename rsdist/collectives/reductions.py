"""The collectives that combine the ranks' values."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from rsdist.collectives import algorithms, gpu_algorithms
from rsdist.collectives.arguments import Groups, Leaf, check_rank, flatten, static_int
from rsdist.collectives.arithmetic import Arithmetic, check_accumulate
from rsdist.collectives.axes import AxisName, PyTree
from rsdist.collectives.axis_groups import AxisGroup, find_axis_group
from rsdist.collectives.buckets import map_in_buckets
from rsdist.collectives.ops import ReduceOp, check_dtype
from rsdist.other_names import explaining_calls


@explaining_calls
def all_reduce(
    x: PyTree,
    axis_name: AxisName,
    *,
    op: ReduceOp | str = "sum",
    groups: Groups = None,
    accumulate: DTypeLike | None = None,
    bucket_bytes: int | None = None,
) -> PyTree:
    """Reduces `x` over all ranks, and gives every rank the result.

    Args:
        x: A pytree of arrays.
        axis_name: The name of a mapped axis, or a tuple of names.
        op: A `ReduceOp`, or its name.
        groups: A partition of the axis into equal parts, each of which acts on its own.
        accumulate: The dtype in which SUM, MEAN and PRODUCT combine floats of 16 bits or fewer;
            float32 by default. Wider floats use it only if it is wider than they are.
        bucket_bytes: Joins leaves of one dtype into buckets of up to this size, each reduced by
            one collective. A leaf of more than half this size is reduced alone.

    Returns:
        The reduction, with the structure, shapes and dtypes of `x`.

    Raises:
        ValueError: `op` is unknown; or `axis_name` is not bound, or `groups` is no partition into
            equal parts.
        TypeError: `op` cannot reduce a leaf's dtype, as MEAN cannot an integer.

    Examples:
        >>> step = lambda x: rsdist.all_reduce(x, "i", op="mean")
        >>> rsdist.simulate(step, "i")(jnp.array([1.0, 2.0, 6.0])).tolist()
        [3.0, 3.0, 3.0]
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure, arithmetic_for = _operands("all_reduce", group, x, op, accumulate)
    bucket_bytes = 0 if bucket_bytes is None else static_int("bucket_bytes", bucket_bytes)
    if bucket_bytes < 0:
        raise ValueError(f"bucket_bytes={bucket_bytes} is negative. Pass a size, or None for none.")
    reduce_arrays = functools.partial(_all_reduce, group, arithmetic_for)
    arrays = [leaf.array for leaf in leaves]
    return structure.unflatten(map_in_buckets(reduce_arrays, arrays, bucket_bytes))


@explaining_calls
def reduce(
    x: PyTree,
    axis_name: AxisName,
    *,
    root: int = 0,
    op: ReduceOp | str = "sum",
    groups: Groups = None,
    accumulate: DTypeLike | None = None,
) -> PyTree:
    """Reduces `x` over all ranks, and gives `root` the result.

    Args:
        root: The rank that receives the result, counted within its group.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        The reduction on `root`, and its own `x` on every other rank.

    Raises:
        ValueError: `root` is no rank.

    Examples:
        >>> step = lambda x: rsdist.reduce(x, "i", root=1)
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2, 3])).tolist()
        [1, 6, 3]
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure, arithmetic_for = _operands("reduce", group, x, op, accumulate)
    is_root = group.rank() == check_rank("root", root, group.size)
    arrays = [leaf.array for leaf in leaves]
    totals = _all_reduce(group, arithmetic_for, arrays)
    return structure.unflatten(map(functools.partial(lax.select, is_root), totals, arrays))


@explaining_calls
def reduce_scatter(
    x: PyTree,
    axis_name: AxisName,
    *,
    op: ReduceOp | str = "sum",
    axis: int = 0,
    tiled: bool = False,
    groups: Groups = None,
    accumulate: DTypeLike | None = None,
) -> PyTree:
    """Reduces `x` over all ranks, and gives rank r piece r of the result.

    Args:
        axis: The axis of each leaf that is cut into pieces.
        tiled: If false, `axis` has one entry for each rank and is dropped. If true, its length is
            a multiple of the number of ranks, and is divided by it.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        This rank's piece of each reduced leaf.

    Raises:
        ValueError: The ranks do not divide `axis`.

    Examples:
        >>> step = lambda x: rsdist.reduce_scatter(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([[1, 2], [10, 20]])).tolist()
        [11, 22]
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure, arithmetic_for = _operands("reduce_scatter", group, x, op, accumulate)
    splits = [leaf.split_axis("axis", axis, group.size, tiled=tiled) for leaf in leaves]
    pieces = [leaf.array for leaf in leaves]
    for dtype, places in _by_dtype(pieces).items():
        arrays, axes = [pieces[i] for i in places], [splits[i] for i in places]
        reduced = gpu_algorithms.reduce_scatter(group, arithmetic_for(dtype), arrays, axes)
        for index, piece in zip(places, reduced, strict=True):
            pieces[index] = piece if tiled else piece.squeeze(splits[index])
    return structure.unflatten(pieces)


@explaining_calls
def scan(
    x: PyTree,
    axis_name: AxisName,
    *,
    op: ReduceOp | str = "sum",
    exclusive: bool = False,
    groups: Groups = None,
    accumulate: DTypeLike | None = None,
) -> PyTree:
    """Gives rank r the reduction of `x` over ranks 0 to r.

    Args:
        exclusive: Whether to leave out rank r itself. Rank 0 then gets the identity of `op`, or 0
            for MEAN.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        The running reduction, with the structure, shapes and dtypes of `x`.

    Examples:
        >>> step = lambda x: rsdist.scan(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2, 3])).tolist()
        [1, 3, 6]
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure, arithmetic_for = _operands("scan", group, x, op, accumulate)

    def scan_each(arrays: list[jax.Array]) -> list[jax.Array]:
        return [algorithms.scan(group, arithmetic_for(x.dtype), x, exclusive) for x in arrays]

    arrays = [leaf.array for leaf in leaves]
    return structure.unflatten(
        map_in_buckets(scan_each, arrays, gpu_algorithms.bucket_bytes(group))
    )


def _all_reduce(
    group: AxisGroup, arithmetic_for: Callable[[np.dtype], Arithmetic], arrays: list[jax.Array]
) -> list[jax.Array]:
    results: dict[int, jax.Array] = {}
    for dtype, places in _by_dtype(arrays).items():
        totals = gpu_algorithms.all_reduce(
            group, arithmetic_for(dtype), [arrays[i] for i in places]
        )
        results.update(zip(places, totals, strict=True))
    return [results[index] for index in range(len(arrays))]


def _by_dtype(arrays: list[jax.Array]) -> dict[np.dtype, list[int]]:
    places: dict[np.dtype, list[int]] = {}
    for index, x in enumerate(arrays):
        places.setdefault(x.dtype, []).append(index)
    return places


def _operands(
    function: str, group: AxisGroup, x: PyTree, op: ReduceOp | str, accumulate: DTypeLike | None
) -> tuple[list[Leaf], jax.tree_util.PyTreeDef, Callable[[np.dtype], Arithmetic]]:
    """The checked leaves of `x`, its structure, and the arithmetic for each dtype."""
    op, wanted = ReduceOp(op), check_accumulate(accumulate)

    def arithmetic_for(dtype: np.dtype) -> Arithmetic:
        # One addition rounds once in any dtype, so two ranks need no wider one.
        as_it_is = op is ReduceOp.SUM and group.size <= 2 and dtype in (jnp.float16, jnp.bfloat16)
        return Arithmetic.of(op, dtype, dtype if as_it_is and wanted is None else wanted)

    leaves, structure = flatten(function, x)
    for leaf in leaves:
        check_dtype(op, leaf.array.dtype, leaf.where)
        if op is ReduceOp.SUM and leaf.array.dtype == bool:
            raise TypeError(
                f"{leaf.where} has dtype bool, which cannot hold a SUM. To count, as lax.psum "
                "does, pass x.astype(int). For 'any', pass op='max'."
            )
    return leaves, structure, functools.cache(arithmetic_for)
