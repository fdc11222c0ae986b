"""Sends tokens to the experts that they chose, and brings the results back."""

import dataclasses
import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from rsdist.collectives.arguments import flatten, static_int
from rsdist.collectives.axes import AxisName, PyTree
from rsdist.collectives.axis_groups import find_axis_group
from rsdist.collectives.ragged import common_rows, row_bytes
from rsdist.collectives.ragged_exchange import (
    Path,
    compose,
    find_path,
    follow,
    inverse,
    pack_runs,
    rows_before,
)
from rsdist.other_names import explaining_calls


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """Where `dispatch` sent this rank's tokens. It is a pytree, for `combine` to read.

    Attributes:
        counts: How many rows each of this rank's experts has, as int32. They fill its first slots.
        kept: Whether each of this rank's `choices` was taken.
    """

    counts: jax.Array
    kept: jax.Array
    _way_back: Path
    _axes: tuple[Hashable, ...] = dataclasses.field(metadata={"static": True})
    _capacity: int = dataclasses.field(metadata={"static": True})


@explaining_calls
def dispatch(
    x: PyTree,
    choices: ArrayLike,
    axis_name: AxisName,
    *,
    experts: int,
    capacity: int,
    per_rank: bool = False,
) -> tuple[PyTree, Route]:
    """Sends each token to the experts that it chose. Rank r holds the r-th block of experts.

    An expert takes its first `capacity` rows in the order of rank, token and choice, and drops the
    rest. So the result does not depend on the number of ranks.

    Args:
        x: A pytree of arrays, with a row for each of this rank's tokens.
        choices: An expert for each token, or a row of k for each. A negative one is none, and so
            is a traced one that is too high.
        axis_name: The name of a mapped axis, or a tuple of names.
        experts: The number of experts on all ranks together.
        capacity: The most rows that an expert takes from all ranks together.
        per_rank: Whether an expert takes at most `capacity // n` rows from each of the n ranks.
            That sends about half as much, but what is dropped then depends on n.

    Returns:
        `(rows, route)`. Each leaf of `rows` has the shape `[experts // n, capacity, ...]`, with
        zeros in unused slots. The `Route` is for `combine`.

    Raises:
        TypeError: `choices`, `experts` or `capacity` is not made of integers.
        ValueError: The ranks do not divide `experts`, `choices` does not fit `x` or `experts`,
            `capacity` is too small for a row, or `axis_name` is not bound.

    Examples:
        >>> send = lambda x, choices: rsdist.dispatch(x, choices, "i", experts=2, capacity=2)
        >>> x, choices = jnp.array([[10, 11], [20, 21]]), jnp.array([[0, 1], [0, 0]])
        >>> rows, route = rsdist.simulate(send, "i")(x, choices)
        >>> rows.tolist(), route.kept.tolist()
        ([[[10, 20]], [[11, 0]]], [[True, True], [True, False]])
    """
    group = find_axis_group(axis_name, None)
    n, rank = group.size, group.rank()
    leaves, structure = flatten("dispatch", x)
    experts, capacity = static_int("experts", experts), static_int("capacity", capacity)
    if experts < 1 or experts % n:
        raise ValueError(f"dispatch: {n} ranks cannot share experts={experts}. Use a multiple.")
    if capacity < (least := n if per_rank else 1):
        raise ValueError(
            f"dispatch: capacity={capacity} leaves no room for a row{' from each rank' * per_rank}."
            f" Pass at least {least}; it counts the rows of all {n} ranks."
        )
    choices = _checked_choices(choices, common_rows("dispatch", leaves), experts)
    held, share = experts // n, capacity // n if per_rank else capacity

    order, starts = _sort_by_expert(choices.ravel(), experts)
    table = jnp.minimum(group.gather(jnp.diff(starts)[None], varying=True), share)
    table = jnp.clip(capacity - rows_before(table, 0), 0, table)
    taken = table.reshape(n, n, held)  # by sender, receiver and expert
    lengths, mine = taken.sum(2, dtype=jnp.int32), taken[:, rank]
    sent = min(choices.size, experts * share)
    longest = min(sent, held * share)
    received = min(held * capacity, n * longest)
    bounds = {"sent": sent, "received": received, "longest": longest}
    path = find_path(
        group, rows_before(lengths[rank], 0), lengths, row_bytes=row_bytes(leaves), **bounds
    )

    # The rows that were taken travel in the order of sender and expert.
    sorted_choices = jnp.minimum(choices.ravel()[order], experts - 1)
    queued = jnp.arange(choices.size, dtype=jnp.int32) - starts[sorted_choices]
    positions = rows_before(table[rank], 0)[sorted_choices] + queued
    packed = inverse(jnp.where(queued < table[rank][sorted_choices], positions, -1), sent)
    path[0] = compose(compose(order, packed), path[0])
    arrived = rows_before(mine.ravel(), 0).reshape(n, held)
    path[-1] = compose(path[-1], pack_runs(arrived.T, mine.T, capacity))
    if n == 1:
        path = [functools.reduce(compose, path)]

    rows = follow(group, path, [leaf.array for leaf in leaves], math.prod(choices.shape[1:]))
    back = list(map(inverse, path, [choices.size, *map(len, path)]))[::-1]
    kept = (back[-1] >= 0).reshape(choices.shape)
    route = Route(mine.sum(0, dtype=jnp.int32), kept, back, group.names, capacity)
    return structure.unflatten(x.reshape(held, capacity, *x.shape[1:]) for x in rows), route


