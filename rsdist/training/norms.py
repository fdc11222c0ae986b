"""The norm of a tree whose leaves may be split over the ranks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from rsdist.collectives.axes import (
    AxisName,
    axis_names,
    checks_vma,
    other_manual_axes,
    varying_axes,
)
from rsdist.leaves import Leaves, read
from rsdist.training.averaging import fused, over_own_axes
from rsdist.training.leaves import named_leaves, widened
from rsdist.training.partition_specs import Axes, leaf_specs, splitting_axes


def global_norm(tree: Any, axis_name: AxisName, *, sharded: Any) -> jax.Array:
    """The Euclidean norm of the whole tree: shards are added up, and copies count once.

    Args:
        tree: This rank's part of a pytree. Leaves that are not floats are skipped.
        axis_name: The mapped axis, or a tuple of them. None for global arrays under `jit`.
        sharded: A pytree prefix of `PartitionSpec`s, all of whose mapped axes count. Or one of
            bools, where True means split over all of `axis_name`, and `check_vma` tells the rest.

    Returns:
        A scalar in float32 or wider, the same on every rank.

    Raises:
        ValueError: `sharded` does not fit `tree`, or holds bools where the map has a further axis
            and `check_vma` is off.

    Examples:
        >>> norm = lambda tree: rsdist.global_norm(tree, "i", sharded=(True, False))
        >>> shards, copies = jnp.array([1.0, 2.0]), jnp.array([2.0, 2.0])
        >>> rsdist.simulate(norm, "i")((shards, copies)).tolist()
        [3.0, 3.0]
    """
    names = () if axis_name is None else axis_names(axis_name)
    argument, floats = "global_norm: sharded", read(tree, "global_norm: tree", whole=False).floats
    axes = floats.select(splitting_axes(sharded, tree, names, argument, "tree"))
    specs = floats.select(leaf_specs(sharded, tree, argument, bools=True))
    for index, (name, leaf) in enumerate(named_leaves(floats.part, "tree")):
        if type(specs[index]) is bool:
            axes[index] += model_axes(leaf, names, f"global_norm: {name}", "sharded")
    return norm_of_shards(jax.tree.leaves(floats.part), axes)


def model_axes(leaf: Any, names: Axes, where: str, keyword: str) -> Axes:
    """The manual axes beside `names` that split a leaf, by its type. `keyword` takes specs."""
    others = other_manual_axes(names)
    if others and not checks_vma(others):
        raise ValueError(
            f"{where} may be split or repeated over {others}. The norm depends on which, and "
            f"with check_vma off that cannot be seen. Pass its PartitionSpec in {keyword}=, or "
            "turn check_vma on."
        )
    return tuple(name for name in others if name in varying_axes(leaf))


def norm_of_shards(leaves: Sequence[Any], axes: Sequence[Axes]) -> jax.Array:
    """The norm of leaves of which each is split over its own axes."""
    squares: dict[Axes, Any] = {}
    for leaf, names in zip(leaves, axes, strict=True):
        kind = tuple(sorted(names, key=str))
        squares[kind] = squares.get(kind, 0) + jnp.sum(jnp.abs(widened(leaf)) ** 2)
    totals = over_own_axes(fused, list(squares.values()), list(squares))
    return jnp.sqrt(sum(totals, jnp.float32(0)))


def clipped(tree: Any, norm: jax.Array, max_norm: float) -> Any:
    """`tree`, whose norm is `norm`, scaled down to `max_norm` if it is larger."""
    floats = Leaves(tree).floats
    scale = jnp.where(norm < max_norm, 1, max_norm / jnp.where(norm < max_norm, 1, norm))
    leaves = jax.tree.leaves(floats.part)
    return floats.merge([_scaled(jnp.asarray(leaf), scale) for leaf in leaves])


def _scaled(leaf: jax.Array, scale: jax.Array) -> jax.Array:
    wide = widened(leaf)
    return (wide * scale.astype(wide.dtype)).astype(leaf.dtype)
