"""Refuses a gradient that would be wrong because of how the arguments lie on the ranks."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from rsdist import _jax_private
from rsdist.collectives.axes import as_tuple, checks_vma, other_manual_axes, varying_axes
from rsdist.training.leaves import leading_length, named_leaves
from rsdist.training.partition_specs import Axes, dimensions

COLLECTIVES = ("psum", "all_gather", "reduce_scatter", "all_to_all", "ppermute", "rsdist_")


def refuse_varying(params: Any, names: Axes, caller: str, fixes: str) -> None:
    """Refuses a parameter whose type varies over `names`, where no argument says why."""
    for name, leaf in named_leaves(params, "params"):
        if over := _split_over(leaf, names):
            raise ValueError(
                f"{caller}: {name} already varies over {over}, so it is a shard, or a copy that is "
                f"stored with a device axis. {fixes}"
            )


def warn_if_unsplit(loss_fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Warns of an argument beside the batch that seems to have a row for each sample."""
    rows = leading_length(args[0], "value_and_grad")
    others = {f"argument {index}": value for index, value in enumerate(args[1:], 3)} | kwargs
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        given = inspect.signature(loss_fn).bind(None, *args, **kwargs).arguments
        others = dict([*given.items()][2:]) or others
    for root, value in others.items():
        for name, leaf in named_leaves(value, root):
            if getattr(leaf, "shape", ())[:1] == (rows,):
                return warnings.warn(
                    f"value_and_grad: {name} has {rows} rows, as the batch does, but each "
                    "microbatch gets all of them. If they are samples, put them in the batch, as "
                    "in loss_fn(params, (x, y)). If not, bind it with functools.partial.",
                    stacklevel=3,
                )


def check_loss_type(loss: jax.Array, params: Any, names: Axes) -> None:
    """With `check_vma`, JAX adds up the gradients over another axis if the loss varies on it."""
    if others := _split_over(loss, other_manual_axes(names)):
        splits = [tuple(varying_axes(leaf)) for leaf in jax.tree.leaves(params)]
        _refuse_whole(params, splits, names, others, "the loss varies")


def check_other_axes(
    loss: Callable[[Any], jax.Array], params: Any, names: Axes, splits: list[Axes]
) -> None:
    """Without `check_vma`, JAX neither sums over the map's other axes, nor types what is split."""
    others = other_manual_axes(names)
    leaves = named_leaves(params, "params")
    if not others or not leaves or checks_vma(others):
        return
    used: set[Hashable] = set()

    def read_backward_pass(params: Any) -> None:
        value, pull_back = jax.vjp(loss, params)
        used.update(axes_used(jax.make_jaxpr(pull_back)(jnp.ones_like(value))))

    jax.eval_shape(read_backward_pass, params)
    if crossed := tuple(name for name in others if name in used):
        index = next((i for i, axes in enumerate(splits) if set(axes) & set(crossed)), 0)
        raise ValueError(
            f"value_and_grad: the gradient of {leaves[index][0]} depends on a collective over "
            f"{crossed}, and with check_vma off JAX adds up the losses of those ranks. Turn "
            f"check_vma on, or pass axis_name={names + crossed} and sharded=specs."
        )
    specs = [spec for _, spec in _jax_private.shard_map_arguments()]
    split = {
        name for spec in specs if isinstance(spec, jax.P) for name in sum(dimensions(spec), ())
    }
    others = tuple(name for name in others if name in split)
    _refuse_whole(params, splits, names, others, "an argument of the map is split")


def _refuse_whole(params: Any, splits: list[Axes], names: Axes, others: Axes, why: str) -> None:
    for (name, _), axes in zip(named_leaves(params, "params"), splits, strict=True):
        if whole := tuple(other for other in others if other not in axes):
            raise ValueError(
                f"value_and_grad: {why} over {whole}, which axis_name lacks, so the gradient of "
                f"{name} would not be the mean. Pass axis_name={names + whole}, and sharded=specs "
                "if parameters are split."
            )


def _split_over(leaf: Any, names: Axes) -> Axes:
    return tuple(a for a in names if a in varying_axes(leaf) and jax.lax.axis_size(a) > 1)


def axes_used(program: Any, kinds: tuple[str, ...] = COLLECTIVES) -> Iterator[Hashable]:
    """The axes of the steps whose primitives' names start with one of `kinds`."""
    for step in getattr(program, "jaxpr", program).eqns:
        if step.primitive.name.startswith(kinds):
            yield from as_tuple(step.params.get("axis_name", step.params.get("axes")))
        for inner in jaxprs_in_params(step.params):
            yield from axes_used(inner, kinds)