@explaining_calls
def combine(rows: PyTree, route: Route, gates: ArrayLike | None = None) -> PyTree:
    """Brings the experts' results back, and adds up those of each token.

    Args:
        rows: A pytree of arrays of the shape `[experts // n, capacity, ...]`, with a result in
            each slot that `dispatch` filled. The other slots may hold anything.
        route: What `dispatch` returned beside the rows.
        gates: A weight for each of the `choices`; 1 by default.

    Returns:
        For each of this rank's tokens, the sum of its results times their gates. A dropped choice
        adds zero. Floats keep their dtype, and are added in at least float32.

    Raises:
        TypeError: `route` is not a `Route`.
        ValueError: `rows` or `gates` does not fit `route`, or its axis is no longer bound.

    Examples:
        >>> def layer(x, choices):
        ...     rows, route = rsdist.dispatch(x, choices, "i", experts=2, capacity=2)
        ...     return rsdist.combine(rows + 100 * rsdist.rank("i"), route)
        >>> x, choices = jnp.array([[10, 11], [20, 21]]), jnp.array([[0, 1], [0, 0]])
        >>> rsdist.simulate(layer, "i")(x, choices).tolist()
        [[10, 111], [20, 0]]
    """
    if not isinstance(route, Route):
        raise TypeError(
            f"combine: route is a {type(route).__name__}. Pass the second result of dispatch: "
            "combine(rows, route, gates)."
        )
    group, kept = find_axis_group(route._axes, None), route.kept
    leaves, structure = flatten("combine", rows)
    slots = len(route.counts), route._capacity
    for leaf in leaves:
        if leaf.array.shape[:2] != slots:
            raise ValueError(
                f"{leaf.where.replace(': x', ': rows', 1)} has shape {leaf.array.shape}. Begin it "
                f"with {slots}, this rank's experts and their capacity, as dispatch does. If "
                "unshard has gathered all experts' weights, pass their specs to it as keep=."
            )
    gates = None if gates is None else jnp.asarray(gates)
    if gates is not None and gates.shape != kept.shape:
        raise ValueError(
            f"combine: gates has shape {gates.shape}. Pass one for each choice: {kept.shape}."
        )

    def add_up(x: jax.Array) -> jax.Array:
        x = x.reshape(*kept.shape, *x.shape[1:])
        with jax.numpy_dtype_promotion("standard"):
            dtype = wide = x.dtype if gates is None else _product_type(x, gates)
            if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
                wide = np.dtype("float32")
        if gates is not None:
            weights = jnp.where(kept, gates, jnp.zeros_like(gates)).astype(wide)
            x = x.astype(wide) * jnp.expand_dims(weights, range(kept.ndim, x.ndim))
        return (x.sum(1, dtype=wide) if kept.ndim == 2 else x).astype(dtype)

    flat = [lax.collapse(leaf.array, 0, 2) for leaf in leaves]
    return structure.unflatten(map(add_up, follow(group, route._way_back, flat)))


def _product_type(x: jax.Array, gates: jax.Array) -> np.dtype:
    real = jnp.issubdtype(x.dtype, jnp.floating) and not jnp.iscomplexobj(gates)
    return x.dtype if real else jnp.result_type(x, gates)


def _checked_choices(choices: ArrayLike, tokens: int, experts: int) -> jax.Array:
    """As int32, with `experts` standing for none."""
    given = choices if isinstance(choices, jax.core.Tracer) else np.asarray(choices)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(
            f"dispatch: choices has dtype {given.dtype}. Pass integers, as the second result of "
            "lax.top_k; the gates go to combine."
        )
    if given.ndim > 2 or given.shape[:1] != (tokens,):
        raise ValueError(
            f"dispatch: choices has shape {given.shape}, but x has {tokens} rows. Pass the shape "
            f"({tokens},) or ({tokens}, k), and flatten a batch of sequences into rows first."
        )
    if isinstance(given, np.ndarray) and (given >= experts).any():
        raise ValueError(
            f"dispatch: choices holds {given.max()}. Use 0 to {experts - 1}, or -1 for none."
        )
    valid = (given >= 0) & (given <= min(experts - 1, jnp.iinfo(given.dtype).max))
    return jnp.where(valid, given.astype(np.int32), experts)


def _sort_by_expert(choices: jax.Array, experts: int) -> tuple[jax.Array, jax.Array]:
    """The stable order of the choices, and where in it each expert's begin and the last end."""
    count, each = len(choices), jnp.arange(experts + 1, dtype=jnp.int32)
    if (experts + 1) * count < 2**31:  # One key sorts several times quicker than a pair.
        keys = choices * count + jnp.arange(count, dtype=jnp.int32)
        order = jnp.sort(keys, stable=False) % max(count, 1)
    else:
        order = jnp.argsort(choices).astype(jnp.int32)
    counts = jnp.zeros_like(choices, shape=each.shape).at[choices].add(1)
    return order, rows_before(counts, 0)
