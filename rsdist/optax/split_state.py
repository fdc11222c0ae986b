"""What PowerSGD and DiLoCo have in common: a state of which one part differs between ranks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rsdist.collectives.axes import AxisName, as_tuple, is_bound, to_varying, varying_axes
from rsdist.leaves import Leaves
from rsdist.training.averaging import read_per_rank
from rsdist.training.leaves import named_leaves
from rsdist.training.optimizer_states import SplitState


def stored(own: Any, axis_name: AxisName) -> Any:
    """A rank's arrays as `SplitState.own` holds them, typed so that `scan` can carry them."""
    own = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], own)
    return to_varying(own, axis_name) if all(map(is_bound, as_tuple(axis_name))) else own


def loaded(state: SplitState, axis_name: AxisName, caller: str) -> Any:
    """Undoes `stored`."""
    for name, leaf in named_leaves(state.own, "state.own"):
        if leaf.shape[:1] != (1,):
            raise ValueError(
                f"{caller}: {name} has shape {leaf.shape}, where a rank's part has one row. Split "
                f"it with P({axis_name!r}). If it was saved by another number of ranks, see "
                "'Resuming' in docs/slow-links.md."
            )
    return to_varying(jax.tree.map(lambda leaf: leaf[0], state.own), axis_name)


def read_gradients(grads: Any, axis_name: AxisName, caller: str) -> Leaves:
    leaves = read_per_rank(grads, axis_name, caller)
    for name, grad in zip(leaves.names("grads"), leaves.values, strict=True):
        if jnp.iscomplexobj(grad):
            raise TypeError(f"{caller}: {name} is complex. Keep its parts as two real arrays.")
    return leaves


def either(condition: jax.Array, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`lax.cond`, whose branches may differ in the axes over which their results vary."""
    found: list[list[frozenset[Any]]] = []
    for branch in (first, second):
        jax.eval_shape(lambda b=branch: found.append([*map(varying_axes, jax.tree.leaves(b()))]))

    def typed(branch: Callable[[], Any]) -> Any:
        leaves, structure = jax.tree.flatten(branch())
        both = zip(leaves, *found, strict=True)
        extra = varying_axes(condition)
        return jax.tree.unflatten(structure, [to_varying(x, (*a, *b, *extra)) for x, a, b in both])

    return jax.lax.cond(condition, lambda: typed(first), lambda: typed(second))
