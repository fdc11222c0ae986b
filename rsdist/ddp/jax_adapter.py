"""The adapter for JAX models: compiling the gradient, accumulating, averaging."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from rsdist.ddp.placement import ARRAYS, Placement
from rsdist.ddp.pytree_model import PytreeModel
from rsdist.ddp.reducer import Reducer
from rsdist.engine import operands
from rsdist.engine.packed_tree import PackedTree
from rsdist.leaves import Kind, is_float, may_be_tied, outline, read, refuse_unknown
from rsdist.training.averaging import accumulated

if TYPE_CHECKING:
    from rsdist.ddp.nnx_model import NnxModel

_LOSS = "the loss"
_NAME = "DistributedDataParallel"
_LOSSES_KEPT = 32


class JaxAdapter:
    """Each rank computes its gradients alone; the group then averages them between programs."""

    def __init__(
        self, model: "PytreeModel | NnxModel", reducer: Reducer, placement: Placement
    ) -> None:
        self._model, self._reducer, self._placement = model, reducer, placement
        self._totals: dict[str, tuple[Any, Any]] = {}  # Each with the dtype of its terms.
        self._compiled = functools.lru_cache(_LOSSES_KEPT)(self._compile)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Released pickles hold the totals without their dtypes.
        stored = state.pop("_accumulated", {})
        self._totals = {name: (x, getattr(x, "dtype", None)) for name, x in stored.items()}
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
        return self._placement.batch(arguments, self._model.is_stateful)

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
        self._totals = {}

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
            return isinstance(leaf, ARRAYS) or self._model.is_stateful(leaf)

        @functools.partial(self._model.jit, static_argnums=0)
        def traced(static: Any, arrays: list[Any]) -> Any:
            structure, constants = static
            rest = iter(arrays)
            leaves = [next(rest) if entry is None else entry[1] for entry in constants]
            model, arguments = structure.unflatten(leaves)
            args, kwargs = self._placement.batch(arguments, self._model.is_stateful, compiled=True)
            return local(model, *args, **kwargs)

        def run(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            leaves, structure = jax.tree.flatten((model, (args, kwargs)), self._model.is_stateful)
            # With its type, since 1, 1.0 and True are equal.
            constants = tuple(None if is_traced(leaf) else (type(leaf), leaf) for leaf in leaves)
            return traced((structure, constants), [leaf for leaf in leaves if is_traced(leaf)])

        return run

    def _synchronize(
        self, leaves: dict[str, Any], structure: Any, loss: Any, averaging: bool
    ) -> tuple[Any, Any]:
        """The loss and the tree of gradients: averaged, or this call's own under `no_sync`."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves.values()):
            raise TypeError(
                "DistributedDataParallel communicates between compiled programs. Call it outside "
                "jit, pmap and grad; inside a map, use rsdist.value_and_grad(loss_fn, axis_name)."
            )
        grads = {name: x for name, x in leaves.items() if x is None or _is_gradient(x, name)}
        maxima = _names(structure)[1]
        if lacking := self._totals.keys() - grads.keys():
            raise ValueError(
                f"These gradients lack {min(lacking)}, which has accumulated under no_sync. Pass "
                "trees of one structure, or call zero_grad() to start afresh."
            )
        for name, grad in grads.items() if self._totals or not averaging else ():
            if (grad := grad[...] if isinstance(grad, jax.Ref) else grad) is not None:
                total = accumulated(self._totals.get(name, [None])[0], grad, name in maxima)
                self._totals[name] = total, getattr(grad, "dtype", None)
        if not averaging:
            return loss, structure.unflatten(leaves.values())
        grads |= {name: _narrowed(*self._totals.pop(name)) for name in list(self._totals)}
        leaves.update(dict.fromkeys(grads))
        grads[_LOSS] = loss
        means = self._reducer.mean(grads, self._zeros, maxima)
        return means.get(_LOSS), structure.unflatten([means.get(n, leaves[n]) for n in leaves])

    def _zeros(self, name: str) -> Any:
        if (parameter := _name(self._model.gradient_template())[0].get(name)) is None:
            raise ValueError(f"The gradient {name} is None, and the model has no such parameter.")
        return jnp.zeros_like(parameter)


def _is_gradient(leaf: Any, name: str) -> bool:
    """Whether it is a float or complex number or array, of any library."""
    if not isinstance(leaf, jax.Array | jax.Ref):
        if not operands.host_kind(leaf.__class__):
            refuse_unknown(leaf, f"{_NAME}: {name}")
            return False
        PackedTree(leaf, f"{_NAME}: {name}")  # Refuses what cannot be sent.
    return is_float(leaf)


def _narrowed(total: Any, dtype: Any) -> Any:
    if dtype is None or total.dtype == dtype:
        return total
    return total.to(dtype) if hasattr(total, "detach") else total.astype(dtype)


def _name(grads: Any) -> tuple[dict[str, Any], Any]:
    leaves, structure = jax.tree.flatten(grads, lambda node: node is None)
    outlined = outline(structure)
    if Kind.INDICES in outlined.kinds or (outlined.variables and may_be_tied(leaves)):
        read(grads, f"{_NAME}: grads", whole=False)
    return dict(zip(_names(structure)[0], leaves, strict=True)), structure


@functools.lru_cache(64)
def _names(structure: Any) -> tuple[list[str], set[str]]:
    """Those of all leaves, and those of the fp8 maxima."""
    names = outline(structure).names("grads")
    return names, set(outline(structure).of(Kind.MAXIMUM).select(names))
