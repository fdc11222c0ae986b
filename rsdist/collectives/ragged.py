"""The collectives for arrays of which each rank uses a different number of rows."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rsdist.collectives.arguments import Groups, Leaf, as_value_error, flatten, static_int
from rsdist.collectives.axes import AxisName, PyTree, to_varying
from rsdist.collectives.axis_groups import find_axis_group, zero_unless
from rsdist.collectives.bits import move
from rsdist.collectives.gpu_algorithms import runs_on_gpus
from rsdist.collectives.ragged_exchange import find_path, follow, rows_before
from rsdist.collectives.ragged_kernel import exchange_runs
from rsdist.other_names import explaining_calls


@explaining_calls
def all_gather_ragged(
    x: PyTree, length: ArrayLike, axis_name: AxisName, *, groups: Groups = None
) -> tuple[PyTree, jax.Array]:
    """Gives every rank the first `length` rows of all ranks, packed in rank order.

    Args:
        x: A pytree of arrays, padded to one number of rows on all ranks.
        length: How many rows of `x` count on this rank. A traced length cannot be checked, so it
            is clipped to the rows that there are.

    The other arguments, and their errors, are as in `all_reduce`.

    Returns:
        `(values, lengths)`. Each leaf of `values` has n times the rows of `x`: those that count,
        then zeros. `lengths` holds the n ranks' lengths, as int32.

    Raises:
        ValueError: The leaves differ in their rows, or `length` exceeds them.

    Examples:
        >>> step = lambda x, length: rsdist.all_gather_ragged(x, length, "i")
        >>> x, length = jnp.array([[1, 9], [2, 3]]), jnp.array([1, 2])
        >>> values, lengths = rsdist.simulate(step, "i")(x, length)
        >>> values[0].tolist(), lengths[0].tolist()
        ([1, 2, 3, 0], [1, 2])
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure = flatten("all_gather_ragged", x)
    rows = common_rows("all_gather_ragged", leaves)
    lengths = group.gather(_checked_length(length, rows)[None])

    places = jnp.arange(group.size * rows, dtype=jnp.int32)
    ends = jnp.cumsum(lengths)
    owners = jnp.searchsorted(ends[:-1], places, side="right")
    sources = owners * rows + places - (ends - lengths)[owners]
    filled = places < ends[-1]

    def route(array: jax.Array, sources: jax.Array, filled: jax.Array) -> jax.Array:
        gathered = group.gather(array)
        packed = jnp.take(gathered, sources, axis=0, mode="clip")
        return zero_unless(jnp.expand_dims(filled, range(1, array.ndim)), packed)

    values = (move(group, route, leaf.array, sources, filled) for leaf in leaves)
    return structure.unflatten(values), lengths


