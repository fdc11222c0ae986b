"""Means and variances over all ranks that padding does not disturb."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rsdist.collectives.arguments import flatten
from rsdist.collectives.axes import AxisName
from rsdist.collectives.ops import ReduceOp, check_dtype
from rsdist.training.averaging import fused
from rsdist.training.leaves import named_leaves, widened


def weighted_mean(x: Any, weight: ArrayLike, axis_name: AxisName) -> Any:
    """`sum(x * weight) / sum(weight)` over the axes of `weight` and over all ranks.

    Args:
        x: A pytree of numbers or bools, each leaf's shape starting with that of `weight`.
        weight: A mask or weights for the samples; or a scalar, such as this rank's count beside
            its mean. Where it is zero, `x` may hold anything, even NaN.
        axis_name: The mapped axis, or a tuple of them. None for global arrays under `jit`.

    Returns:
        Each leaf without the axes of `weight`, in float32 or wider. Zero if all weights are.

    Raises:
        ValueError: A leaf's shape does not start with that of `weight`.

    Examples:
        >>> mean = rsdist.simulate(lambda x, mask: rsdist.weighted_mean(x, mask, "i"), "i")
        >>> x, mask = jnp.array([[1.0, 2.0], [6.0, 99.0]]), jnp.array([[1, 1], [1, 0]])
        >>> mean(x, mask).tolist()
        [3.0, 3.0]
    """
    _check("weighted_mean", x)
    axes = tuple(range(np.ndim(weight)))
    sums = [
        _weighted_sum(leaf, _aligned(weight, leaf, "weighted_mean: weight", name), axes)
        for name, leaf in named_leaves(x, "x")
    ]
    means = [_ratio(*pair).squeeze(axes) for pair in fused(sums, axis_name)]
    return jax.tree.unflatten(jax.tree.structure(x), means)


def moments(
    x: Any, axis_name: AxisName, axes: int | Sequence[int] = 0, mask: ArrayLike | None = None
) -> tuple[Any, Any]:
    """The mean and variance over `axes` and over all ranks, as batch norm needs them.

    The variance is taken around the global mean in a second collective, so it stays accurate when
    the mean is far from zero.

    Args:
        x: An array, or a pytree of them.
        axis_name: The mapped axis, or a tuple of them. None for global arrays under `jit`.
        axes: The axes of each leaf to reduce, such as `(0, 1, 2)` for images with channels last.
        mask: Which entries count, or their weights. Its axes match the first axes of `x`. Where
            it is zero, `x` may hold anything, even NaN.

    Returns:
        `(mean, variance)` without `axes`, in float32 or wider. The variance divides by the count,
        not by one less. Both are zero if nothing counts.

    Raises:
        ValueError: `axes` or `mask` does not fit a leaf.

    Examples:
        >>> step = rsdist.simulate(lambda x: rsdist.moments(x, "i"), "i")
        >>> mean, variance = step(jnp.array([[1.0, 3.0], [5.0, 7.0]]))
        >>> mean.tolist(), variance.tolist()
        ([4.0, 4.0], [5.0, 5.0])
    """
    _check("moments", x)
    leaves = []
    for name, leaf in named_leaves(x, "x"):
        weight = _aligned(1 if mask is None else mask, leaf, "moments: mask", name)
        over = np.lib.array_utils.normalize_axis_tuple(axes, np.ndim(leaf), f"moments: {name}")
        leaves.append((jnp.where(weight == 0, 0, widened(leaf)), weight, over))
    sums = fused([_weighted_sum(*each) for each in leaves], axis_name)
    means = [_ratio(*pair) for pair in sums]
    squares = []
    for (leaf, weight, over), mean in zip(leaves, means, strict=True):
        distance = leaf - mean
        squares.append(_weighted_sum((distance * distance.conj()).real, weight, over)[0])
    spreads = zip(fused(squares, axis_name), sums, strict=True)
    variances = [_ratio(square, count) for square, (_, count) in spreads]

    def as_tree(results: list[jax.Array]) -> Any:
        pairs = zip(results, leaves, strict=True)
        return jax.tree.unflatten(
            jax.tree.structure(x), [each.squeeze(over) for each, (_, _, over) in pairs]
        )

    return as_tree(means), as_tree(variances)


def _check(function: str, x: Any) -> None:
    for leaf in flatten(function, x)[0]:
        check_dtype(ReduceOp.MAX, leaf.array.dtype, leaf.where)


def _aligned(weight: ArrayLike, leaf: Any, what: str, name: str) -> jax.Array:
    """`weight` with as many axes as `leaf`, matched from the first."""
    ours, theirs = np.shape(weight), np.shape(leaf)
    if len(ours) > len(theirs) or any(a not in (1, b) for a, b in zip(ours, theirs, strict=False)):
        raise ValueError(
            f"{what} has shape {ours}, which is not the start of {theirs}, the shape of {name}. "
            "Pass one value for each sample, and put the samples' axes first."
        )
    return widened(weight).reshape(ours + (1,) * (len(theirs) - len(ours)))


def _weighted_sum(leaf: Any, weight: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, ...]:
    leaf = widened(leaf)
    leaf = jnp.where((weight == 0) & ~jnp.isfinite(leaf), 0, leaf)
    counted = [leaf.shape[axis] if axis in axes else n for axis, n in enumerate(weight.shape)]
    terms = (leaf * weight, jnp.broadcast_to(weight, counted))
    return tuple(term.sum(axes, keepdims=True) for term in terms)


def _ratio(amount: jax.Array, count: jax.Array) -> jax.Array:
    return amount / jnp.where(count == 0, 1, count)
