"""Keeps the user's JAX settings away from the arrays and programs with which rsdist moves data."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# Each is the name of a setting and of its context manager, and the value that rsdist needs.
_NEEDED: dict[str, Any] = {
    "enable_x64": True,
    "disable_jit": False,
    "debug_nans": False,
    "debug_infs": False,
    "debug_key_reuse": False,
    "no_tracing": False,
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
    "transfer_guard_host_to_device": "allow",
    "transfer_guard_device_to_device": "allow",
    "transfer_guard_device_to_host": "allow",
}
_MANAGERS = [(f"jax_{name}", getattr(jax, name), value) for name, value in _NEEDED.items()]


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """64-bit types stay so, NaNs are data like any other, and programs compile. Per thread."""
    with contextlib.ExitStack() as stack:
        for option, setting, needed in _MANAGERS:
            if getattr(jax.config, option) not in (needed, None):
                stack.enter_context(setting(needed))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield
