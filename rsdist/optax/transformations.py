"""The public functions of `rsdist.optax`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from rsdist.collectives.arguments import static_int
from rsdist.collectives.axes import AxisName, to_varying
from rsdist.leaves import Leaves, read
from rsdist.optax import low_rank, split_state
from rsdist.optax.local_steps import outer_step
from rsdist.optax.wrappers import refuse_acting_alone
from rsdist.optax.zero import ShardedOptimizer
from rsdist.training.averaging import mean, read_wire_dtype, with_maxima
from rsdist.training.gradients import sync_gradients
from rsdist.training.leaves import widened
from rsdist.training.norms import clipped, global_norm
from rsdist.training.optimizer_states import ShardedState, SplitState

_INSIDE = "Put that wrapper around its argument `{}` instead."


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

    Examples:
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

    Raises:
        TypeError: `optimizer` is none.
        ValueError: From `update`, if `check_vma` shows that the gradients have been reduced
            already, or a wrapper around it would let the ranks drift apart.

    Examples:
        >>> optimizer = rsdist.optax.synchronized(optax.sgd(1.0), "i")
        >>> step = lambda grad: optimizer.update(grad, optimizer.init(grad))[0]
        >>> rsdist.simulate(step, "i")(jnp.array([[1.0, 2.0], [3.0, 6.0]]))[0].tolist()
        [-2.0, -4.0]
    """
    inner = _with_extra_args(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        refuse_acting_alone("rsdist.optax.synchronized", axis_name)
        grads = sync_gradients(updates, axis_name)
        return inner.update(grads, state, Leaves(params).floats.part, **extra)

    def init(params: Any) -> Any:
        return inner.init(read(params, "rsdist.optax.synchronized: params").floats.part)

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

        Returns:
            The state of the plain optimizer.
        """
        return self._sharded.gather(state, params, specs)

    def split(self, state: Any, params: Any, *, specs: Any = None) -> ShardedState:
        """Inside the map: this rank's part of a plain optimizer's state.

        Args:
            state: The whole state, equal on all ranks. Nothing is then sent.
            params: The parameters, of which only shapes and dtypes are used.
            specs: The `in_specs` of `state`, if it comes in pieces as `gather` makes them.

        Returns:
            The state that `update` takes on this rank.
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

    Returns:
        A transformation whose `update` runs inside the map. Its state is a `ShardedState`, which
        `gather` and `split` convert from and to that of `optimizer`.

    Raises:
        ValueError: From `init` or `update`, while tracing, if `optimizer` would compute something
            else on flat shards. Global clipping, LAMB and Adafactor would.

    Examples:
        >>> optimizer = rsdist.optax.sharded(optax.sgd(1.0), "i")
        >>> step = lambda grad: optimizer.update(grad, optimizer.init(grad))[0]
        >>> rsdist.simulate(step, "i")(jnp.array([[1.0, 2.0], [3.0, 6.0]]))[0].tolist()
        [-2.0, -4.0]
    """
    if max_norm is not None:
        _check_max_norm(max_norm)
    inner, wire = _with_extra_args(optimizer), read_wire_dtype(wire_dtype)
    implementation = ShardedOptimizer(inner, axis_name, max_norm, wire, skip_nonfinite, specs)
    transformation = ShardedTransformation(implementation.init, implementation.update)
    transformation._sharded = implementation
    return transformation


def powersgd(
    optimizer: Any, axis_name: AxisName, *, rank: int = 4, start_step: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Averages per-rank gradients as low-rank factors, and passes the result to `optimizer`.

    What the factors leave out is added to the next gradient. Vectors travel whole, and so do
    matrices that would not shrink. A leaf with more axes is a matrix of the others by its last.

    Args:
        optimizer: Any optax transformation. Clipping inside it sees the approximate mean.
        axis_name: The mapped axis, or a tuple of them.
        rank: The number of columns in each factor. More send more, and approximate better.
        start_step: Until that step, the gradients travel whole.

    Returns:
        A transformation whose `update` runs inside the map. Its state is a `SplitState`: `shared`
        has "count", "factors" and "inner", and `own` has what this rank has yet to send.

    Raises:
        ValueError: `rank` is below 1 or `start_step` below 0; from `update`, `check_vma` shows
            that the gradients have been reduced already.

    Examples:
        >>> optimizer = rsdist.optax.powersgd(optax.sgd(1.0), "i", rank=1)
        >>> step = lambda grad: optimizer.update(grad, optimizer.init(grad))[0]
        >>> grads = jnp.stack([jnp.full((3, 3), 1.0), jnp.full((3, 3), 3.0)])
        >>> rsdist.simulate(step, "i")(grads)[0, 0].round(3).tolist()
        [-2.0, -2.0, -2.0]
    """
    name, inner = "rsdist.optax.powersgd", _with_extra_args(optimizer)
    rank = static_int("rank", rank, least=1)
    start_step = static_int("start_step", start_step, least=0)

    def init(params: Any) -> SplitState:
        params = read(params, f"{name}: params").floats.part
        shared = {"factors": low_rank.first_factors(params, rank), "inner": inner.init(params)}
        errors = split_state.stored(low_rank.first_errors(params, rank), axis_name)
        return SplitState({**shared, "count": jnp.zeros((), jnp.int32)}, errors)

    def update(updates: Any, state: SplitState, params: Any = None, **extra: Any) -> Any:
        refuse_acting_alone(name, axis_name, _INSIDE.format("optimizer"))
        own = split_state.read_gradients(updates, axis_name, name)
        shared, before = state.shared, split_state.loaded(state, axis_name, name)

        def compressed() -> Any:
            return low_rank.compressed_mean(updates, before, shared["factors"], axis_name)

        def whole() -> Any:
            return mean(updates, axis_name), before, shared["factors"]

        grads, errors, factors = (
            split_state.either(shared["count"] < start_step, whole, compressed)
            if start_step
            else compressed()
        )
        grads = with_maxima(grads, own, axis_name)
        steps, new = inner.update(grads, shared["inner"], Leaves(params).floats.part, **extra)
        count = optax.safe_increment(shared["count"])
        skipped = low_rank.was_skipped(grads, steps, shared["inner"], new, axis_name)
        count, factors, errors = jax.tree.map(
            lambda old, new: jnp.where(skipped, old, new),
            (shared["count"], shared["factors"], before),
            (count, factors, errors),
        )
        shared = {"count": count, "factors": factors, "inner": new}
        return steps, SplitState(shared, split_state.stored(errors, axis_name))

    return optax.GradientTransformationExtraArgs(init, update)


def diloco(
    inner: Any, outer: Any, axis_name: AxisName, *, sync_every: int
) -> optax.GradientTransformationExtraArgs:
    """Lets each rank step alone, and joins the ranks every `sync_every` steps.

    Between synchronisations nothing is sent, and the updates are those of `inner`. One takes each
    rank to the shared parameters, up to the rounding of that update. Updates have at least float32,
    and must be added as they are: put no transformation after this one.

    Args:
        inner: The optax transformation for a rank's own gradient, such as AdamW.
        outer: The one that steps the shared parameters, with the mean of the ranks' changes as
            minus its gradient. With `optax.sgd(1.0)` the ranks' parameters are averaged.
        axis_name: The mapped axis, or a tuple of them.
        sync_every: The number of steps from one synchronisation to the next.

    Returns:
        A transformation whose `update` runs inside the map, and needs `params`. Its state is a
        `SplitState`: `shared` has "count", "params" as of the last synchronisation and "outer",
        and `own` is the state of `inner`.

    Raises:
        ValueError: `sync_every` is below 1; from `update`, `params` is missing, or `check_vma`
            shows that the gradients have been reduced already.

    Examples:
        >>> optimizer = rsdist.optax.diloco(optax.sgd(1.0), optax.sgd(1.0), "i", sync_every=2)
        >>> def two_steps(grad):
        ...     w, state, path = jnp.zeros(()), optimizer.init(jnp.zeros(())), []
        ...     for _ in range(2):
        ...         update, state = optimizer.update(grad, state, w)
        ...         path.append(w := w + update)
        ...     return jnp.stack(path)
        >>> rsdist.simulate(two_steps, "i")(jnp.array([1.0, 3.0])).tolist()
        [[-1.0, -4.0], [-3.0, -4.0]]
    """
    name, inner, outer = "rsdist.optax.diloco", _with_extra_args(inner), _with_extra_args(outer)
    sync_every = static_int("sync_every", sync_every, least=1)

    def init(params: Any) -> SplitState:
        params = read(params, f"{name}: params").floats.part
        params = jax.tree.map(jnp.array, params)  # A copy, for donation.
        outer_state = outer.init(jax.tree.map(widened, params))
        shared = {"count": jnp.zeros((), jnp.int32), "params": params, "outer": outer_state}
        return SplitState(shared, split_state.stored(inner.init(params), axis_name))

    def update(updates: Any, state: SplitState, params: Any = None, **extra: Any) -> Any:
        refuse_acting_alone(name, axis_name, _INSIDE.format("inner"))
        split_state.read_gradients(updates, axis_name, name)
        if params is None:
            raise ValueError(f"{name} needs the parameters: call update(grads, state, params).")
        params = to_varying(Leaves(params).floats.part, axis_name)
        steps, own = inner.update(
            updates, split_state.loaded(state, axis_name, name), params, **extra
        )
        shared = {**state.shared, "count": (state.shared["count"] + 1) % sync_every}
        steps, shared = split_state.either(
            shared["count"] == 0,
            lambda: outer_step(outer, shared, params, steps, axis_name),
            lambda: (jax.tree.map(widened, steps), shared),
        )
        return steps, SplitState(shared, split_state.stored(own, axis_name))

    return optax.GradientTransformationExtraArgs(init, update)


def _check_max_norm(max_norm: Any) -> None:
    if not isinstance(max_norm, jax.core.Tracer) and not (max_norm is not None and max_norm > 0):
        raise ValueError(f"max_norm={max_norm!r} must be positive. For no clipping, leave it out.")


def _with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optimizer, such as optax.adam(1e-3), not {optimizer!r:.80}.")
    return optax.with_extra_args_support(optimizer)
