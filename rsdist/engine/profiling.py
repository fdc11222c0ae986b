"""Shows eager operations in torch's and JAX's profilers, as `rsdist:NAME` with their shapes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax

from rsdist.engine.work import Work, when_ended

_jax_is_on = jax.profiler.TraceAnnotation.is_enabled
_module, _TORCH = sys.modules.get, "torch.autograd.profiler"
_WITHOUT_TORCH = SimpleNamespace(_is_profiler_enabled=False)


def is_on() -> bool:
    """Every operation asks, so this must cost next to nothing."""
    return _jax_is_on() or _module(_TORCH, _WITHOUT_TORCH)._is_profiler_enabled


def record(what: str, inputs: Any, start: Callable[[], Any]) -> Any:
    """Returns `start()`. The event lasts for that call, or in torch until its `Work` ends."""
    name, arrays = f"rsdist:{what}", [x for x in jax.tree.leaves(inputs) if hasattr(x, "shape")]
    # JAX's profiler sees the rest of a queued collective on the thread that runs it.
    with annotation(what, arrays):
        if not _module(_TORCH, _WITHOUT_TORCH)._is_profiler_enabled:
            return start()
        torch = sys.modules["torch"]
        tensors = [x if torch.is_tensor(x) else torch.empty(x.shape, device="meta") for x in arrays]
        event, result = torch.autograd._record_function_with_args_enter(name, *tensors), None
        try:
            return (result := start())
        finally:
            if isinstance(result, Work) and not result.is_completed():
                # An event can end on another thread only through a future.
                ended = torch.futures.Future()
                torch.ops.profiler._call_end_callbacks_on_jit_fut(event, ended)
                when_ended(result, lambda: ended.set_result(None))
            else:
                torch.autograd._record_function_with_args_exit(event)


@contextlib.contextmanager
def annotation(what: str, inputs: Any) -> Iterator[None]:
    """An event in JAX's profiler alone, which follows every thread."""
    arrays = [x for x in jax.tree.leaves(inputs) if hasattr(x, "shape")]
    # Commas separate the arguments of an event.
    shapes = " ".join(f"{x.dtype}[{'x'.join(map(str, x.shape))}]" for x in arrays)
    with jax.profiler.TraceAnnotation(f"rsdist:{what}", shapes=shapes):
        yield
