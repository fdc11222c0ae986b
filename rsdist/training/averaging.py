"""How gradients are accumulated and averaged, and the fused reductions under that."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rsdist import collectives
from rsdist.collectives.axes import AxisName, checks_vma, mesh_axes, to_varying, varying_axes
from rsdist.leaves import Leaves, read

# Copying a larger leaf into a bucket can cost more than the collective that it saves. From
# JAX 0.12 on, many collectives across processes cost little more than one, so less is saved.
LARGEST_JOINED_BYTES = 1 << (15 if jax.__version_info__ < (0, 12) else 13)
_BUCKET_BYTES = 1 << 20


def fused(tree: Any, axis_name: AxisName, **options: Any) -> Any:
    """`all_reduce`, with the small leaves sharing collectives. None reduces over no axis."""
    if axis_name is None:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    small: dict[int, jax.Array] = {}
    large: dict[int, jax.Array] = {}
    for index, leaf in enumerate(leaves):
        array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        (small if array.nbytes <= LARGEST_JOINED_BYTES else large)[index] = array
    results = collectives.all_reduce(small, axis_name, bucket_bytes=_BUCKET_BYTES, **options)
    results |= collectives.all_reduce(large, axis_name, **options)
    return jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])


def mean(grads: Any, axis_name: AxisName, wire: np.dtype | None = None, reduce: Any = None) -> Any:
    """The mean, with wider floats sent and added as `wire`. `reduce` can stand in for `fused`."""
    reduce = reduce or functools.partial(fused, axis_name=axis_name)
    if wire is None:
        return reduce(grads, op="mean")
    ranks = collectives.size(axis_name)

    def share(grad: jax.Array) -> jax.Array:
        term = grad / ranks  # Divided first, the sum fits wherever its terms do.
        wider = jnp.issubdtype(term.dtype, jnp.floating) and term.dtype.itemsize > wire.itemsize
        return term.astype(wire) if wider else term

    means = reduce(jax.tree.map(share, grads), accumulate=wire)
    return jax.tree.map(lambda mean, grad: mean.astype(jnp.result_type(grad)), means, grads)


def accumulated(total: Any, grad: Any, is_maximum: bool = False) -> Any:
    """`total` and one more gradient, in at least float32. With None, a copy of the gradient."""
    if isinstance(grad, float | complex):
        wide: Any = grad
    elif hasattr(grad, "detach"):
        wide = grad.detach().float() if grad.element_size() < 4 else grad.detach().clone()
    else:
        wide = grad.astype(grad.dtype if grad.dtype.itemsize >= 4 else np.float32, copy=True)
    if total is None or not is_maximum:
        return wide if total is None else total + wide
    return total.clip(wide) if hasattr(total, "clip") else max(total, wide)


def largest(grads: Leaves, axis_name: AxisName) -> dict[int, jax.Array]:
    """By their indices, the fp8 maxima among `grads`, each the largest of all ranks."""
    own = {index: grads.values[index] for index, found in enumerate(grads.maxima) if found}
    return fused(to_varying(own, axis_name), axis_name, op="max") if own else {}


def with_maxima(means: Any, grads: Leaves, axis_name: AxisName) -> Any:
    """The tree of the means of `grads`, with the largest value in place of each fp8 maximum."""
    maxima, leaves = largest(grads, axis_name), jax.tree.leaves(means)
    return grads.structure.unflatten([maxima.get(*each) for each in enumerate(leaves)])


def over_own_axes(
    reduce: Callable[[Any, AxisName], Any],
    values: Sequence[Any],
    axes: Sequence[tuple[Hashable, ...]],
) -> list[Any]:
    """Reduces each value over its own axes, in one call for all that have the same."""
    results = dict(enumerate(values))
    for names in filter(None, dict.fromkeys(axes)):
        results |= reduce({i: values[i] for i, own in enumerate(axes) if own == names}, names)
    return list(results.values())


def read_wire_dtype(wire_dtype: DTypeLike | None) -> np.dtype | None:
    if wire_dtype is None:
        return None
    name = wire_dtype.strip().lower() if isinstance(wire_dtype, str) else wire_dtype
    for known in (jnp.bfloat16, jnp.float16, jnp.float32):
        if jnp.dtype(known) == name:
            return jnp.dtype(known)
    raise TypeError(f"wire_dtype={wire_dtype!r} must be bfloat16, float16, float32 or None.")


def read_per_rank(grads: Any, axis_name: AxisName, caller: str) -> Leaves:
    """Refuses gradients that are no floats, or whose type shows that they are reduced already."""
    collectives.size(axis_name)  # reports an unbound axis
    tracked = frozenset(mesh_axes(axis_name) if checks_vma(axis_name) else ())
    leaves = read(grads, f"{caller}: grads", whole=False)
    for name, grad, is_maximum in zip(
        leaves.names("grads"), leaves.values, leaves.maxima, strict=True
    ):
        grad = grad if isinstance(grad, jax.Array) else np.asarray(grad)
        if not jax.dtypes.issubdtype(dtype := grad.dtype, jnp.inexact):
            raise TypeError(
                f"{caller}: {name} has dtype {dtype}, which cannot hold a mean. "
                "Differentiate only the float leaves, and leave the others out."
            )
        if not is_maximum and (reduced := tracked - varying_axes(grad)):
            raise ValueError(
                f"{caller}: {name} is already equal on all ranks of {tuple(reduced)}. Under "
                "shard_map with check_vma=True, jax.grad sums the gradients of replicated "
                "parameters, and whether this is a sum or a mean cannot be known here. For the "
                "mean, use rsdist.value_and_grad(loss_fn, axis_name) with a plain optimizer. For "
                "per-rank gradients, give it reduce=False, or differentiate at "
                f"jax.lax.pcast(params, {axis_name!r}, to='varying')."
            )
    return leaves
