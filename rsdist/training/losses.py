"""Calls the user's loss function, and refuses what it does that would be lost."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rsdist.collectives.axes import checks_vma, other_manual_axes
from rsdist.leaves import Leaves, Split, loaded, on_merge
from rsdist.training.leaves import widened
from rsdist.training.partition_specs import Axes, averaged_over


def call_loss(
    loss_fn: Callable[[Any], Any],
    floats: Split,
    params: list[Any],
    whole_over: list[Axes],
    names: Axes,
    has_aux: bool,
    weighted: bool,
) -> tuple[jax.Array, jax.Array, Any]:
    """The loss, the count and `aux`, at the tree of `floats` with `params` in it."""
    copies: list[tuple[Any, Any, list[Any]]] = []

    def watch(tree: Any) -> None:
        if kept := loaded("flax.nnx", "Param", "Cache", "Intermediate", "Perturbation"):
            found = Leaves(tree).variables
            copies.extend((at, x, jax.tree.leaves(x)) for at, x in found if not isinstance(x, kept))

    def run() -> Any:
        on_merge.set(watch)
        averaged_over.set(dict(zip(map(id, params), whole_over, strict=True)))
        return loss_fn(_unconstrained(floats.merge(params)))

    try:
        output = contextvars.copy_context().run(run)
    except TypeError as error:
        # JAX has no class of its own for this error.
        if "varying" not in str(error) or not checks_vma(names):
            raise
        others = other_manual_axes(names)
        unsummed = (
            f" If they differ over {others}, look first for a partial sum that lacks its "
            "rsdist.all_reduce: the fixes that follow would only hide that."
        )
        raise TypeError(
            "value_and_grad: in the loss, a loop's carry and its result, or two branches, vary "
            f"over different axes.{unsummed if others else ''} The parameters and the batch vary "
            f"over {names}, and a constant does not. Wrap such a value in "
            f"jax.lax.pcast(x, {names}, to='varying'); Linen's RNN takes it as initial_carry. Or "
            f"pass check_vma=False to shard_map. JAX says: {error}"
        ) from error
    loss, count, aux = _unpack(output, has_aux, weighted)
    _refuse_lost_changes(copies, aux)
    return loss, count, aux


def _unconstrained(params: Any) -> Any:
    """Linen's boxes without the constraints that they put on their values, which a map refuses."""
    box, mesh = loaded("flax.core.meta", "Partitioned"), jax.sharding.get_abstract_mesh()
    if not (box and mesh.manual_axes):
        return params
    free = {*mesh.auto_axes, *mesh.explicit_axes}

    def loosen(node: Any) -> Any:
        if type(node) not in box:
            return node
        return node.replace(names=tuple(x if x in free else None for x in node.names), mesh=None)

    nodes, structure = jax.tree.flatten(params, lambda node: isinstance(node, box))
    is_boxed = {*map(type, nodes)} & {*box}
    return jax.tree.unflatten(structure, map(loosen, nodes)) if is_boxed else params


def _refuse_lost_changes(copies: list[tuple[Any, Any, list[Any]]], aux: Any) -> None:
    for path, variable, before in copies:
        if [*map(id, after := jax.tree.leaves(variable))] == [*map(id, before)]:
            continue
        returned = Leaves(aux)
        kinds, values = {type(x) for _, x in returned.variables}, {*map(id, returned.values)}
        if type(variable) not in kinds and not values.issuperset(map(id, after)):
            raise ValueError(
                f"value_and_grad: the loss changes params{jax.tree_util.keystr(path)} in its copy "
                "of the model, so that every step would start from the old value, and drop the "
                "same units. Return the model as aux, and copy that state back with nnx.update."
            )


def _unpack(output: Any, has_aux: bool, weighted: bool) -> tuple[jax.Array, jax.Array, Any]:
    expected = "(loss_sum, count)" if weighted else "loss"
    expected = f"({expected}, aux)" if has_aux else expected

    def refuse() -> TypeError:
        flags = "" if weighted else " If it returns a sum and a count, pass weighted=True."
        flags += "" if has_aux else " For other values beside the loss, pass has_aux=True."
        shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", ()), output)
        return TypeError(
            f"With has_aux={has_aux} and weighted={weighted}, loss_fn must return {expected}. The "
            f"{'sum and the count are scalars' if weighted else 'loss is a scalar'}, but it "
            f"returned the shapes {shapes}.{flags if isinstance(output, tuple | list) else ''}"
        )

    def pair(value: Any) -> Any:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise refuse()
        return value

    value, aux = pair(output) if has_aux else (output, None)
    loss, count = pair(value) if weighted else (value, 1)
    if not (jnp.isscalar(loss) and jnp.isscalar(count)):
        raise refuse()
    return jnp.asarray(loss), widened(lax.stop_gradient(count)), aux
