"""Exchanges the edges of an array that is split over the ranks."""

import jax
from jax import lax

from rsdist.collectives.arguments import Groups, Leaf, map_leaves, static_int
from rsdist.collectives.axes import AxisName, PyTree, to_varying
from rsdist.collectives.axis_groups import find_axis_group, shifted
from rsdist.collectives.bits import move


def halo_exchange(
    x: PyTree,
    axis_name: AxisName,
    *,
    width: int = 1,
    axis: int = 0,
    wrap: bool = True,
    groups: Groups = None,
) -> PyTree:
    """Extends `x` with the nearest rows of both neighbours, as a stencil or convolution needs.

    Args:
        x: A pytree of arrays.
        axis_name: The name of a mapped axis, or a tuple of names.
        width: How many rows come from each neighbour.
        axis: The axis of each leaf along which the ranks' parts adjoin.
        wrap: Whether the first and the last rank are neighbours. If not, zeros stand in.
        groups: A partition of the axis into equal parts, each of which acts on its own.

    Returns:
        On rank r: the last `width` rows of rank r - 1, then `x`, then the first `width` rows of
        rank r + 1.

    Raises:
        ValueError: `width` is negative, or more than the rows of a leaf.

    Examples:
        >>> extend = lambda x: rsdist.halo_exchange(x, "i", wrap=False)
        >>> rsdist.simulate(extend, "i")(jnp.array([[1, 2], [3, 4]])).tolist()
        [[0, 1, 2, 3], [2, 3, 4, 0]]
    """
    group, width = find_axis_group(axis_name, groups), static_int("width", width)

    def extend(leaf: Leaf) -> jax.Array:
        along = leaf.axis("axis", axis)
        rows = leaf.array.shape[along]
        if not 0 <= width <= rows:
            raise ValueError(
                f"{leaf.where} has {rows} rows along axis={axis}, so width={width} is out of "
                f"range. Use 0 to {rows}, or split the array over fewer ranks."
            )

        def route(array: jax.Array) -> jax.Array:
            first = lax.slice_in_dim(array, 0, width, axis=along)
            last = lax.slice_in_dim(array, rows - width, rows, axis=along)
            before = group.permute(last, shifted(group.size, 1, wrap))
            after = group.permute(first, shifted(group.size, -1, wrap))
            return lax.concatenate([before, to_varying(array, group.names), after], along)

        return move(group, route, leaf.array)

    return map_leaves("halo_exchange", extend, x)
