"""Accumulates gradients over the parts of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rsdist import collectives
from rsdist.collectives.axes import to_varying
from rsdist.collectives.buckets import buckets_of, from_buckets, to_buckets
from rsdist.leaves import Leaves
from rsdist.training import isolation, reproducible
from rsdist.training.averaging import accumulated
from rsdist.training.leaves import leading_length, named_leaves, widened
from rsdist.training.partition_specs import Axes, count_parts, dimensions

# (params, batch) -> ((loss_sum, count, aux), gradient of loss_sum)
Local = Callable[[Any, Any], tuple[tuple[jax.Array, jax.Array, Any], Any]]


def accumulate(local: Local, parts: int, params: Any, batch: tuple[Any]) -> Any:
    """`local` on each part of the batch in turn: the mean of its results, and every aux.

    A part takes every `parts`-th sample. So the ranks' k-th parts together hold the same samples on
    any mesh, and a part of a global array has its share of the rows on each device.
    """
    zeros = [widened(jnp.zeros_like(param)) for param in params]
    parts_of_batch = _cut(batch, parts, strided=True)
    total, (losses, counts, aux) = _fold(local, params, parts_of_batch, accumulated, zeros)
    grads = jax.tree.map(lambda grad, param: (grad / parts).astype(param.dtype), total, params)
    return (losses.mean(), counts.mean(), aux), grads


def accumulate_reproducibly(local: Local, parts: int, params: Any, batch: Any, names: Axes) -> Any:
    """The loss and gradients of all ranks' parts over their count, and this rank's aux."""
    terms = parts * collectives.size(names)
    reproducible.check_terms(terms, "value_and_grad", "microbatches on all ranks")

    def as_terms(params: Any, part: Any) -> Any:
        (loss, count, aux), grads = local(params, part)
        reproducible.check_dtype(loss.dtype, "value_and_grad: the loss")
        return (loss, aux), [loss, count, *grads]

    batch = _cut(batch, parts, False) if parts > 1 else jax.tree.map(_one_part, batch)
    alone, types = isolation.isolated(as_terms, names, params, jax.tree.map(lambda x: x[0], batch))
    scalars = [to_varying(0, tuple(each.manual_axis_type.varying)) for each in types[:2]]
    # The sums are long kernels, which XLA would compile anew for each shape.
    buckets = buckets_of(params, 2**21)

    def joined(params: Any, part: Any) -> Any:
        outputs, (loss, count, *grads) = alone(params, part)
        return outputs, [loss, count, *to_buckets(buckets, grads)]

    wholes = to_buckets(buckets, params)
    zeros = [reproducible.empty_sum(like) for like in (*scalars, *wholes)]
    sums, (losses, aux) = _fold(joined, params, batch, reproducible.add_term, zeros)
    loss, count, *grads = reproducible.total_over_ranks(sums, terms, names)
    count = jnp.where(count == 0, jnp.inf, count)
    pairs = zip([loss, *grads], [losses, *wholes], strict=True)
    means = [isolation.divide(total, count).astype(like.dtype) for total, like in pairs]
    means[1:] = from_buckets(buckets, means[1:], params)
    loss, *grads = map(lax.optimization_barrier, means)
    return (loss, aux if parts > 1 else Leaves(aux).map_arrays(lambda x, _: x[0], "")), grads


def _fold(local: Any, params: Any, parts: Any, add: Any, totals: list[Any]) -> Any:
    """Adds each part's gradients to `totals`, and stacks the other results."""
    results = []

    def add_part(totals: list[Any], part: Any) -> tuple[list[Any], Any]:
        outputs, grads = local(params, part)
        arrays = Leaves(outputs).arrays
        results.append(arrays.rest)
        return [*map(add, totals, grads)], arrays.part

    totals, outputs = lax.scan(add_part, totals, parts)
    return totals, results[-1].merge(outputs)


def _cut(batch: tuple[Any], parts: int, strided: bool) -> Any:
    """The batch with a new first axis over its parts."""
    length = leading_length(batch[0], "value_and_grad")
    for name, leaf in named_leaves(batch[0], "batch"):
        if (own := length // (_explicit_parts(leaf) if strided else 1)) % parts:
            raise ValueError(
                f"value_and_grad: {name} has {own} samples on each rank, which "
                f"microbatches={parts} does not divide. Choose a divisor, or pad the batch and "
                "use weighted=True."
            )

    def cut(x: Any) -> Any:
        if strided:
            return x.reshape(length // parts, parts, *x.shape[1:]).swapaxes(0, 1)
        return x.reshape(parts, length // parts, *x.shape[1:])

    return jax.tree.map(cut, batch)


def _one_part(leaf: Any) -> jax.Array:
    return jnp.asarray(leaf)[None]


def _explicit_parts(leaf: Any) -> int:
    """Into how many parts the type of `leaf` splits its rows."""
    sharding = jax.typeof(leaf).sharding
    return count_parts(dimensions(sharding.spec, 1)[0], sharding.mesh.shape)
