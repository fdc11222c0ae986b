"""How a tree is cut into one shard for each rank, and put together again.

Of a leaf with s elements, rank r of n holds elements `r * k` to `(r + 1) * k`, where
`k = ceil(s / n)`, with zeros past the end.

Flattening would undo a sharding over auto or explicit axes. Beside those, rank r holds the entries
`r::n` of one dimension instead, which leaves every other device's share where it is. A leaf with no
dimension that divides is flattened first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from rsdist import collectives
from rsdist.collectives.axes import AxisName, axis_names, mesh_axes, to_varying, varying_axes
from rsdist.collectives.buckets import apply_joined
from rsdist.collectives.partial_maps import devices_outside, has_auto_axes
from rsdist.training.averaging import LARGEST_JOINED_BYTES


def column(length: int, ndim: int) -> tuple[int, ...]:
    """A flat shape that keeps a leaf's `ndim`, on which weight decay is commonly decided."""
    return (length,) + (1,) * (ndim - 1)


@dataclasses.dataclass(frozen=True)
class Cutter:
    """Cuts leaves for the ranks of `names`.

    Attributes:
        names: The mapped axes.
        ranks: Their size.
        outside: The number of devices along auto and explicit axes. With 1, no shard is strided.
    """

    names: tuple[Hashable, ...]
    ranks: int
    outside: int = 1

    @classmethod
    def here(cls, axis_name: AxisName) -> "Cutter":
        names = axis_names(axis_name)
        return cls(names, collectives.size(names), devices_outside() if mesh_axes(names) else 1)

    def strided_axis(self, shape: tuple[int, ...]) -> int | None:
        """The axis along which a leaf is dealt out to the ranks, or None if it is flattened."""
        if self.outside == 1 or 0 in shape:
            return None
        return next((i for i, n in enumerate(shape) if n % (self.ranks * self.outside) == 0), None)

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if (axis := self.strided_axis(shape)) is None:
            return column(-(-math.prod(shape) // self.ranks), len(shape))
        return (*shape[:axis], shape[axis] // self.ranks, *shape[axis + 1 :])

    def own(self, tree: Any) -> Any:
        """This rank's shard of each leaf of a tree that is equal on all ranks. Nothing is sent."""
        rank = collectives.rank(self.names)

        def cut(leaf: jax.Array) -> jax.Array:
            pieces, axis = self._pieces(leaf)
            piece = lax.dynamic_index_in_dim(pieces, rank, axis, allow_negative_indices=False)
            return piece.reshape(self.shard_shape(leaf.shape))

        return jax.tree.map(cut, to_varying(jax.tree.map(jnp.asarray, tree), self.names))

    def scatter(self, leaves: list[jax.Array], **options: Any) -> list[jax.Array]:
        """This rank's shard of each leaf's reduction over the ranks."""
        reduce = functools.partial(self._reduce_scatter, **options)
        totals = _each(reduce, [self._pieces(leaf) for leaf in leaves], LARGEST_JOINED_BYTES)
        return [t.reshape(self.shard_shape(x.shape)) for t, x in zip(totals, leaves, strict=True)]

    def gather(self, shards: list[jax.Array], wholes: list[Any]) -> list[jax.Array]:
        """Puts the ranks' shards together, into the shapes of `wholes`."""
        axes = [self.strided_axis(whole.shape) for whole in wholes]
        pairs = zip(shards, axes, strict=True)
        gathered = _each(
            self._all_gather,
            [(_flat(shard), 0) if axis is None else (shard, axis + 1) for shard, axis in pairs],
            LARGEST_JOINED_BYTES // self.ranks,
        )
        order = "F" if self.outside > 1 else "C"
        return [
            _reshape(
                rows.ravel(order)[: x.size] if axis is None else rows, x.shape, _explicit_spec(x)
            )
            for rows, x, axis in zip(gathered, wholes, axes, strict=True)
        ]

    # Over auto axes, only an all-reduce leaves an array sharded.
    def _reduce_scatter(self, pieces: jax.Array, axis: int, **options: Any) -> jax.Array:
        if not (axis and has_auto_axes()):
            return collectives.reduce_scatter(pieces, self.names, axis=axis, **options)
        totals = to_varying(collectives.all_reduce(pieces, self.names, **options), self.names)
        return lax.dynamic_index_in_dim(totals, collectives.rank(self.names), axis, keepdims=False)

    def _all_gather(self, shard: jax.Array, axis: int) -> jax.Array:
        if not (axis and has_auto_axes()):
            return collectives.all_gather(shard, self.names, axis=axis)
        own = jnp.arange(self.ranks) == collectives.rank(self.names)
        own = own.reshape(-1, *[1] * (shard.ndim - axis))
        padded = jnp.where(own, jnp.expand_dims(shard, axis), jnp.zeros((), shard.dtype))
        return collectives.all_reduce(
            padded, self.names, op="max" if padded.dtype == bool else "sum"
        )

    def _pieces(self, leaf: jax.Array) -> tuple[jax.Array, int]:
        """All ranks' shards in one array, and its axis over the ranks: 0 if they are flat."""
        if (axis := self.strided_axis(leaf.shape)) is None:
            padded = jnp.pad(_flat(leaf), (0, -leaf.size % self.ranks))
            length = padded.size // self.ranks
            if self.outside > 1:
                return padded.reshape(length, self.ranks).T, 0
            return padded.reshape(self.ranks, length), 0
        shape, spec = list(self.shard_shape(leaf.shape)), list(_explicit_spec(leaf))
        shape.insert(axis + 1, self.ranks)
        spec.insert(axis + 1, None)
        return _reshape(leaf, shape, spec), axis + 1


def _explicit_spec(leaf: Any) -> tuple[Any, ...]:
    return tuple(jax.typeof(leaf).sharding.spec)


def _reshape(leaf: jax.Array, shape: Sequence[int], spec: Sequence[Any]) -> jax.Array:
    return jnp.reshape(leaf, shape, out_sharding=PartitionSpec(*spec) if any(spec) else None)


def _flat(leaf: jax.Array) -> jax.Array:
    whole = jax.sharding.reshard(leaf, PartitionSpec()) if any(_explicit_spec(leaf)) else leaf
    return whole.ravel()


def _each(
    collective: Callable[..., jax.Array], jobs: list[tuple[jax.Array, int]], largest_bytes: int
) -> list[jax.Array]:
    """`collective(array, axis=axis)` for each. Small flat arrays of one type share a call."""
    buckets: dict[Any, list[int]] = {}
    for index, (array, axis) in enumerate(jobs):
        joins = axis == 0 and array.size * array.dtype.itemsize <= largest_bytes
        buckets.setdefault((array.dtype, varying_axes(array)) if joins else index, []).append(index)
    results: dict[int, jax.Array] = {}
    for members in buckets.values():
        arrays, axis = [jobs[index][0] for index in members], jobs[members[0]][1]
        along = functools.partial(collective, axis=axis)
        parts = apply_joined(along, arrays, stacked=arrays[0].ndim > 1)
        results.update(zip(members, parts, strict=True))
    return [results[index] for index in range(len(jobs))]
