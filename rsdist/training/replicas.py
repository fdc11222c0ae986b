"""Telling replicas apart, comparing them, and imitating them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rsdist import collectives
from rsdist.collectives.axes import (
    AxisName,
    as_tuple,
    checks_vma,
    other_manual_axes,
    to_varying,
    varying_axes,
)
from rsdist.collectives.bits import is_key, to_bits
from rsdist.leaves import Kind, Leaves, read, refuse_overflow
from rsdist.training.averaging import fused
from rsdist.training.leaves import as_array
from rsdist.training.partition_specs import Axes


def fold_in_rank(key: Any, axis_name: AxisName) -> Any:
    """Derives a different random key on each rank from one that they share, as dropout needs.

    Args:
        key: A PRNG key, typed or raw, or a pytree of them.
        axis_name: The mapped axis, or a tuple of them.

    Returns:
        `jax.random.fold_in(key, rank)`.

    Raises:
        ValueError: `axis_name` is not bound.

    Examples:
        >>> key = jax.random.key(0)
        >>> draw = lambda _: jax.random.uniform(rsdist.fold_in_rank(key, "i"))
        >>> len(set(rsdist.simulate(draw, "i")(jnp.zeros(3)).tolist()))
        3
    """
    rank = collectives.rank(axis_name)
    return jax.tree.map(lambda leaf: jax.random.fold_in(leaf, rank), key)


def replicas_agree(tree: Any, axis_name: AxisName) -> jax.Array:
    """Whether all ranks hold the same bits: equal NaNs agree, and 0.0 differs from -0.0.

    Args:
        tree: A pytree of arrays and PRNG keys. About as much is sent as for its gradient. Other
            leaves, such as functions, are not compared.
        axis_name: The mapped axis, or a tuple of them.

    Returns:
        A bool scalar, the same on every rank.

    Raises:
        ValueError: `axis_name` is not bound.

    Examples:
        >>> step = lambda x: rsdist.replicas_agree(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1.0, 1.5])).tolist()
        [False, False]
    """
    leaves = read(tree, root := "replicas_agree: tree", tied=True)
    ours = [*map(_bits, *map(leaves.arrays.select, (leaves.values, leaves.names(root))))]
    largest = fused(ours, axis_name, op="max")
    same = jnp.array([jnp.array_equal(*pair) for pair in zip(ours, largest, strict=True)], bool)
    return collectives.all_reduce(same.all(), axis_name, op="min")


def nonfinite_ranks(tree: Any, axis_name: AxisName) -> jax.Array:
    """Finds the ranks that hold a NaN or an infinity, before an average spreads it to all.

    Args:
        tree: A pytree, such as this rank's gradients. Leaves that are not floats are skipped.
        axis_name: The mapped axis, or a tuple of them.

    Returns:
        One bool for each rank, the same on all.

    Raises:
        ValueError: `axis_name` is not bound.

    Examples:
        >>> find = rsdist.simulate(lambda x: rsdist.nonfinite_ranks(x, "i"), "i")
        >>> find(jnp.array([1.0, jnp.nan, 3.0]))[0].tolist()
        [False, True, False]
    """
    read(tree, "nonfinite_ranks: tree", tied=True)
    return collectives.all_gather(holds_nonfinite(tree), axis_name)


def holds_nonfinite(tree: Any) -> jax.Array:
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(Leaves(tree).floats.part)]
    return ~jnp.array(finite, bool).all()


def anywhere(flag: jax.Array, names: Axes, beside: Axes = ()) -> jax.Array:
    """Whether `flag` is true on any rank of `names`, or of a model axis: one in neither."""
    others = other_manual_axes(names + beside)
    if checks_vma(others):
        others = tuple(name for name in others if name in varying_axes(flag))
    axes = names + others
    return collectives.all_reduce(to_varying(flag, axes), axes, op="max") if axes else flag


def simulate(fn: Callable[..., Any], axis_name: AxisName) -> Callable[..., Any]:
    """Maps `fn` over the leading axis of its arguments as ranks, all on one device.

    It stands in for `jax.pmap(fn, axis_name)` with any number of ranks, and is not compiled unless
    it is wrapped in `jax.jit`.

    Args:
        fn: What each rank runs.
        axis_name: The name that `fn` gives to collectives. A tuple names as many leading axes.

    Returns:
        The mapped function, whose results are stacked like its arguments. Leaves that are not
        arrays, such as a model's functions, pass in and out as they are.

    Raises:
        ValueError: From the mapped function, if its arguments' leading axes differ.

    Examples:
        >>> total = rsdist.simulate(lambda x: rsdist.all_reduce(x, "i"), "i")
        >>> total(jnp.ones(1000))[0].tolist()
        1000.0
    """

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves = read((args, kwargs), root := "simulate: arguments")
        given, results = leaves.arrays, []
        for name, leaf, kind in given.select(
            zip(leaves.names(root), leaves.values, leaves.kinds, strict=True)
        ):
            if jnp.ndim(as_array(leaf)) < (3 if kind is Kind.INDICES else 1):
                raise ValueError(
                    f"{name} has no leading axis of ranks. Close over what they share."
                )

        def run(arrays: Any) -> Any:
            args, kwargs = given.merge(arrays)
            result = Leaves(fn(*args, **kwargs)).arrays
            results.append(result.rest)
            return result.part

        for name in reversed(as_tuple(axis_name)):
            run = jax.vmap(run, axis_name=name)
        stacked = run(jax.tree.map(as_array, given.part))
        return results[0].merge(stacked)

    return mapped


def _bits(leaf: Any, name: str) -> jax.Array:
    refuse_overflow(leaf, name)
    if is_key(leaf := jnp.asarray(leaf)):
        return jax.random.key_data(leaf)
    return leaf if leaf.dtype == bool else to_bits(lax.stop_gradient(leaf))
