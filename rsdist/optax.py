"""Optax optimizers and transformations for gradients that lie on several ranks."""

from typing import Any

import jax
from jax.typing import DTypeLike

from rsdist.collectives.axes import AxisName
from rsdist.training import global_norm, sync_gradients
from rsdist.training.averaging import read_wire_dtype
from rsdist.training.models import split_floats
from rsdist.training.norms import clipped
from rsdist.training.shards import ShardedState
from rsdist.training.wrappers import refuse_acting_alone
from rsdist.training.zero import ShardedOptimizer

try:
    import optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "rsdist.optax needs optax. Install it with: pip install optax", name="optax"
    ) from error

__all__ = [
    "ShardedState",
    "ShardedTransformation",
    "clip_by_global_norm",
    "sharded",
    "synchronized",
]


def clip_by_global_norm(
    max_norm: float, axis_name: AxisName, *, sharded: Any
) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` for gradients of which some leaves are shards.

    Args:
        max_norm: The largest norm of the whole gradient.
        axis_name: The mapped axis, or a tuple of them. None for global arrays under `jit`.
        sharded: Which leaves are shards, as in `rsdist.global_norm`.

    Returns:
        A transformation with the state of optax's own. Its `update` runs inside the map, on the
        gradients that `rsdist.value_and_grad` gives.

    Raises:
        ValueError: `max_norm` is not positive; from `update`, `sharded` does not fit the gradients.

    Example:
        >>> clip = rsdist.optax.clip_by_global_norm(2.5, "i", sharded=True)
        >>> update = rsdist.simulate(lambda grads: clip.update(grads, clip.init(grads))[0], "i")
        >>> update(jnp.array([3.0, 4.0])).tolist()
        [1.5, 2.0]
    """
    _check_max_norm(max_norm)

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        return clipped(updates, global_norm(updates, axis_name, sharded=sharded), max_norm), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def synchronized(optimizer: Any, axis_name: AxisName) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer average per-rank gradients before it uses them.

    Args:
        optimizer: Any optax transformation. Clipping inside it sees the mean gradient.
        axis_name: The mapped axis, or a tuple of them.

    Returns:
        A transformation with the state of `optimizer`, whose `update` runs inside the map. Extra
        arguments of `update` are passed on as they are.
    """
    inner = _with_extra_args(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        refuse_acting_alone("rsdist.optax.synchronized", axis_name)
        grads = sync_gradients(updates, axis_name)
        return inner.update(grads, state, split_floats(params).part, **extra)

    def init(params: Any) -> Any:
        return inner.init(split_floats(params).part)

    return optax.GradientTransformationExtraArgs(init, update)


class ShardedTransformation(optax.GradientTransformationExtraArgs):
    """What `sharded` returns: optax's `init` and `update`, and two conversions of the state."""

    _sharded: ShardedOptimizer

    def gather(self, state: Any, params: Any, *, specs: Any = None) -> Any:
        """Inside the map: the state that the plain optimizer would have, on every rank.

        Args:
            state: This rank's state.
            params: The parameters, of which only shapes and dtypes are used.
            specs: `PartitionSpec`s for the plain state, as from `rsdist.shard_specs`. Each rank
                then gets only its piece of a leaf, and with these as `out_specs` the result is a
                plain state that no device holds whole.
        """
        return self._sharded.gather(state, params, specs)

    def split(self, state: Any, params: Any, *, specs: Any = None) -> ShardedState:
        """Inside the map: this rank's part of a plain optimizer's state.

        Args:
            state: The whole state, equal on all ranks. Nothing is then sent.
            params: The parameters, of which only shapes and dtypes are used.
            specs: The `in_specs` of `state`, if it comes in pieces as `gather` makes them.
        """
        return self._sharded.split(state, params, specs)


def sharded(
    optimizer: Any,
    axis_name: AxisName,
    max_norm: float | None = None,
    *,
    wire_dtype: DTypeLike | None = None,
    skip_nonfinite: bool = False,
    specs: Any = None,
) -> ShardedTransformation:
    """Keeps one n-th of an optimizer's state on each of n ranks (ZeRO stage 1).

    `update` reduce-scatters the per-rank gradients, runs `optimizer` on this rank's part, and
    all-gathers the updates, which equal those of the plain optimizer on the mean gradient.

    Inside the map, `init` makes only this rank's part. Outside, as in `TrainState.create`, it makes
    the plain optimizer's state. `update` takes either, and returns this rank's part.

    Parameters may be split over a model axis, manual, auto or explicit. The state then is too.

    Args:
        optimizer: An optax transformation that treats each element on its own.
        axis_name: The mapped axis, or a tuple of them.
        max_norm: Clip the mean gradient to this global norm first, as
            `optax.clip_by_global_norm` does.
        wire_dtype: A narrower float type, such as `jnp.bfloat16`, to send and add gradients in.
        skip_nonfinite: If the mean gradient holds a NaN or an infinity, all ranks return zero
            updates and keep their state.
        specs: The parameters' `PartitionSpec`s. `max_norm` needs them beside a model axis of
            `vmap`, or a manual one with `check_vma` off.

    Raises:
        ValueError: From `init` or `update`, while tracing, if `optimizer` would compute something
            else on flat shards. Global clipping, LAMB and Adafactor would.
    """
    if max_norm is not None:
        _check_max_norm(max_norm)
    inner, wire = _with_extra_args(optimizer), read_wire_dtype(wire_dtype)
    implementation = ShardedOptimizer(inner, axis_name, max_norm, wire, skip_nonfinite, specs)
    transformation = ShardedTransformation(implementation.init, implementation.update)
    transformation._sharded = implementation
    return transformation


def _check_max_norm(max_norm: Any) -> None:
    if not isinstance(max_norm, jax.core.Tracer) and not (max_norm is not None and max_norm > 0):
        raise ValueError(f"max_norm={max_norm!r} must be positive. For no clipping, leave it out.")


def _with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optimizer, such as optax.adam(1e-3), not {optimizer!r:.80}.")
    return optax.with_extra_args_support(optimizer)
