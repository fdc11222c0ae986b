"""Joins small arrays, so that one collective serves many."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from rsdist.collectives.axes import varying_axes
from rsdist.collectives.bits import with_derivatives_of
from rsdist.collectives.partial_maps import has_auto_axes


def map_in_buckets(
    apply: Callable[[list[jax.Array]], list[jax.Array]],
    arrays: Sequence[jax.Array],
    bucket_bytes: int,
) -> list[jax.Array]:
    """`apply(arrays)`, for an elementwise function of each, which sees a bucket as one array."""
    buckets = buckets_of(arrays, bucket_bytes)
    return from_buckets(buckets, apply(to_buckets(buckets, arrays)), arrays)


def to_buckets(buckets: list[list[int]], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return [_joined([arrays[i] for i in bucket], stacked=False) for bucket in buckets]


def from_buckets(
    buckets: list[list[int]], joined: Sequence[jax.Array], like: Sequence[jax.Array]
) -> list[jax.Array]:
    """The inverse of `to_buckets`."""
    results: dict[int, jax.Array] = {}
    for bucket, whole in zip(buckets, joined, strict=True):
        results.update(zip(bucket, _parts(whole, [like[i] for i in bucket], False), strict=True))
    return [results[index] for index in range(len(like))]


def apply_joined(
    apply: Callable[[jax.Array], jax.Array], arrays: Sequence[jax.Array], stacked: bool = True
) -> list[jax.Array]:
    """`apply` to each array, in one call. It may look along the first axis only if `stacked`."""
    return _parts(apply(_joined(arrays, stacked)), arrays, stacked)


def _joined(arrays: Sequence[jax.Array], stacked: bool) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    flat = [lax.reshape(x, (*x.shape[:stacked], math.prod(x.shape[stacked:]))) for x in arrays]
    return lax.concatenate(flat, int(stacked))


def _parts(whole: jax.Array, arrays: Sequence[jax.Array], stacked: bool) -> list[jax.Array]:
    if len(arrays) == 1:
        return [whole]
    shapes = [x.shape[stacked:] for x in arrays]
    pairs = zip(_split(whole, [*map(math.prod, shapes)]), shapes, strict=True)
    return [lax.reshape(part, (*whole.shape[:-1], *shape)) for part, shape in pairs]


def buckets_of(arrays: Sequence[jax.Array], bucket_bytes: int) -> list[list[int]]:
    """The indices of the arrays that can be joined. One of over half that size stays alone."""
    return fill_buckets(_kinds_and_sizes(arrays, bucket_bytes // 2), bucket_bytes)


def _split(joined: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """`lax.split` along the last axis, far quicker to compile for a CPU if pieces have one size.

    XLA generates machine code for each distinct slice, and a constant offset makes a slice
    distinct. With the offsets hidden from it, slices of one size share their code.
    """
    dtype, last = np.int32 if joined.size < 2**31 else np.int64, joined.ndim - 1
    known = list(np.cumsum([0, *sizes[:-1]], dtype=dtype))

    def hidden() -> list[jax.Array]:
        if jax.__version_info__ >= (0, 12):
            return lax.optimization_barrier(known)
        # Older compilers drop a barrier too early, but keep a call that is marked so.
        with set_xla_metadata(inlineable="false"):
            return jax.jit(lambda: known)()

    def slices(joined: jax.Array) -> list[jax.Array]:
        offsets = lax.platform_dependent(cpu=hidden, default=lambda: known)
        return [
            lax.dynamic_slice_in_dim(joined, offset, size, last, allow_negative_indices=False)
            for offset, size in zip(offsets, sizes, strict=True)
        ]

    # The transpose of a split is one concatenation; that of each slice fills a whole bucket.
    return with_derivatives_of(lambda x: list(lax.split(x, sizes, last)), slices)(joined)


def fill_buckets(items: Iterable[tuple[Hashable, int]], limit: int) -> list[list[int]]:
    """The indices of `(kind, bytes)` items, in buckets of one kind and at most `limit` bytes.

    An item whose kind is None stays alone.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, (kind, size) in enumerate(items):
        bucket, used = filling.get(kind, ([], 0))
        if kind is None or not bucket or used + size > limit:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[kind] = bucket, used + size
    return buckets


def _kinds_and_sizes(arrays: Sequence[jax.Array], largest: int) -> Iterator[tuple[Hashable, int]]:
    auto = has_auto_axes()
    for array in arrays:
        size = array.size * array.dtype.itemsize
        # Flattening an array that is sharded over an axis outside the map would gather it.
        maybe_sharded = (auto and array.size > 1) or any(jax.typeof(array).sharding.spec)
        if not 0 < size <= largest or maybe_sharded:
            yield None, size
        else:
            # A joined array varies over every axis that one of its parts does.
            yield (array.dtype, varying_axes(array)), size
