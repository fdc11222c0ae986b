"""What `DistributedDataParallel` needs to know of a kind of model."""

from collections.abc import Callable
from typing import Any, Protocol


class Model(Protocol):
    """Making one checks that the ranks' models match, and copies rank 0's values to all."""

    module: Any

    def named_parameters(self) -> dict[str, Any]: ...

    def set_mode(self, training: bool) -> None: ...


class Adapter(Model, Protocol):
    def place_batch(self, arguments: Any) -> Any:
        """Moves the arrays among the arguments to `device_ids`."""

    def sync_gradients(self, grads: Any, averaging: bool) -> Any:
        """`averaging` is false under `no_sync`."""

    def zero_grad(self) -> None: ...


class JaxModel(Model, Protocol):
    """The part of a `JaxAdapter` that depends on the model's library."""

    def is_stateful(self, value: Any) -> bool:
        """Whether an argument must keep its identity, though it may be a pytree."""

    def check_argument(self, model: Any) -> None:
        """Raises unless a loss function may be differentiated at `model`."""

    def warn_if_outdated(self) -> None:
        """Called with gradients that the user computed, perhaps of the unwrapped model."""

    def differentiate(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]: ...

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles a function whose first argument is static."""

    def share_buffers(self) -> None:
        """Gives `module` the buffers of rank 0."""

    def share_new_buffers(self, model: Any, aux: Any) -> Any:
        """Replaces the buffers that a step has updated by rank 0's, and returns `aux`."""

    def gradient_template(self) -> Any:
        """A tree of the parameters, in the structure of their gradients."""
