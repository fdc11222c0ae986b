"""The public wrapper: its arguments, its members, and which implementation a model gets."""

import contextlib
import functools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax

from rsdist.compat import world
from rsdist.compat.process_group import ProcessGroup, unwrap

DEFAULT_BUCKET_MB = 25


@dataclass(frozen=True)
class Settings:
    """The wrapper's arguments, checked."""

    device_ids: list[Any] | None
    output_device: Any
    broadcast_buffers: bool
    bucket_cap_mb: float
    find_unused_parameters: bool
    check_reduction: bool
    gradient_as_bucket_view: bool
    static_graph: bool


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

    Attributes:
        module: The model. Assign the updated one here if it is immutable.
        process_group: The group; for a torch module, as torch's kind of group.
        training: What `train` or `eval` last set.

    Raises:
        NotInitializedError: There is no group.
        MismatchError: The ranks' models differ. It names the parameter.
    """

    module: Any
    process_group: Any
    device_ids: Any
    training: bool
    require_backward_grad_sync: bool

    def __new__(cls, module: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls._wrap is DistributedDataParallel._wrap:
            asked: type = cls
            return super().__new__(_specialised(asked, _implementation(module)))
        return super().__new__(cls)

    def __init__(
        self,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *,
        broadcast_buffers: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = DEFAULT_BUCKET_MB,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        settings = Settings(
            device_ids=_listed(device_ids),
            output_device=output_device,
            broadcast_buffers=bool(broadcast_buffers),
            bucket_cap_mb=_checked_cap(bucket_cap_mb),
            find_unused_parameters=find_unused_parameters,
            check_reduction=check_reduction,
            gradient_as_bucket_view=gradient_as_bucket_view,
            static_graph=static_graph,
        )
        self._wrap(module, _checked_group(process_group), settings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on this rank's arguments."""
        raise NotImplementedError

    def distributed_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calling the wrapper, by RusTorch's name."""
        return self(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """Each parameter once, with a dotted name that starts with `module.`."""
        raise NotImplementedError

    def parameters(self) -> Iterator[Any]:
        """Each parameter once."""
        return (parameter for _, parameter in self.named_parameters())

    def train(self, mode: bool = True) -> Self:
        """Puts the model in training mode, or with False in evaluation mode."""
        raise NotImplementedError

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
        """
        raise TypeError(
            f"value_and_grad is for JAX models, and this is a {type(self.module).__name__}. "
            "Fill each parameter's `.grad`, as with `loss.backward()`."
        )

    def sync_gradients(self, grads: Any = None) -> Any:
        """Averages gradients over the ranks, unless synchronisation is off.

        Args:
            grads: For a JAX model, this rank's gradients. Other models keep theirs in `.grad`.

        Returns:
            For a JAX model, the averaged gradients.
        """
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Forgets the gradients that have accumulated."""
        raise NotImplementedError

    def set_gradient_sync(self, enabled: bool) -> None:
        """LaunchOrder the averaging on or off. Off is like being inside `no_sync`."""
        self.require_backward_grad_sync = bool(enabled)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside this block gradients accumulate on each rank. The next averaging includes them."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def __repr__(self) -> str:
        return (
            f"DistributedDataParallel({type(self.module).__name__}, "
            f"device_ids={self.device_ids}, process_group={self.process_group!r})"
        )

    def _wrap(self, module: Any, group: ProcessGroup, settings: Settings) -> None:
        raise NotImplementedError


def wrap_simple(module: Any, device_ids: Any = None) -> DistributedDataParallel:
    """`DistributedDataParallel` on the default group, with the default settings."""
    return DistributedDataParallel(module, device_ids)


def _implementation(module: Any) -> type:
    """Imports late: the implementations import this module, and some need optional packages."""
    if (torch := sys.modules.get("torch")) and isinstance(module, torch.nn.Module):
        from rsdist.torch.ddp import TorchDDP

        return TorchDDP
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(module, nnx.Module):
        from rsdist.compat.ddp.nnx_models import NnxDDP

        return NnxDDP
    from rsdist.compat.ddp.objects import ObjectDDP
    from rsdist.compat.ddp.pytrees import PytreeDDP

    is_object = jax.tree_util.all_leaves([module]) and hasattr(module, "parameters")
    return ObjectDDP if is_object else PytreeDDP


@functools.cache
def _specialised(asked: type, implementation: type) -> Any:
    """A user's subclass keeps its own methods, above those for its kind of model."""
    if asked is DistributedDataParallel:
        return implementation
    return type(asked.__name__, (asked, implementation), {"__module__": asked.__module__})


def _listed(device_ids: Any) -> list[Any] | None:
    if device_ids is None:
        return None
    several = isinstance(device_ids, Iterable) and not isinstance(device_ids, str)
    return list(device_ids) if several else [device_ids]


def _checked_cap(megabytes: Any) -> float:
    if megabytes is None:
        return DEFAULT_BUCKET_MB
    if not isinstance(megabytes, numbers.Real):
        raise TypeError(f"bucket_cap_mb must be a number of MiB, not {megabytes!r}.")
    if not 0 < float(megabytes) < math.inf:
        raise ValueError(f"bucket_cap_mb must be above zero and finite, not {megabytes}.")
    return float(megabytes)


def _checked_group(group: Any) -> ProcessGroup:
    if group is None:
        return world.default_group("DistributedDataParallel")
    if isinstance(group := unwrap(group), ProcessGroup):
        return group
    if isinstance(group, int) and group == world.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in process_group. Wrap the model on its members only.")
    raise TypeError(f"process_group must be one of rsdist's process groups, not {group!r}.")
