"""ZeRO stage 1: an optimizer of which each rank runs one n-th."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rsdist import collectives
from rsdist.collectives.axes import (
    AxisName,
    as_tuple,
    axis_names,
    checks_vma,
    is_bound,
    mesh_axes,
    to_varying,
    varying_axes,
)
from rsdist.leaves import Leaves, read
from rsdist.optax import wrappers, zero_conversion
from rsdist.optax.elementwise import NotElementwiseError, check_elementwise, mark_of, marked
from rsdist.optax.zero_layout import Cutter
from rsdist.training.averaging import largest, mean, read_per_rank
from rsdist.training.gradient_checks import refuse_varying
from rsdist.training.leaves import named_leaves, nodes_of_type
from rsdist.training.norms import clipped, model_axes, norm_of_shards
from rsdist.training.optimizer_states import ShardedState
from rsdist.training.partition_specs import Axes, leaf_specs, splitting_axes
from rsdist.training.replicas import anywhere, holds_nonfinite

_NAME = "rsdist.optax.sharded"
_FIXES = (
    "For a shard, use the plain optimizer, whose state is then sharded too. For a copy, pass "
    "specs=jax.P()."
)


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedOptimizer:
    """Implements `rsdist.optax.sharded` for anything with optax's `init` and `update`."""

    inner: Any
    axis_name: AxisName
    max_norm: float | None
    wire: np.dtype | None
    skip_nonfinite: bool
    specs: Any
    # A check traces the optimizer three times, so those that passed are not repeated.
    _passed: set[Any] = dataclasses.field(default_factory=set)

    def init(self, params: Any) -> Any:
        params = read(params, f"{_NAME}: params").floats.part
        if not all(map(is_bound, as_tuple(self.axis_name))):
            self._check_early(params, ranks=2)
            return self.inner.init(params)
        cutter = Cutter.here(self.axis_name)
        self._check_early(params, cutter.ranks)
        own = cutter.own(params)
        return _store(
            cutter, zero_conversion.follow(self.inner.init(own), own, self._owners(params))
        )

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        wrappers.refuse_acting_alone(_NAME, self.axis_name, "Pass skip_nonfinite=True instead.")
        given = read_per_rank(updates, self.axis_name, _NAME)
        if not isinstance(state, ShardedState):
            wrappers.refuse_changing_state()
        names, params = axis_names(self.axis_name), Leaves(params).floats.part
        if self.specs is None and params is not None:
            refuse_varying(jax.tree.map(jnp.asarray, params), names, _NAME, _FIXES)
        updates = jax.tree.map(jnp.asarray, updates)
        like = updates if params is None else params
        self._check(like, collectives.size(names), params is not None, extra)
        cutter, old = self._load(self.split(state, like), like)

        wholes, structure = jax.tree.flatten(updates)
        maxima = cutter.own(largest(given, names))
        means = mean(to_varying(wholes, names), names, self.wire, cutter.scatter)
        grads = [maxima.get(*each) for each in enumerate(means)]
        skip = anywhere(holds_nonfinite(grads), names) if self.skip_nonfinite else None
        splits = self._model_axes(updates, names)
        if self.max_norm is not None:
            norm = norm_of_shards(grads, [names + axes for axes in splits])
            grads = clipped(grads, norm, self.max_norm)
        own = cutter.own(params)
        steps, new = self._step(jax.tree.unflatten(structure, grads), old, own, extra)
        if skip is not None:
            steps = jax.tree.map(lambda step: jnp.where(skip, 0, step), steps)
            new = jax.tree.map(lambda old, new: jnp.where(skip, old, new), old, new)
        sources = zip(grads, jax.tree.leaves(own) or grads, strict=True)
        types = [varying_axes(grad) | varying_axes(param) for grad, param in sources]
        steps = [*map(_varying_only, jax.tree.leaves(steps), types)]
        return jax.tree.unflatten(structure, cutter.gather(steps, wholes)), _store(cutter, new)

    def split(self, state: Any, params: Any, specs: Any = None) -> ShardedState:
        if isinstance(state, ShardedState):
            return state
        cutter, params = Cutter.here(self.axis_name), Leaves(params).floats.part
        self._check_early(params, cutter.ranks)
        wholes = jax.eval_shape(self.inner.init, params)
        _check_fit(state, zero_conversion.pieces_of(cutter, wholes, specs))
        leaves, structure = jax.tree.flatten(state)
        each = leaves, jax.tree.leaves(wholes), leaf_specs(specs, state, f"{_NAME}: specs")
        parts = [
            zero_conversion.to_shard(cutter, leaf, whole, spec, owner is not None)
            for leaf, whole, spec, owner in zip(*each, self._owners(params), strict=True)
        ]
        return _store(cutter, jax.tree.unflatten(structure, parts))

    def gather(self, state: Any, params: Any, specs: Any = None) -> Any:
        if not isinstance(state, ShardedState):
            if specs is None:
                return state
            state = self.split(state, params)
        params = Leaves(params).floats.part
        cutter, parts = self._load(state, params)
        plain = jax.eval_shape(self.inner.init, params)
        zero_conversion.pieces_of(cutter, plain, specs)  # checks the specs
        owners, shards = self._owners(params), []
        leaves = jax.tree.leaves(params)
        types = [varying_axes(x) if isinstance(x, jax.core.Tracer) else frozenset() for x in leaves]
        # Stand-ins for the parameters vary over nothing, and so do not show which are whole.
        known = frozenset().union(*types).difference(cutter.names)
        for shard, owner in zip(jax.tree.leaves(parts), owners, strict=True):
            kept = frozenset() if owner is None else varying_axes(shard) - (known - types[owner])
            shards.append(_varying_only(shard, kept))
        wanted, cut = leaf_specs(specs, plain, f"{_NAME}: specs"), [i is not None for i in owners]
        pieces = zero_conversion.from_shards(cutter, shards, jax.tree.leaves(plain), wanted, cut)
        return jax.tree.unflatten(jax.tree.structure(plain), pieces)

    def _step(self, grads: Any, state: Any, params: Any, extra: dict[str, Any]) -> Any:
        try:
            return self.inner.update(grads, state, params, **extra)
        except TypeError as error:
            # It has been traced on these shapes already, so only their types can be at fault.
            if not checks_vma(self.axis_name):
                raise
            raise ValueError(
                f"{_NAME}: check_vma types the whole state as varying, and this optimizer's "
                "branches then differ in type. Chain that part after sharded, or pass "
                "check_vma=False to shard_map."
            ) from error

    def _owners(self, params: Any) -> list[int | None]:
        """For each leaf of the state, the parameter that it follows; None for a step count."""
        state = jax.eval_shape(self.inner.init, marked(_abstract(params)))
        return [mark_of(leaf.shape) for leaf in jax.tree.leaves(state)]

    def _load(self, state: ShardedState, params: Any) -> tuple[Cutter, Any]:
        cutter = Cutter.here(self.axis_name)
        # Release 0.1 wrote flat shards beside auto axes too.
        flat = dataclasses.replace(cutter, outside=1)
        if flat != cutter and _shapes(state) == _shapes(self._stored(flat, params)[1]):
            cutter = flat
        expected, stored = self._stored(cutter, params)
        _check_fit(state.version_1, stored)
        return cutter, jax.tree.map(lambda x, to: x.reshape(to.shape), state.version_1, expected)

    def _stored(self, cutter: Cutter, params: Any) -> tuple[Any, Any]:
        """The shapes of a rank's state as the optimizer takes it, and as it is stored."""
        state = jax.eval_shape(self.inner.init, _shards_of(_abstract(params), cutter))
        return state, jax.eval_shape(lambda state: _store(cutter, state).version_1, state)

    def _model_axes(self, grads: Any, names: Axes) -> list[Axes]:
        """For each gradient, the other mapped axes that split it, where they matter."""
        leaves = named_leaves(grads, "grads")
        if self.specs is None:
            needed = leaves if self.max_norm is not None else []
            return [model_axes(x, names, f"{_NAME}: {name}", "specs") for name, x in needed]
        splits = splitting_axes(self.specs, grads, names, f"{_NAME}: specs", "grads")
        for (name, _), axes in zip(leaves, splits, strict=True):
            if set(axes) & set(names):
                raise ValueError(
                    f"{_NAME}: {name} is sharded over {self.axis_name!r} already. Use the plain "
                    "optimizer, whose state is then sharded too."
                )
        return splits

    def _check_early(self, params: Any, ranks: int) -> None:
        # An update that needs extra arguments can be checked only once it is given them.
        with contextlib.suppress(TypeError):
            self._check(params, ranks, True, {})

    def _check(self, params: Any, ranks: int, with_params: bool, extra: dict[str, Any]) -> None:
        def step(grads: Any, state: Any, params: Any) -> Any:
            updated = self.inner.update(grads, state, params if with_params else None, **extra)
            return self.inner.init(params), updated

        def trace(params: Any) -> Any:
            return jax.make_jaxpr(step)(params, jax.eval_shape(self.inner.init, params), params)

        wholes = _abstract(params)
        case = jax.tree.structure(wholes), *jax.tree.leaves(wholes), ranks, with_params, *extra
        if case in self._passed:
            return
        if nodes_of_type(jax.eval_shape(self.inner.init, wholes), optax.LookaheadState):
            raise ValueError(
                f"{_NAME} cannot hold optax.lookahead, whose updates are no tree like its "
                "gradients. Put lookahead around it, or use rsdist.optax.synchronized."
            )
        try:
            check_elementwise(trace, wholes, _shards_of(wholes, Cutter((), ranks)), marked(wholes))
        except NotElementwiseError as reason:
            raise ValueError(
                f"rsdist.optax.sharded would not equal this optimizer: {reason}. For clipping by "
                "global norm, pass max_norm= instead. In place of apply_if_finite, pass "
                "skip_nonfinite=True. Decide masks by path or ndim. For anything else, such as "
                "LAMB or Adafactor, use rsdist.optax.synchronized."
            ) from reason.__cause__
        self._passed.add(case)


