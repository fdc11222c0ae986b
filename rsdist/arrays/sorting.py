"""Stable sorts: each rank sorts its block, sends each run to the rank that it belongs to, and sorts
what it receives. Where there are columns for all ranks, each sorts some whole columns instead."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from rsdist.arrays import blocks
from rsdist.arrays.redistribution import redistribute
from rsdist.arrays.selection import locate
from rsdist.collectives import all_gather, permute, rank, size
from rsdist.collectives.axes import AxisName


def sort(
    x: ArrayLike, axis_name: AxisName, *, axis: int = 0, descending: bool = False
) -> jax.Array:
    """`jnp.sort` of a split array. Each rank sends about two blocks, or three if `descending`.

    Args:
        x: This rank's block.
        axis_name: The name of a mapped axis, or a tuple of names.
        axis: The axis along which the array is split and sorted.
        descending: Whether the largest comes first. NaN is the largest.

    Returns:
        This rank's block of the sorted array.

    Raises:
        ValueError: `axis` is out of range, JAX's integers cannot index the whole axis, or
            `axis_name` is not bound.

    Examples:
        >>> step = lambda x: rsdist.arrays.sort(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([[7, 1], [9, 4]])).tolist()
        [[1, 4], [7, 9]]
    """

    def sort_column(column: jax.Array) -> jax.Array:
        (column,) = _sort_by_first([column], axis_name)
        return _flip(column, axis_name) if descending else column

    return _by_columns(jnp.sort, sort_column, x, axis_name, axis, descending)


def argsort(
    x: ArrayLike, axis_name: AxisName, *, axis: int = 0, descending: bool = False
) -> jax.Array:
    """`jnp.argsort` of a split array. Equal values keep their order, also if `descending`.

    The arguments, and their errors, are as in `sort`.

    Returns:
        This rank's block of the indices that sort the whole array, as `take` needs them.

    Examples:
        >>> step = lambda x: rsdist.arrays.argsort(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([[7, 1], [9, 4]])).tolist()
        [[1, 3], [0, 2]]
    """

    def sort_column(column: jax.Array) -> jax.Array:
        rows, column = len(column), lax.stop_gradient(column)
        indices = jnp.arange(rows) + rank(axis_name).astype(int) * rows
        if not descending:
            return _sort_by_first([column, indices], axis_name)[1]
        flipped = [_flip(column, axis_name), size(axis_name) * rows - 1 - indices]
        return _flip(_sort_by_first(flipped, axis_name)[1], axis_name)

    return _by_columns(jnp.argsort, sort_column, x, axis_name, axis, descending)


def _by_columns(
    namesake: Callable[..., jax.Array],
    sort_column: Callable[[jax.Array], jax.Array],
    x: ArrayLike,
    axis_name: AxisName,
    axis: int,
    descending: bool,
) -> jax.Array:
    x, axis = blocks.check_block(namesake.__name__, x, axis_name, axis)
    blocks.index_dtype(namesake.__name__, x.shape[axis] * size(axis_name))
    if not x.size:
        return blocks.varying_like(namesake(x, axis), x)
    matrix = blocks.as_matrix(x, axis)
    if blocks.fits_one_gather(matrix, axis_name):
        whole, rows = all_gather(matrix, axis_name, axis=1, tiled=True, to="varying"), x.shape[axis]
        whole = namesake(whole, descending=descending)
        matrix = lax.dynamic_slice_in_dim(whole, rank(axis_name) * rows, rows, 1)
    elif blocks.has_columns_for_all(matrix, axis_name):
        whole = namesake(blocks.to_whole_columns(matrix, axis_name), descending=descending)
        matrix = blocks.from_whole_columns(whole, axis_name, len(matrix))
    else:
        matrix = jax.vmap(sort_column)(matrix)
    return blocks.from_matrix(matrix, x.shape, axis)


def _sort_by_first(arrays: list[jax.Array], axis_name: AxisName) -> list[jax.Array]:
    rows = len(arrays[0])
    arrays = list(lax.sort(blocks.varying_like(arrays, arrays[0]), is_stable=True))
    cuts, _ = locate(arrays[0], rows * jnp.arange(1, size(axis_name)), axis_name)
    arrays = redistribute(arrays, jnp.pad(cuts, 1, constant_values=(0, rows)), axis_name)
    return list(lax.sort(arrays, is_stable=True))


def _flip(x: jax.Array, axis_name: AxisName) -> jax.Array:
    pairs = list(enumerate(reversed(range(size(axis_name)))))
    return permute(x[::-1], axis_name, pairs=pairs)
