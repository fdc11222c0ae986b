"""How one array is reduced across a team.

Sums, minima and maxima are operations of `jax.lax` wherever it has them. For the rest, each rank
receives one n-th of every rank's array and does the arithmetic on those pieces, so that memory and
traffic stay within a few times the array's size, and every rank ends with the same bits.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from rsdist.collectives.arithmetic import EXTREMES, SUMS, Arithmetic
from rsdist.collectives.axes import to_varying
from rsdist.collectives.bits import move, with_derivatives_of
from rsdist.collectives.extremes import from_keys, to_keys
from rsdist.collectives.ops import ReduceOp
from rsdist.collectives.partial_maps import devices_outside, keeping_sharding
from rsdist.collectives.teams import MeshTeam, Team, cut

# Up to this size for all ranks' arrays together, one gather beats two smaller collectives.
GATHER_BYTES = 16 * 1024


def all_reduce(team: Team, arithmetic: Arithmetic, x: jax.Array) -> jax.Array:
    """The reduction of every rank's `x`."""
    if not x.size:
        return team.empty(x.shape, like=x, shared=True)
    on_mesh, inexact = isinstance(team, MeshTeam), jnp.issubdtype(x.dtype, jnp.inexact)
    if on_mesh and team.members.size == 1 and devices_outside() > 1:
        return _all_reduce_in_pieces(team, arithmetic, x)  # XLA fails on this all-reduce.
    # lax has no groups under vmap, and no sum in groups while it checks what varies.
    if on_mesh or team.groups is None:
        if arithmetic.op in SUMS and not (team.groups and team.checks_vma):
            total = lax.psum(arithmetic.widen(x), team.names, axis_index_groups=team.groups)
            return arithmetic.finish(total, team.size)
        if arithmetic.op in EXTREMES and not inexact:
            best = _pmax_or_pmin(team, arithmetic, arithmetic.widen(x))
            return arithmetic.finish(best, team.size)
    if on_mesh and arithmetic.op in EXTREMES and not jnp.iscomplexobj(x):
        smooth = functools.partial(_all_reduce_in_pieces, team, arithmetic)
        exact = functools.partial(_extreme_by_keys, team, arithmetic)
        return with_derivatives_of(smooth, exact, team)(x)
    return _all_reduce_in_pieces(team, arithmetic, x)


def reduce_scatter(team: Team, arithmetic: Arithmetic, x: jax.Array, axis: int) -> jax.Array:
    """This rank's piece along `axis` of the reduction."""
    if not x.size:
        return team.empty(cut(x, axis, team.size).shape[1:], like=x)
    if arithmetic.op in SUMS and isinstance(team, MeshTeam):
        scatter = functools.partial(
            lax.psum_scatter,
            axis_name=team.names,
            scatter_dimension=axis,
            axis_index_groups=team.groups,
            tiled=True,
        )
        return arithmetic.finish(keeping_sharding(scatter, arithmetic.widen(x), axis), team.size)
    return arithmetic.fold(move(team, team.exchange, cut(x, axis, team.size)))


def scan(team: Team, arithmetic: Arithmetic, x: jax.Array, exclusive: bool) -> jax.Array:
    """The reduction over the ranks up to this one, or before it."""
    if not x.size:
        return team.empty(x.shape, like=x)
    if _fits_one_gather(team, x):
        prefixes = arithmetic.prefixes(move(team, team.gather, x[None]), exclusive)
        return lax.dynamic_index_in_dim(prefixes, team.rank(), keepdims=False)
    pieces = move(team, team.exchange, _in_rows(x, team.size))
    return _from_rows(move(team, team.exchange, arithmetic.prefixes(pieces, exclusive)), x)


def _pmax_or_pmin(team: Team, arithmetic: Arithmetic, x: jax.Array) -> jax.Array:
    collective = lax.pmax if arithmetic.op is ReduceOp.MAX else lax.pmin
    best = collective(x, team.names, axis_index_groups=team.groups)
    # lax types the result as equal on all ranks even when it differs between groups.
    return to_varying(best, team.names) if team.groups else best


def _extreme_by_keys(team: Team, arithmetic: Arithmetic, x: jax.Array) -> jax.Array:
    keys = _pmax_or_pmin(team, arithmetic, to_keys(arithmetic.widen(x), arithmetic.op))
    return arithmetic.finish(from_keys(keys, arithmetic.working_dtype), team.size)


def _all_reduce_in_pieces(team: Team, arithmetic: Arithmetic, x: jax.Array) -> jax.Array:
    if _fits_one_gather(team, x):
        return arithmetic.fold(move(team, team.gather, x[None]))
    piece = reduce_scatter(team, arithmetic, _in_rows(x, team.size), axis=0)
    return _from_rows(move(team, team.gather, piece), x)


def _fits_one_gather(team: Team, x: jax.Array) -> bool:
    return team.size <= 2 or team.size * x.size * x.dtype.itemsize <= GATHER_BYTES


def _in_rows(x: jax.Array, count: int) -> jax.Array:
    """`x` flattened into `count` equal rows, padded with zeros."""
    padding = [(0, -x.size % count, 0)]
    return lax.pad(x.ravel(), jnp.zeros((), x.dtype), padding).reshape(count, -1)


def _from_rows(rows: jax.Array, like: jax.Array) -> jax.Array:
    return rows.ravel()[: like.size].reshape(like.shape)
