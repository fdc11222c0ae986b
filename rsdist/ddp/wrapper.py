"""The public wrapper: its arguments, its members, and which adapter a model gets."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from rsdist.ddp.jax_adapter import JaxAdapter
from rsdist.ddp.object_adapter import ObjectAdapter
from rsdist.ddp.placement import Placement
from rsdist.ddp.pytree_model import PytreeModel
from rsdist.ddp.reducer import Reducer
from rsdist.ddp.settings import DEFAULT_BUCKET_MB, Settings, checked_cap, listed
from rsdist.engine import Group, default

load_torch_class: Any = None
"""Returns the subclass for torch modules. `rsdist.compat` sets it, as that is in a higher layer."""


class DistributedDataParallel:
    """Keeps a model equal on all ranks, by averaging its gradients.

    Wrapping checks that the ranks' models match, then copies rank 0's values to all. JAX arrays
    cannot be overwritten, so with an Equinox module or a pytree, continue from `ddp.module`.

    Args:
        module: A `torch.nn.Module`, a Flax NNX or Equinox module, a pytree of parameters, or any
            object with `forward` and a `parameters()` whose items have `.data` and `.grad`.
        device_ids: This process's devices: one for a torch module; one or several for a JAX
            model, which splits each batch over them.
        output_device: Where `forward` puts its results.
        broadcast_buffers: Whether buffers, such as batch statistics, follow rank 0's.
        process_group: The default is the default group.
        bucket_cap_mb: How many MiB of gradients travel in one collective, at most. A larger
            gradient travels alone.
        find_unused_parameters: Whether a gradient may be missing on some ranks, where it then
            counts as zero.
        check_reduction: Verify after each averaging that all ranks hold the same gradients.
        gradient_as_bucket_view: Make each `.grad` a view of its bucket, which saves a copy. JAX
            arrays have no views, so nothing changes for them.
        static_graph: Promises that the same parameters get gradients at every step, so that the
            ranks need find that out only once.
        dim: The axis of the batch. A JAX model on several devices needs 0.
        init_sync: With False, a torch module is neither checked nor copied from rank 0.
        **for_torch: The other arguments of torch's class, such as `mixed_precision`, for a torch
            module.

    Attributes:
        module: The model. Assign the updated one here if it is immutable.
        process_group: The group; for a torch module, as torch's kind of group.
        training: What `train` or `eval` last set.

    Raises:
        NotInitializedError: There is no group.
        MismatchError: The ranks' models differ. It names the parameter.
    """

    process_group: Any
    device_ids: Any
    output_device: Any
    training: bool
    require_backward_grad_sync: bool

    def __new__(cls, module: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (torch := sys.modules.get("torch")) and isinstance(module, torch.nn.Module):
            asked: type = cls
            return super().__new__(_as_torch_module(asked))
        return super().__new__(cls)

    def __init__(
        self,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *,
        broadcast_buffers: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = DEFAULT_BUCKET_MB,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        dim: int = 0,
        init_sync: bool = True,
        **for_torch: Any,
    ) -> None:
        settings = Settings(
            device_ids=listed(device_ids),
            output_device=output_device,
            broadcast_buffers=bool(broadcast_buffers),
            bucket_cap_mb=checked_cap(bucket_cap_mb),
            find_unused_parameters=find_unused_parameters,
            check_reduction=check_reduction,
            gradient_as_bucket_view=gradient_as_bucket_view,
            static_graph=static_graph,
            dim=dim,
            init_sync=init_sync,
            for_torch=for_torch,
        )
        if not (group := default.find(process_group, "DistributedDataParallel")):
            raise ValueError(
                "This rank is not in process_group. Wrap the model on its members only."
            )
        self._wrap(module, group, process_group or group.handle, settings)

    @property
    def module(self) -> Any:
        return self._adapter.module

    @module.setter
    def module(self, model: Any) -> None:
        self._adapter.module = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on this rank's arguments.

        Args:
            *args: Passed to the model.
            **kwargs: Likewise.

        Returns:
            The model's result, on `output_device`.

        Raises:
            TypeError: The model is a pytree, which cannot be called.
        """
        run = self.module if callable(self.module) else getattr(self.module, "forward", None)
        if run is None:
            raise TypeError(
                f"The model is a {type(self.module).__name__}, which cannot be called. "
                "Pass `ddp.module` to the function that applies it."
            )
        args, kwargs = self._adapter.place_batch((args, kwargs))
        return self._placement.output(run(*args, **kwargs))

    def distributed_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapper, by RusTorch's name.

        Args:
            *args: Passed to the model.
            **kwargs: Likewise.

        Returns:
            What `forward` returns.
        """
        return self(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """Each parameter once, with a dotted name that starts with `module.`."""
        named = self._adapter.named_parameters()
        return ((f"module.{name}".rstrip("."), parameter) for name, parameter in named.items())

    def parameters(self) -> Iterator[Any]:
        """Each parameter once."""
        return (parameter for _, parameter in self.named_parameters())

    def train(self, mode: bool = True) -> Self:
        """Puts the model in training mode.

        Args:
            mode: False for evaluation mode.

        Returns:
            The wrapper.
        """
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, not {mode!r}.")
        self._adapter.set_mode(mode)
        self.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def value_and_grad(
        self, loss_fn: Callable[..., Any], has_aux: bool = False, *, jit: bool = True
    ) -> Callable[..., Any]:
        """For a JAX model: the loss and its gradient, both averaged over the ranks.

        Args:
            loss_fn: `loss_fn(model, *args)` gives this rank's scalar loss.
            has_aux: Whether it returns `(loss, aux)`. `aux` stays this rank's own, except for
                batch statistics in it, which follow `broadcast_buffers`.
            jit: Whether to compile `loss_fn`. Its arguments other than arrays are then static.

        Returns:
            A function of the same arguments that gives `(loss, grads)` or `((loss, aux), grads)`.
            Call it outside `jax.jit`.

        Raises:
            TypeError: The model is not JAX's.
        """
        if not isinstance(adapter := getattr(self, "_adapter", None), JaxAdapter):
            raise TypeError(
                f"value_and_grad is for JAX models, and this is a {type(self.module).__name__}. "
                "Fill each parameter's `.grad`, as with `loss.backward()`."
            )
        step = adapter.value_and_grad(loss_fn, has_aux, jit)

        def loss_and_gradients(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            model = self.module if model is self else model
            return step(model, (args, kwargs), self.require_backward_grad_sync)

        return loss_and_gradients

    def sync_gradients(self, grads: Any = None) -> Any:
        """Averages gradients over the ranks, unless synchronisation is off.

        Args:
            grads: For a JAX model, this rank's gradients. Other models keep theirs in `.grad`.

        Returns:
            For a JAX model, the averaged gradients.

        Raises:
            MismatchError: The ranks' gradients differ in structure, or one is missing without
                `find_unused_parameters`.
            PeerLostError: A rank died or left.
        """
        return self._adapter.sync_gradients(grads, self.require_backward_grad_sync)

    def zero_grad(self) -> None:
        """Forgets the gradients that have accumulated."""
        self._adapter.zero_grad()

    def set_gradient_sync(self, enabled: bool) -> None:
        """Turns the averaging on or off.

        Args:
            enabled: False is like being inside `no_sync`.
        """
        self.require_backward_grad_sync = bool(enabled)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside this block gradients accumulate on each rank. The next averaging includes them."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        devices = [*(self.device_ids or ()), self.output_device]  # They cannot be copied.
        memo.update({id(device): device for device in devices if isinstance(device, jax.Device)})
        memo[id(self)] = twin = object.__new__(type(self))
        state: Any = copy.deepcopy(self.__getstate__(), memo)
        getattr(twin, "__setstate__", vars(twin).update)(state)
        return twin

    def __repr__(self) -> str:
        return (
            f"DistributedDataParallel({type(self.module).__name__}, "
            f"device_ids={self.device_ids}, process_group={self.process_group!r})"
        )

    def _wrap(self, module: Any, group: Group, handle: Any, settings: Settings) -> None:
        _refuse_what_needs_torch(settings)
        vars(self).update(vars(settings), process_group=handle)
        self.training = getattr(module, "training", True)
        self.require_backward_grad_sync = True
        self._placement = Placement(settings.device_ids, settings.output_device)
        self._adapter = _adapter_for(module, Reducer(group, settings), self._placement)


def _refuse_what_needs_torch(settings: Settings) -> None:
    if names := [*settings.for_torch, *["init_sync=False"] * (not settings.init_sync)]:
        raise TypeError(
            f"DistributedDataParallel takes {', '.join(names)} only with a torch module."
        )
    if settings.dim != 0 and len(settings.device_ids or ()) > 1:
        raise ValueError(f"dim is {settings.dim}, and device_ids split a batch along axis 0 only.")


def _adapter_for(module: Any, reducer: Reducer, placement: Placement) -> JaxAdapter | ObjectAdapter:
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(module, nnx.Module):
        from rsdist.ddp.nnx_model import NnxModel

        return JaxAdapter(NnxModel(module, reducer, placement), reducer, placement)
    if jax.tree_util.all_leaves([module]) and hasattr(module, "parameters"):
        adapter = ObjectAdapter(module, reducer, placement)
        adapter.copy_from_first_rank()
        return adapter
    return JaxAdapter(PytreeModel(module, reducer, placement), reducer, placement)


@functools.cache
def _as_torch_module(asked: type) -> Any:
    """torch's tools take only its own kind of wrapper, so a user's subclass must become one."""
    if issubclass(asked, for_torch := load_torch_class()):
        return asked
    if asked is DistributedDataParallel:
        return for_torch
    return type(asked.__name__, (asked, for_torch), {"__module__": asked.__module__})