def _abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), tree)


def _shards_of(wholes: Any, cutter: Cutter) -> Any:
    return jax.tree.map(lambda x: x.update(shape=cutter.shard_shape(x.shape)), wholes)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _store(cutter: Cutter, state: Any) -> ShardedState:
    # With no scalars and every leaf varying, one PartitionSpec describes the whole state. Strided
    # shards get an axis of their own for it, which also tells them from flat ones.
    lift = jnp.atleast_1d if cutter.outside == 1 else lambda leaf: jnp.expand_dims(leaf, 0)
    return ShardedState(to_varying(jax.tree.map(lift, state), cutter.names))


def _varying_only(value: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Types `value` as equal over the other axes: one spec for a state makes all of it vary."""
    extra = varying_axes(value) - axes
    return collectives.broadcast(value, mesh_axes(tuple(extra))) if extra else value


def _check_fit(state: Any, expected: Any) -> None:
    advice = (
        "Make the state with this optimizer's init. To change the number of ranks, gather the "
        "state on the old number and split it on the new."
    )
    structures = [jax.tree.structure(tree) for tree in (state, expected)]
    if len(set(structures)) > 1:
        raise ValueError(
            f"rsdist.optax.sharded: the state is a {structures[0]}, but this optimizer "
            f"and these parameters need a {structures[1]}. {advice}"
        )
    for (name, leaf), like in zip(
        named_leaves(state, "state"), jax.tree.leaves(expected), strict=True
    ):
        if jnp.shape(leaf) != like.shape:
            raise ValueError(
                f"rsdist.optax.sharded: {name} has shape {jnp.shape(leaf)} on each rank, where "
                f"{like.shape} is needed. {advice}"
            )
