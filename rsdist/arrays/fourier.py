"""Fourier transforms: along the split axis, each rank transforms some whole columns.

With too few columns, one step of Cooley and Tukey's gives a transform across ranks and one within.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rsdist.arrays import blocks
from rsdist.collectives import all_to_all, rank, size
from rsdist.collectives.arguments import Leaf
from rsdist.collectives.axes import AxisName


def fftn(
    x: ArrayLike, axis_name: AxisName, *, axis: int = 0, axes: Sequence[int] | None = None
) -> jax.Array:
    """`jnp.fft.fftn` of a split array. Each rank sends two complex blocks, or three for a long axis
    with few columns.

    Args:
        x: This rank's block.
        axis_name: The name of a mapped axis, or a tuple of names.
        axis: The axis along which the array and its transform are split.
        axes: The axes to transform; all by default. Without `axis` among them, nothing is sent.

    Returns:
        This rank's block of the transform, with the frequencies in NumPy's order.

    Raises:
        ValueError: An axis is out of range or given twice, or `axis_name` is not bound.

    Examples:
        >>> step = lambda x: rsdist.arrays.fftn(x, "i")
        >>> x = jnp.array([[[1.0, 2.0]], [[3.0, 4.0]]])
        >>> rsdist.simulate(step, "i")(x).real.tolist()
        [[[10.0, -2.0]], [[-4.0, 0.0]]]
    """
    return _transform("fftn", x, axis_name, axis, axes)


def ifftn(
    x: ArrayLike, axis_name: AxisName, *, axis: int = 0, axes: Sequence[int] | None = None
) -> jax.Array:
    """`jnp.fft.ifftn` of a split array: the inverse of `fftn`, at the same cost.

    The arguments, and their errors, are as in `fftn`.

    Returns:
        This rank's block of the inverse transform.

    Examples:
        >>> step = lambda x: rsdist.arrays.ifftn(x, "i")
        >>> x = jnp.array([[[10.0, -2.0]], [[-4.0, 0.0]]])
        >>> rsdist.simulate(step, "i")(x).real.tolist()
        [[[1.0, 2.0]], [[3.0, 4.0]]]
    """
    return _transform("ifftn", x, axis_name, axis, axes)


def _transform(
    name: str, x: ArrayLike, axis_name: AxisName, axis: int, axes: Sequence[int] | None
) -> jax.Array:
    x, axis = blocks.check_block(name, x, axis_name, axis)
    if axes is not None and not np.iterable(axes):
        raise TypeError(f"{name}: axes={axes!r} is not a sequence. Write axes=({axes!r},).")
    leaf, local = Leaf(x, f"{name}: x"), getattr(jnp.fft, name)
    chosen = [leaf.axis("axes", each) for each in (range(x.ndim) if axes is None else axes)]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{name}: axes={axes!r} repeats an axis. Give each once.")
    if axis not in chosen or not x.size or size(axis_name) == 1:
        return local(x, axes=chosen)
    if others := [each for each in chosen if each != axis]:
        x = local(x, axes=others)
    matrix = blocks.as_matrix(x, axis)
    if blocks.has_columns_for_all(matrix, axis_name):
        whole = local(blocks.to_whole_columns(matrix, axis_name), axes=[1])
        matrix = blocks.from_whole_columns(whole, axis_name, len(matrix))
    else:
        blocks.index_dtype(name, matrix.shape[1] * size(axis_name))
        matrix = jax.vmap(lambda column: _long_axis(name, column, axis_name))(matrix)
    return blocks.from_matrix(matrix, x.shape, axis)


def _long_axis(name: str, x: jax.Array, axis_name: AxisName) -> jax.Array:
    n, rows, me, local = size(axis_name), len(x), rank(axis_name), getattr(jnp.fft, name)
    across = local(all_to_all(blocks.in_pieces(x, n), axis_name), axes=[0])
    x = all_to_all(across, axis_name).ravel()[:rows]
    turn = (-2 if name == "fftn" else 2) * math.pi / (n * rows)
    x = local(x * _phases(me.astype(x.real.dtype) * turn, rows))
    return _cyclic_to_blocks(x, axis_name)


def _phases(angle: jax.Array, count: int) -> jax.Array:
    """`exp(1j * angle * arange(count))`, from two short tables, since sines cost more than FFTs."""
    side = math.isqrt(count - 1) + 1
    angles = angle * jnp.arange(side, dtype=angle.dtype)
    coarse, fine = (jax.lax.complex(jnp.cos(a), jnp.sin(a)) for a in (angles * side, angles))
    return jnp.outer(coarse, fine).ravel()[:count]


def _cyclic_to_blocks(x: jax.Array, axis_name: AxisName) -> jax.Array:
    """From rank r holding entries r, r + n, r + 2n and so on, to its block."""
    n, rows, me = size(axis_name), len(x), rank(axis_name).astype(int)
    if rows % n == 0:
        return all_to_all(x.reshape(n, -1), axis_name).T.ravel()
    firsts = -((me - rows * jnp.arange(n)) // n)
    indices = firsts[:, None] + jnp.arange(-(-rows // n))[None]
    received = all_to_all(x.at[indices].get(mode="clip"), axis_name)
    return jnp.roll(received, -(me * rows % n), 0).T.ravel()[:rows]
