"""What the wrappers share that average when asked to: those for JAX models and for objects."""

from collections.abc import Callable
from typing import Any, Self

import jax

from rsdist.compat.ddp.averaging import Averager
from rsdist.compat.ddp.base import DistributedDataParallel, Settings
from rsdist.compat.ddp.placement import Placement
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine.operations import fixed_size


class ExplicitDDP(DistributedDataParallel):
    def _wrap(self, module: Any, group: ProcessGroup, settings: Settings) -> None:
        vars(self).update(vars(settings))
        self.module, self.process_group, self._settings = module, group, settings
        self.training = getattr(module, "training", True)
        self.require_backward_grad_sync = True
        self._placement = Placement(settings.device_ids, settings.output_device)
        self._averager = Averager(group, settings)
        self._copy_from_first_rank()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = self.module if callable(self.module) else getattr(self.module, "forward", None)
        if run is None:
            raise TypeError(
                f"The model is a {type(self.module).__name__}, which cannot be called. "
                "Pass `ddp.module` to the function that applies it."
            )
        args, kwargs = self._place_arguments((args, kwargs))
        return self._placement.output(run(*args, **kwargs))

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, not {mode!r}.")
        self._set_mode(mode)
        self.training = mode
        return self

    def _copy_from_first_rank(self) -> None:
        raise NotImplementedError

    def _set_mode(self, training: bool) -> None:
        raise NotImplementedError

    def _is_stateful(self, value: Any) -> bool:
        """Whether an argument must keep its identity, though it may be a pytree."""
        return False

    def _is_batch(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def _place_arguments(self, arguments: Any) -> Any:
        if not self.device_ids:
            return arguments
        return self._map_batch(self._placement.batch, arguments)

    def _map_batch(self, change: Callable[[list[Any]], list[Any]], arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments, self._is_stateful)
        changed = iter(change([leaf for leaf in leaves if self._is_batch(leaf)]))
        return jax.tree.unflatten(
            structure, [next(changed) if self._is_batch(x) else x for x in leaves]
        )

    def _first_ranks(self, arrays: list[Any]) -> list[Any]:
        return fixed_size.broadcast(self.process_group._comm, arrays, 0, False) if arrays else []
