"""Exchanges the edges of an array that is split over the ranks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rsdist.collectives.arguments import Groups, Leaf, map_leaves, static_int
from rsdist.collectives.axes import AxisName, PyTree, as_tuple, axis_names, to_varying
from rsdist.collectives.axis_groups import AxisGroup, find_axis_group, shifted
from rsdist.collectives.bits import move
from rsdist.other_names import explaining_calls

_MODES = "constant", "edge", "reflect", "symmetric"


@explaining_calls
def halo_exchange(
    x: PyTree,
    axis_name: AxisName,
    *,
    width: int | Sequence[int] = 1,
    axis: int | Sequence[int] = 0,
    wrap: bool | Sequence[bool] = True,
    groups: Groups = None,
    mode: str = "constant",
) -> PyTree:
    """Extends `x` with the nearest rows of its neighbours, as a stencil or convolution needs.

    For a grid, give an `axis` for each name: `halo_exchange(x, ("x", "y"), axis=(0, 1))`. Beware
    that a tuple of names with a single `axis` is no grid, but one ring of all those ranks.

    Args:
        x: A pytree of arrays.
        axis_name: The name of a mapped axis, or a tuple of names.
        width: How many rows come from each neighbour. On a grid, one for all axes or one for each.
        axis: The axis of each leaf along which the ranks' parts adjoin, or one for each name.
        wrap: Whether the first and the last rank are neighbours. On a grid, as `width`.
        groups: A partition of the axis into equal parts, each of which acts on its own. A grid
            takes none.
        mode: What fills the ends where `wrap` is off, as in `jnp.pad`: "constant" for zeros,
            "edge", "reflect" or "symmetric".

    Returns:
        On rank r: the last `width` rows of rank r - 1, then `x`, then the first `width` rows of
        rank r + 1. On a grid, that along each axis, corners included.

    Raises:
        ValueError: `width` is negative, or more than the rows of a leaf; the names, axes, widths
            and wraps differ in number; or `mode` is unknown, or given where every axis wraps.

    Examples:
        >>> extend = lambda x: rsdist.halo_exchange(x, "i", wrap=False, mode="edge")
        >>> rsdist.simulate(extend, "i")(jnp.array([[1, 2], [3, 4]])).tolist()
        [[1, 1, 2, 3], [2, 3, 4, 4]]
    """
    names, axes = _rings(axis_name, axis, groups)
    rings = [find_axis_group(name, groups) for name in names]
    widths = [static_int("width", each) for each in _for_each("width", width, axes)]
    wraps = _for_each("wrap", wrap, axes)
    if (filling := str(mode).strip().lower()) not in _MODES:
        raise ValueError(
            f"halo_exchange: mode={mode!r} is unknown. Pass one of {_MODES}, or wrap=True."
        )
    if filling != "constant" and all(wraps):
        raise ValueError(
            f"halo_exchange: mode={mode!r} fills the ends, but wrap={wrap} leaves none. "
            "Pass wrap=False, or leave out mode."
        )

    def extend(leaf: Leaf) -> jax.Array:
        array, found = leaf.array, [leaf.axis("axis", each) for each in axes]
        if len(set(found)) < len(found):
            raise ValueError(f"{leaf.where}: axis={axis} repeats an axis. Give each name its own.")
        # A later axis sends the rows that an earlier one added, which fills the corners.
        for ring, along, width, wrap in zip(rings, found, widths, wraps, strict=True):
            rows = array.shape[along]
            if not 0 <= width <= rows:
                raise ValueError(
                    f"{leaf.where} has {rows} rows along axis={along}, so width={width} is out of "
                    f"range. Use 0 to {rows}, or split the array over fewer ranks."
                )
            array = move(ring, functools.partial(_extend, ring, along, width, wrap, filling), array)
        return array

    return map_leaves("halo_exchange", extend, x)


def _rings(axis_name: AxisName, axis: Any, groups: Groups) -> tuple[Sequence, Sequence]:
    """The names of each ring of ranks, and the axis along which it lies."""
    if not isinstance(axis, tuple | list):
        return [axis_name], [axis]
    names = as_tuple(axis_name)
    axis_names(tuple(name for ring in names for name in axis_names(ring)))
    if len(names) != len(axis):
        raise ValueError(
            f"halo_exchange: axis={axis} does not match axis_name={axis_name!r}. Give one axis for "
            "each name, as in halo_exchange(x, ('x', 'y'), axis=(0, 1))."
        )
    if groups is not None and len(names) > 1:
        raise ValueError("halo_exchange: a grid takes no groups. Call it once for each axis.")
    return names, axis


def _for_each(name: str, value: Any, axes: Sequence) -> Sequence:
    if not isinstance(value, tuple | list):
        return [value] * len(axes)
    if len(value) != len(axes):
        raise ValueError(
            f"halo_exchange: {name}={value} has {len(value)} entries, and axis has {len(axes)}. "
            "Give one for all axes, or one for each."
        )
    return value


def _extend(
    ring: AxisGroup, axis: int, width: int, wrap: bool, mode: str, x: jax.Array
) -> jax.Array:
    def rows(array: jax.Array, start: int, stop: int) -> jax.Array:
        return lax.slice_in_dim(array, start, stop, axis=axis)

    x, length, fills = to_varying(x, ring.names), x.shape[axis], not wrap and mode != "constant"
    if fills and width and ring.size == 1:
        return jnp.pad(x, [(width * (each == axis),) * 2 for each in range(x.ndim)], mode)
    before = ring.permute(rows(x, length - width, length), shifted(ring.size, 1, wrap))
    after = ring.permute(rows(x, 0, width), shifted(ring.size, -1, wrap))
    if fills and width:
        # The reflection of a whole block reaches one row into the neighbour's.
        inner = lax.concatenate([before, x, after], axis)
        skip = int(mode == "reflect")
        first = rows(inner, width + skip, width + (1 if mode == "edge" else width + skip))
        last = rows(inner, length + (width - 1 if mode == "edge" else -skip), length + width - skip)
        before = jnp.where(ring.rank() == 0, jnp.flip(first, axis), before)
        after = jnp.where(ring.rank() == ring.size - 1, jnp.flip(last, axis), after)
    if x.ndim == 1:  # JAX 0.10 joins the bits of a vector 7 times sooner as a row.
        return lax.concatenate([before[None], x[None], after[None]], 1)[0]
    return lax.concatenate([before, x, after], axis)
