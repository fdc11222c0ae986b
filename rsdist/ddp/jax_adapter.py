"""The adapter for JAX models: compiling the gradient, accumulating, averaging."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsdist.ddp.adapter import JaxModel
from rsdist.ddp.placement import Placement, batch_length, is_array, map_arrays
from rsdist.ddp.reducer import Reducer
from rsdist.engine import operands
from rsdist.training.leaves import named_leaves

_LOSS = "the loss"
_LOSSES_KEPT = 32


class JaxAdapter:
    """Each rank computes its gradients alone; the group then averages them between programs."""

    def __init__(self, model: JaxModel, reducer: Reducer, placement: Placement) -> None:
        self._model, self._reducer, self._placement = model, reducer, placement
        self._accumulated: dict[str, Any] = {}
        self._compiled = functools.lru_cache(_LOSSES_KEPT)(self._compile)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _compiled=functools.lru_cache(_LOSSES_KEPT)(self._compile))

    @property
    def module(self) -> Any:
        return self._model.module

    @module.setter
    def module(self, module: Any) -> None:
        self._model.module = module

    def named_parameters(self) -> dict[str, Any]:
        return self._model.named_parameters()

    def set_mode(self, training: bool) -> None:
        self._model.set_mode(training)

    def place_batch(self, arguments: Any) -> Any:
        if self._placement.whole is None:
            return arguments
        return map_arrays(self._placement.batch, arguments, is_array, self._model.is_stateful)

    def value_and_grad(
        self, loss_fn: Callable[..., Any], has_aux: bool, jit: bool
    ) -> Callable[[Any, Any, bool], Any]:
        local = (self._compiled if jit else self._local_gradient)(loss_fn, has_aux)

        def step(model: Any, arguments: Any, averaging: bool) -> Any:
            self._model.check_argument(model)
            args, kwargs = self.place_batch(arguments)
            value, grads = local(model, *args, **kwargs)
            loss, aux = value if has_aux else (value, None)
            named, structure = _name(grads)
            del grads  # So that each bucket is freed once it is averaged.
            loss, grads = self._synchronize(named, structure, loss, averaging)
            if averaging and self._reducer.settings.broadcast_buffers:
                aux = self._model.share_new_buffers(model, aux)
            return ((loss, aux) if has_aux else loss), grads

        return step

    def sync_gradients(self, grads: Any, averaging: bool) -> Any:
        if grads is None:
            raise TypeError(
                "A JAX model holds no gradients. Write `grads = ddp.sync_gradients(grads)`."
            )
        self._model.warn_if_outdated()
        _, grads = self._synchronize(*_name(grads), None, averaging)
        if averaging and self._reducer.settings.broadcast_buffers:
            self._model.share_buffers()
        return grads

    def zero_grad(self) -> None:
        self._accumulated = {}

    def _local_gradient(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            output = loss_fn(*args, **kwargs)
            if has_aux and jnp.isscalar(output):
                raise TypeError(
                    "loss_fn returned only a loss. Drop has_aux, or return (loss, aux)."
                )
            if not has_aux and isinstance(output, tuple | list):
                raise TypeError("loss_fn returned more than a loss. For (loss, aux), set has_aux.")
            return output

        return self._model.differentiate(checked, has_aux)

    def _compile(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        local = self._local_gradient(loss_fn, has_aux)

        def is_traced(leaf: Any) -> bool:
            return is_array(leaf) or self._model.is_stateful(leaf)

        @self._model.jit
        def traced(static: Any, arrays: list[Any]) -> Any:
            structure, constants = static
            rest = iter(arrays)
            leaves = [next(rest) if entry is None else entry[1] for entry in constants]
            model, arguments = structure.unflatten(leaves)
            args, kwargs = map_arrays(
                self._split_rows, arguments, is_array, self._model.is_stateful
            )
            return local(model, *args, **kwargs)

        def run(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            leaves, structure = jax.tree.flatten((model, (args, kwargs)), self._model.is_stateful)
            # With its type, since 1, 1.0 and True are equal.
            constants = tuple(None if is_traced(leaf) else (type(leaf), leaf) for leaf in leaves)
            return traced((structure, constants), [leaf for leaf in leaves if is_traced(leaf)])

        return run

    def _split_rows(self, arrays: list[Any]) -> list[Any]:
        """Inside a program, a batch can be split even if it does not divide."""
        if (by_rows := self._placement.by_rows) is None:
            return arrays
        rows = batch_length(arrays)
        split = jax.lax.with_sharding_constraint
        return [split(x, by_rows) if x.shape[:1] == (rows,) else x for x in arrays]

    def _synchronize(
        self, leaves: dict[str, Any], structure: Any, loss: Any, averaging: bool
    ) -> tuple[Any, Any]:
        """The loss and the tree of gradients: averaged, or this call's own under `no_sync`."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves.values()):
            raise TypeError(
                "DistributedDataParallel communicates between compiled programs. Call it outside "
                "jit, pmap and grad; inside a map, use rsdist.value_and_grad(loss_fn, axis_name)."
            )
        grads = {name: leaf for name, leaf in leaves.items() if leaf is None or _is_gradient(leaf)}
        self._add_accumulated(grads)
        if not averaging:
            self._accumulated = {n: _snapshot(g) for n, g in grads.items() if g is not None}
            return loss, structure.unflatten(leaves.values())
        self.zero_grad()
        leaves.update(dict.fromkeys(grads))
        grads[_LOSS] = loss
        means = self._reducer.mean(grads, self._zeros)
        return means.get(_LOSS), structure.unflatten([means.get(n, leaves[n]) for n in leaves])

    def _add_accumulated(self, grads: dict[str, Any]) -> None:
        if lacking := self._accumulated.keys() - grads.keys():
            raise ValueError(
                f"These gradients lack {min(lacking)}, which has accumulated under no_sync. Pass "
                "trees of one structure, or call zero_grad() to start afresh."
            )
        for name, earlier in self._accumulated.items():
            grads[name] = earlier if grads[name] is None else earlier + _value(grads[name])

    def _zeros(self, name: str) -> Any:
        if (parameter := _name(self._model.gradient_template())[0].get(name)) is None:
            raise ValueError(f"The gradient {name} is None, and the model has no such parameter.")
        return jnp.zeros_like(parameter)


def _is_gradient(leaf: Any) -> bool:
    """Whether it is a float or complex number or array, of any library."""
    if not (is_array(leaf) or isinstance(leaf, jax.Ref)):
        if not operands.host_kind(leaf.__class__):
            return False
        leaf = operands.wrap(leaf)
    return jax.dtypes.issubdtype(leaf.dtype, jnp.inexact)


def _value(grad: Any) -> Any:
    return grad[...] if isinstance(grad, jax.Ref) else grad


def _snapshot(grad: Any) -> Any:
    """The caller is free to reuse a mutable array, whose memory `jnp.asarray` alone may share."""
    if isinstance(grad, np.ndarray | np.generic):
        return jnp.asarray(grad.copy())
    return grad.detach().clone() if hasattr(grad, "detach") else _value(grad)


def _name(grads: Any) -> tuple[dict[str, Any], Any]:
    leaves, structure = jax.tree.flatten(grads, lambda node: node is None)
    return dict(zip(_names(structure), leaves, strict=True)), structure


@functools.lru_cache(64)
def _names(structure: Any) -> list[str]:
    numbered = structure.unflatten(range(structure.num_leaves))
    return [name for name, _ in named_leaves(numbered, "grads")]