@explaining_calls
def all_to_all_ragged(
    x: PyTree,
    counts: ArrayLike,
    axis_name: AxisName,
    *,
    capacity: int,
    groups: Groups = None,
    padded: bool | None = None,
) -> tuple[PyTree, jax.Array]:
    """Sends each rank a different number of rows. For a mixture of experts, see `dispatch`.

    Args:
        x: A pytree of arrays with one number of rows: `counts[0]` rows for rank 0, then
            `counts[1]` for rank 1, and so on. Further rows are not sent.
        counts: One integer for each rank. Traced counts cannot be checked, so they are clipped to
            the rows that there are.
        axis_name: The name of a mapped axis, or a tuple of names.
        capacity: The number of rows of the result.
        groups: A partition of the axis into equal parts, each of which acts on its own.
        padded: By default, rows take one ordinary all-to-all or two, whichever is quicker. Two send
            about `len(x) + capacity` rows, whatever the counts. True always takes one, padded to
            `min(len(x), capacity)` rows for each rank. False takes XLA's ragged all-to-all on GPUs,
            in a map over the whole mesh. That sends only the rows that count, but stops XLA from
            overlapping the step's other collectives, and needs one process and NVLink.

    Returns:
        `(rows, counts_received)`. Each leaf of `rows` holds what came, packed in rank order, then
        zeros. `counts_received` holds how many rows each rank had for this one, as int32. If its
        sum exceeds `capacity`, rows are missing: those past `capacity` were dropped, and a rank
        whose `x` ended before its rows for this one shows as `capacity + 1`.

    Raises:
        TypeError: `counts` or `capacity` is not made of integers.
        ValueError: The leaves differ in their rows, or `counts` does not fit the ranks or the rows.

    Examples:
        >>> send = lambda x, counts: rsdist.all_to_all_ragged(x, counts, "i", capacity=4)
        >>> x, counts = jnp.array([[1, 2, 3], [4, 5, 6]]), jnp.array([[1, 2], [3, 0]])
        >>> rows, received = rsdist.simulate(send, "i")(x, counts)
        >>> rows.tolist(), received.tolist()
        ([[1, 4, 5, 6], [2, 3, 0, 0]], [[1, 3], [2, 0]])
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure = flatten("all_to_all_ragged", x)
    rows = common_rows("all_to_all_ragged", leaves)
    if (capacity := static_int("capacity", capacity)) < 0:
        raise ValueError(f"capacity={capacity} is negative. Pass the most rows that a rank keeps.")
    table = group.gather(_checked_counts(counts, rows, group.size)[None], varying=True)
    table, cut_short = jnp.where(table < 0, ~table, table), table < 0
    rank, starts = group.rank(), rows_before(table, 1)
    targets = jnp.minimum(rows_before(table, 0), capacity)
    lengths = jnp.minimum(table, capacity - targets)
    arrays = [to_varying(leaf.array, group.names) for leaf in leaves]
    if padded is False and runs_on_gpus(group):
        route = functools.partial(exchange_runs, group, capacity)
        arrays = [move(group, route, x, jnp.stack([starts, lengths, targets])) for x in arrays]
    else:
        bounds = {"sent": rows, "received": capacity, "longest": min(rows, capacity)}
        weight = 0 if padded else row_bytes(leaves)
        path = find_path(group, starts[rank], lengths, row_bytes=weight, **bounds)
        arrays = follow(group, path, arrays)
    return structure.unflatten(arrays), jnp.where(cut_short, capacity + 1, table)[:, rank]


def row_bytes(leaves: list[Leaf]) -> int:
    return sum(math.prod(leaf.array.shape[1:]) * leaf.array.dtype.itemsize for leaf in leaves)


def common_rows(function: str, leaves: list[Leaf]) -> int:
    if not leaves:
        raise ValueError(f"{function}: x holds no array. Pass one or more, with rows.")
    first = leaves[0]
    for leaf in leaves:
        message = f"{leaf.where} is a scalar, so it has no rows. Give it one, as with x[None]."
        chex.assert_scalar_positive(leaf.array.ndim, **as_value_error(message))
        message = (
            f"{leaf.where} has {len(leaf.array)} rows, but an earlier leaf has {len(first.array)}. "
            "Pad all leaves to one number of rows, or send them in separate calls."
        )
        chex.assert_equal_shape_prefix([first.array, leaf.array], 1, **as_value_error(message))
    return len(first.array)


def _checked_length(length: ArrayLike, rows: int) -> jax.Array:
    count = length if isinstance(length, jax.core.Tracer) else np.asarray(length)
    if not jnp.issubdtype(count.dtype, jnp.integer):
        raise TypeError(f"all_gather_ragged: length has dtype {count.dtype}. Pass an integer.")
    message = f"all_gather_ragged: length has shape {count.shape}. Pass this rank's, as a scalar."
    chex.assert_rank(count, 0, **as_value_error(message))
    if isinstance(count, np.ndarray) and not 0 <= count <= rows:
        raise ValueError(
            f"all_gather_ragged: length={count} is out of range for x, which has {rows} rows. "
            f"Use 0 to {rows}, or pad x."
        )
    return jnp.clip(count, 0, min(rows, jnp.iinfo(count.dtype).max)).astype(jnp.int32)


def _checked_counts(counts: ArrayLike, rows: int, ranks: int) -> jax.Array:
    """The rows that there are for each rank; inverted with `~` where `counts` asks for more."""
    traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(counts))
    given = jnp.asarray(counts) if traced else np.asarray(counts)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"all_to_all_ragged: counts has dtype {given.dtype}. Pass integers.")
    if given.shape != (ranks,):
        raise ValueError(
            f"all_to_all_ragged: counts has shape {given.shape}. Pass one count for each of the "
            f"{ranks} ranks, as jnp.bincount(destinations, length={ranks}) gives."
        )
    if not traced and (given.min() < 0 or sum(given.tolist()) > rows):
        raise ValueError(
            f"all_to_all_ragged: counts={given.tolist()} is out of range for x, which has {rows} "
            f"rows. Use counts of 0 or more that add up to at most {rows}, or pad x."
        )
    each = jnp.clip(given, 0, min(rows, jnp.iinfo(given.dtype).max)).astype(jnp.int32)
    sent = jnp.clip(rows - (jnp.cumsum(each) - each), 0, each)
    return jnp.where((sent < each) | (given > min(rows, jnp.iinfo(given.dtype).max)), ~sent, sent)
