"""Finds NVIDIA GPUs without starting a JAX backend, which could then no longer span processes."""

import ctypes
import functools
import importlib.metadata
import os


@functools.cache
def visible() -> tuple[str, ...]:
    """The UUIDs of the GPUs that CUDA shows this process, in CUDA's order."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    uuids = []
    for ordinal in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetUuid_v2(uuid, device)
        uuids.append(uuid.raw.hex())
    return tuple(uuids)


def why_unusable() -> str | None:
    """What keeps JAX from using a GPU, with the remedy; None if nothing does."""
    import jax  # The launcher counts GPUs through this module, and does without JAX.

    platforms = jax.config.values["jax_platforms"]
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return f"JAX_PLATFORMS is {platforms!r}. Unset it, or add 'cuda'"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not any("cuda" in plugin.name for plugin in plugins):
        return 'JAX has no CUDA support here. With an NVIDIA GPU, run `pip install "jax[cuda13]"`'
    if not visible():
        return "CUDA shows no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return None


def leave_memory_to_others() -> None:
    """Keeps JAX from claiming most of a GPU when it starts, unless the user has said otherwise."""
    if visible():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
