"""Finds GPUs without starting a JAX backend, which could then no longer span processes."""

import ctypes
import functools
import importlib.metadata
import os
from typing import NamedTuple


class Gpu(NamedTuple):
    """The MIG slices of one card have a `uuid` each, and the same `bus` address."""

    uuid: str
    bus: str


# For each of JAX's platforms: the driver's library, and its functions' prefix and ways to spell.
_DRIVERS = {
    "cuda": ("libcuda.so.1", "cu", "DeviceGetCount", "DeviceGetUuid_v2"),
    "rocm": ("libamdhip64.so", "hip", "GetDeviceCount", "DeviceGetUuid"),
}


@functools.cache
def found(platform: str) -> tuple[Gpu, ...]:
    """The GPUs that a platform's driver shows this process, in the driver's order."""
    library, prefix, *spellings = _DRIVERS[platform]
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return ()
    names = ("Init", "DeviceGet", "DeviceGetPCIBusId", *spellings)
    init, get, get_bus, get_count, get_uuid = (getattr(driver, prefix + name) for name in names)
    count, device = ctypes.c_int(), ctypes.c_int()
    uuid, bus = ctypes.create_string_buffer(16), ctypes.create_string_buffer(32)
    if init(0) or get_count(ctypes.byref(count)):
        return ()
    gpus = []
    for ordinal in range(count.value):
        get(ctypes.byref(device), ordinal)
        get_uuid(uuid, device)
        get_bus(bus, len(bus), device)
        gpus.append(Gpu(uuid.raw.hex(), bus.value.decode()))
    return tuple(gpus)


def platform() -> str:
    """JAX's name for this machine's kind of GPU: "cuda" unless it has only AMD's."""
    return "rocm" if not found("cuda") and found("rocm") else "cuda"


def visible() -> tuple[Gpu, ...]:
    return found(platform())


def why_unusable() -> str | None:
    """What keeps JAX from using a GPU, with the remedy; None if nothing does."""
    import jax  # The launcher counts GPUs through this module, and does without JAX.

    platforms = jax.config.values["jax_platforms"]
    if platforms and not {"gpu", *_DRIVERS} & set(platforms.split(",")):
        return f"JAX_PLATFORMS is {platforms!r}. Unset it, or add 'cuda'"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not any(platform() in plugin.name for plugin in plugins):
        if platform() == "rocm":
            return "JAX has no ROCm support here. Install its ROCm plugin"
        return (
            'JAX has no CUDA support here. With an NVIDIA GPU, run `pip install "jax[cuda13]"`, '
            "or cuda12 for a driver before 580"
        )
    if not visible():
        return "CUDA shows no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return None


def leave_memory_to_others() -> None:
    """Keeps JAX from claiming most of a GPU when it starts, unless the user has said otherwise."""
    if visible():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
