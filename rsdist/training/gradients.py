"""Gradients of the mean loss over all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rsdist import collectives
from rsdist.collectives.arguments import static_int
from rsdist.collectives.axes import AxisName, axis_names, to_varying
from rsdist.leaves import Leaves, read
from rsdist.other_names import explaining_calls
from rsdist.training.averaging import (
    mean,
    over_own_axes,
    read_per_rank,
    read_wire_dtype,
    with_maxima,
)
from rsdist.training.gradient_checks import (
    check_loss_type,
    check_other_axes,
    refuse_varying,
    warn_if_unsplit,
)
from rsdist.training.leaves import named_leaves, widened
from rsdist.training.losses import call_loss
from rsdist.training.microbatches import accumulate, accumulate_reproducibly
from rsdist.training.partition_specs import Axes, splitting_axes
from rsdist.training.reproducible import check_dtype

_FIXES = "For a shard, pass sharded=specs. For a copy, pass sharded=False."


@explaining_calls
def sync_gradients(grads: Any, axis_name: AxisName, wire_dtype: DTypeLike | None = None) -> Any:
    """Averages per-rank gradients, small leaves fused into few collectives.

    Args:
        grads: This rank's gradients, a pytree.
        axis_name: The mapped axis, or a tuple of them.
        wire_dtype: A narrower float type, such as `jnp.bfloat16`, to send and add them in.

    Returns:
        The mean over the ranks, in the dtypes of `grads`. Of an fp8 layer's maxima, the largest.

    Raises:
        ValueError: `check_vma` shows that JAX has already reduced the gradients.

    Examples:
        >>> step = lambda x: rsdist.sync_gradients(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1.0, 3.0])).tolist()
        [2.0, 2.0]
    """
    wire = read_wire_dtype(wire_dtype)
    own = read_per_rank(grads, axis_name, "sync_gradients")
    return with_maxima(mean(own.values, axis_name, wire), own, axis_name)


@explaining_calls
def value_and_grad(
    loss_fn: Callable[..., Any],
    axis_name: AxisName,
    has_aux: bool = False,
    weighted: bool = False,
    microbatches: int = 1,
    wire_dtype: DTypeLike | None = None,
    *,
    sharded: Any = None,
    reduce: bool = True,
    reproducible: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` of the mean loss over the ranks.

    The result is what one device gets on the whole batch, under `pmap`, `vmap` and `shard_map`
    with `check_vma` on or off. Leaves of the parameters that are not floats, such as functions,
    integers and keys, reach `loss_fn` as they are, and have None as their gradient.

    Args:
        loss_fn: `loss_fn(params, batch, *rest)` gives this rank's scalar loss. It may use
            collectives.
        axis_name: The mapped axis, or a tuple of them. None for global arrays under `jit`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. `aux` is not reduced.
        weighted: Whether `(loss_sum, count)` stands in place of the loss. The result is then the
            total sum over the total count, or zero if that is zero. Where a count is zero, a NaN
            or an infinity adds nothing. The count is not differentiated.
        microbatches: Run `batch` in this many equal parts, to save memory. Part k holds the rows
            `k::microbatches`, or with `reproducible` the k-th block. The gradients are sent once.
            Each leaf of `aux` gains a leading axis over the parts.
        wire_dtype: A narrower float type, such as `jnp.bfloat16`, to send and add gradients in.
        sharded: Which parameters are split over the axis: a pytree prefix of `PartitionSpec`s or of
            bools. Such a leaf gets the gradient of its own shard.
        reduce: If false, whole parameters get this rank's gradient, scaled so that the mean over
            the ranks is the right one, for an optimizer that sends it.
        reproducible: Compute each microbatch alone, and add them in a way that does not depend on
            order. The same microbatches then give the same bits on any number of ranks; with
            `weighted`, empty ones change nothing. See docs/reproducibility.md.

    Returns:
        A function of the same arguments that gives `(loss, grads)`, or `((loss, aux), grads)`.

    Raises:
        ValueError: While tracing, if `sharded` does not fit the parameters, or `microbatches` does
            not divide the batch. With `reproducible`, if a parameter is sharded, or the loss uses
            the rank or a collective over the axis. Also if the loss changes an NNX variable and
            does not return it, or the batch is split over an axis that `axis_name` lacks.
        TypeError: A leaf is a masked array, or an object that holds arrays and is no pytree.

    Examples:
        >>> loss = lambda w, x: x @ rsdist.all_gather(w, "i")
        >>> step = rsdist.simulate(rsdist.value_and_grad(loss, "i", sharded=True), "i")
        >>> step(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 4.0]]))[1].tolist()
        [2.0, 3.0]
    """
    wire = read_wire_dtype(wire_dtype)
    parts = static_int("microbatches", microbatches, least=1)
    if wire is not None and (axis_name is None or not reduce):
        raise ValueError(
            "With axis_name=None or reduce=False, value_and_grad sends no gradient, so wire_dtype "
            "would do nothing. Leave it out, or give it to rsdist.optax.sharded."
        )
    if reproducible and (axis_name is None or not reduce or wire is not None):
        raise ValueError(
            "With reproducible=True, value_and_grad adds the ranks' gradients itself, and exactly. "
            "Call it in a map with an axis_name, and leave out reduce=False and wire_dtype."
        )

    def loss_and_gradients(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        names = () if axis_name is None else axis_names(axis_name)
        if (parts > 1 or reproducible) and not args:
            raise TypeError("value_and_grad: pass the batch as the second positional argument.")
        given = read(params, "value_and_grad: params")
        if parts > 1:
            warn_if_unsplit(loss_fn, args, kwargs)
        floats = given.floats
        arrays = jax.tree.map(jnp.asarray, floats.part)
        splits = floats.select(
            splitting_axes(sharded, params, names, "value_and_grad: sharded", "params")
        )
        split_over = [tuple(name for name in names if name in axes) for axes in splits]
        whole = [tuple(name for name in names if name not in own) for own in split_over]
        if sharded is None:
            refuse_varying(arrays, names, "value_and_grad", _FIXES)
        # Left typed as replicated, the parameters would get gradients that JAX has summed.
        leaves = to_varying(jax.tree.leaves(arrays), names)
        maxima = [index for index, found in enumerate(floats.select(given.maxima)) if found]
        _check_leaves(arrays, split_over, maxima, reproducible)
        # The ranks' gradients of a shard are summed in its dtype, and a float16 sum may overflow.
        pairs = zip(leaves, split_over, strict=True)
        narrow = any(over and leaf.dtype == jnp.float16 for leaf, over in pairs)
        scale = 1 << (collectives.size(names) - 1).bit_length() if narrow else 1

        def objective(params: Any, batch: tuple[Any, ...]) -> tuple[jax.Array, Any]:
            at = lambda tree: loss_fn(tree, *batch, *args[1:], **kwargs)  # noqa: E731
            loss, count, aux = call_loss(at, floats, params, whole, names, has_aux, weighted)
            check_loss_type(loss, arrays, names)
            loss, count = to_varying((loss, count), names)
            loss = _without_nans(loss, count == 0) if weighted else loss
            return loss / scale if narrow else loss, (loss, count, aux)

        def local(params: Any, batch: Any) -> Any:
            grads, (loss, count, aux) = jax.grad(objective, has_aux=True)(params, batch)
            if weighted:
                # A NaN in a shard's gradient has reached the other shards too, and must show.
                pairs = zip(grads, split_over, strict=True)
                grads = [g if over else _without_nans(g, count == 0) for g, over in pairs]
            return (loss, count, (aux, [grads[index] for index in maxima])), grads

        check_other_axes(
            lambda x: objective(jax.tree.leaves(x), args[:1])[0], arrays, names, splits
        )
        if reproducible:
            (loss, extras), grads = accumulate_reproducibly(local, parts, leaves, args[:1], names)
        else:
            run = functools.partial(accumulate, local, parts)
            (loss, count, extras), grads = (local if parts == 1 else run)(leaves, args[:1])
            # The collectives that read a shard have already summed its gradient over their ranks.
            divisors = [(collectives.size(over) if over else 1) / scale for over in split_over]
            grads = [g if by == 1 else g / by for g, by in zip(grads, divisors, strict=True)]
            whole_over = [axes if reduce else () for axes in whole]
            count = count if weighted else None
            loss, *grads = _reduce(loss, count, grads, names, whole_over, wire)
        aux, recorded = extras
        for index, each in zip(maxima, recorded, strict=True):
            grads[index] = each.max(0) if parts > 1 else each
        tree = jax.tree.unflatten(jax.tree.structure(arrays), grads)
        tree = with_maxima(grads, Leaves(tree), axis_name) if maxima else tree
        return ((loss, aux) if has_aux else loss), tree

    return loss_and_gradients


def _check_leaves(params: Any, splits: list[Axes], maxima: list[int], reproducible: bool) -> None:
    for index, (name, leaf) in enumerate(named_leaves(params, "params")):
        if reproducible:
            check_dtype(leaf.dtype, f"value_and_grad: {name}")
        if splits[index] and (reproducible or index in maxima):
            raise ValueError(
                f"value_and_grad: {name} is sharded over {splits[index]}, but must be whole "
                f"{'with reproducible=True' if reproducible else 'as the state of an fp8 layer'}. "
                "Give it the spec P()."
            )


def _without_nans(grad: jax.Array, empty: jax.Array) -> jax.Array:
    # Finite values stay: through collectives in the loss they may belong to other ranks' samples.
    return jnp.where(empty & ~jnp.isfinite(grad), 0, grad)


def _reduce(
    loss: jax.Array,
    count: jax.Array | None,
    grads: list[jax.Array],
    names: Axes,
    whole_over: list[Axes],
    wire: Any,
) -> list[jax.Array]:
    """The loss, then each gradient averaged over the axes that `whole_over` lists for it."""
    # Total over total is taken as mean over mean, where 16-bit gradients do not overflow.
    if wire is None:
        loss, count, *grads = over_own_axes(mean, [loss, count, *grads], [names] * 2 + whole_over)
        return _divide([loss, *grads], count)
    # Divided first, because the gradient of a sum over many tokens may not fit the narrow type.
    loss, count = mean((loss, count), names)
    loss, *grads = _divide([loss, *grads], count)
    return [loss, *over_own_axes(functools.partial(mean, wire=wire), grads, whole_over)]


def _divide(leaves: list[jax.Array], count: jax.Array | None) -> list[jax.Array]:
    if count is None:
        return leaves
    # Dividing by infinity gives the zero that is promised, also where weights have cancelled.
    divisor = jnp.where(count == 0, jnp.inf, count)
    quotients = [widened(leaf) / divisor.astype(widened(leaf).dtype) for leaf in leaves]
    return [each.astype(leaf.dtype) for each, leaf in zip(quotients, leaves, strict=True)]
