"""Flat arrays, on the host or on a device."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Buffer = Any
"""A contiguous one-dimensional array: NumPy's, or JAX's where the backend works on a device."""

Out = np.ndarray | None
"""Where a result must be written. With None, the backend returns a new buffer."""

BYTE = np.dtype(np.uint8)
NOTHING = np.empty(0, BYTE)

# JAX takes over host memory without a copy only at this alignment.
ALIGNMENT = 64
_WORTH_ALIGNING = 1 << 16
MOST_KEPT = 1 << 26


def empty(size: int, dtype: np.dtype = BYTE) -> np.ndarray:
    length = size * dtype.itemsize
    if length < _WORTH_ALIGNING:
        return np.empty(size, dtype)
    memory = np.empty(length + ALIGNMENT, BYTE)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + length].view(dtype)


class Scratch:
    """Aligned memory that is used again, since faulting in fresh pages costs more than a copy."""

    def __init__(self) -> None:
        self._memory = NOTHING

    def aligned(self, buffer: np.ndarray) -> np.ndarray:
        """`buffer`; or where JAX would otherwise make one, a copy, valid until the next call."""
        if buffer.nbytes < _WORTH_ALIGNING or not buffer.ctypes.data % ALIGNMENT:
            return buffer
        memory = self._memory if self._memory.size >= buffer.nbytes else empty(buffer.nbytes)
        if memory.size <= MOST_KEPT:
            self._memory = memory
        return deliver(buffer, memory[: buffer.nbytes].view(buffer.dtype))


@functools.cache
def is_sub_byte(dtype: np.dtype) -> bool:
    """XLA packs several such values into a byte and NumPy does not, so they go by the host."""
    return jax.dtypes.itemsize_bits(dtype) < 8


def recast(buffer: Buffer, dtype: np.dtype) -> Buffer:
    """The same bits as another dtype. JAX's `view` of complex numbers computes with their parts."""
    if type(buffer) is np.ndarray:
        return buffer.view(dtype)
    if is_sub_byte(dtype):
        return np.asarray(buffer).view(dtype)
    if buffer.dtype.kind == "c":
        parts = [part.view(f"u{part.itemsize}") for part in (buffer.real, buffer.imag)]
        return jnp.stack(parts, axis=1).reshape(-1).view(dtype)
    if dtype.kind == "c":
        half = dtype.itemsize // 2
        parts = buffer.view(f"u{half}").reshape(-1, 2).T
        return jax.lax.complex(*(part.view(f"f{half}") for part in parts))
    return buffer.view(dtype)


def join(parts: Sequence[Buffer]) -> Buffer:
    if len(parts) == 1:
        return parts[0]
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts) if parts else NOTHING
    return jnp.concatenate(parts)


def split(buffer: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    if len(sizes) == 1:
        return [buffer]  # Not a view, so that callers can tell their own storage.
    parts, start = [], 0
    for size in sizes:
        parts.append(buffer[start : start + size])
        start += size
    return parts


def overlap(buffers: Sequence[Buffer]) -> bool:
    """Whether any two share host memory."""
    spans = sorted((b.ctypes.data, b.nbytes) for b in buffers if type(b) is np.ndarray and b.size)
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def join_padded(parts: Sequence[Buffer], width: int) -> Buffer:
    """The parts in a row, each filled up to `width` with zeros."""
    if len(parts) == 1 and parts[0].size == width:
        return parts[0]
    if any(isinstance(part, jax.Array) for part in parts):
        return jnp.concatenate([jnp.pad(part, (0, width - part.size)) for part in parts])
    rows = empty(len(parts) * width, parts[0].dtype)
    for row, part in zip(rows.reshape(-1, width), parts, strict=True):
        row[: part.size], row[part.size :] = part, 0
    return rows


def deliver(result: Buffer, out: Out) -> Buffer:
    if out is None or out is result:
        return result
    out[...] = result
    return out


def copy(source: Buffer, out: Out) -> Buffer:
    return source.copy() if out is None else deliver(source, out)
