"""The mean gradient through low-rank factors (Vogels, Karimireddy and Jaggi, 2019)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rsdist.collectives.axes import AxisName, axis_names
from rsdist.training.averaging import mean
from rsdist.training.leaves import nodes_of_type, widened
from rsdist.training.replicas import anywhere, holds_nonfinite

# On GPUs the default precision would leave the factors less than orthogonal.
_matmul = functools.partial(jnp.matmul, precision="highest")


def shrinks(shape: tuple[int, ...], rank: int) -> bool:
    """A leaf is a matrix of all its other axes by its last, as JAX's kernels are laid out."""
    rows = math.prod(shape[:-1])
    return len(shape) > 1 and (rows + shape[-1]) * rank < rows * shape[-1]


def first_factors(params: Any, rank: int) -> Any:
    """A random Q, equal on all ranks, for each leaf that shrinks; None for the others."""
    leaves, structure = jax.tree.flatten(params)

    def draw(index: int, leaf: jax.Array) -> jax.Array | None:
        if not shrinks(jnp.shape(leaf), rank):
            return None
        key = jax.random.fold_in(jax.random.key(0), index)
        return jax.random.normal(key, (leaf.shape[-1], rank), widened(leaf).dtype)

    return jax.tree.unflatten(structure, [draw(*each) for each in enumerate(leaves)])


def first_errors(params: Any, rank: int) -> Any:
    def zeros(leaf: jax.Array) -> jax.Array | None:
        return jnp.zeros_like(widened(leaf)) if shrinks(jnp.shape(leaf), rank) else None

    return jax.tree.map(zeros, params)


def compressed_mean(grads: Any, errors: Any, factors: Any, axis_name: AxisName) -> Any:
    """One step of power iteration on the mean of `grads + errors`, with two all-reduces.

    Returns the approximate mean, and the errors and factors for the next step.
    """
    structure: Any = jax.tree.structure(grads)
    leaves = jax.tree.leaves(grads)
    errors, factors = structure.flatten_up_to(errors), structure.flatten_up_to(factors)
    matrices = {
        index: _whole(leaves[index].astype(error.dtype) + error).reshape(-1, error.shape[-1])
        for index, error in enumerate(errors)
        if error is not None
    }
    sent = mean(
        [_matmul(matrices[i], factors[i]) if i in matrices else x for i, x in enumerate(leaves)],
        axis_name,
    )
    # Householder's QR gives orthonormal columns for zero and rank-deficient input too.
    left = {index: jnp.linalg.qr(_unit_columns(sent[index]))[0] for index in matrices}
    own = {index: _matmul(matrix.T, left[index]) for index, matrix in matrices.items()}
    for index, right in mean(own, axis_name).items():
        grad, error = leaves[index], errors[index]
        unsent = _laid_out_as(error, matrices[index] - _matmul(left[index], own[index].T))
        sent[index] = _laid_out_as(grad, _matmul(left[index], right.T))
        # A NaN shows in the result, and must not stay in the state.
        is_finite = jnp.isfinite(right).all()
        errors[index] = jnp.where(is_finite, unsent, error)
        # From a column of zeros, power iteration would never find a direction again.
        is_usable = is_finite & (right != 0).any(0, keepdims=True)
        factors[index] = jnp.where(is_usable, _unit_columns(right), factors[index])
    return tuple(structure.unflatten(each) for each in (sent, errors, factors))


def was_skipped(grads: Any, updates: Any, old: Any, new: Any, axis_name: AxisName) -> jax.Array:
    """Whether the optimizer, between two of its states, left out the step on the mean `grads`."""
    moves = jnp.array([(update != 0).any() for update in jax.tree.leaves(updates)], bool).any()
    skipped = holds_nonfinite(grads) & ~moves
    guards = (nodes_of_type(state, optax.ApplyIfFiniteState) for state in (old, new))
    for before, after in zip(*guards, strict=True):
        skipped |= after.total_notfinite > before.total_notfinite
    for node in nodes_of_type(new, optax.MultiStepsState):
        skipped |= isinstance(node.skip_state, dict) and node.skip_state.get("should_skip", False)
    return anywhere(skipped, (), beside=axis_names(axis_name))


def _whole(x: jax.Array) -> jax.Array:
    """`x` gathered over explicit axes, which QR and a product along them do not take."""
    return jax.sharding.reshard(x, jax.P()) if any(jax.typeof(x).sharding.spec) else x


def _laid_out_as(like: jax.Array, matrix: jax.Array) -> jax.Array:
    x, spec = matrix.reshape(like.shape).astype(like.dtype), jax.typeof(like).sharding.spec
    return jax.sharding.reshard(x, spec) if any(spec) else x


def _unit_columns(matrix: jax.Array) -> jax.Array:
    """The same directions with a largest entry of 1, so that no product underflows."""
    largest = jnp.abs(matrix).max(0, keepdims=True)
    return matrix / jnp.where(largest == 0, 1, largest)
