"""Lets XLA write a large result where an earlier one lay, as fresh pages cost more than the sum."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from rsdist.backends.buffers import MOST_KEPT

_SMALLEST = 1 << 20
_MOST_BUFFERS = 8


class _Entry(NamedTuple):
    owner: object
    array: jax.Array
    size: int
    view: Callable[[], object]


def worth_keeping(size: int) -> bool:
    """Whether results of that many bytes are reused."""
    return _SMALLEST <= size <= MOST_KEPT


class BufferPool:
    """The latest results of a thread's programs."""

    def __init__(self) -> None:
        self._kept: list[_Entry] = []

    def take(self, owner: object) -> jax.Array | None:
        """A result of that program which nobody reads any more."""
        for index, reused in enumerate(self._kept):
            if reused.owner is owner and reused.view() is None:
                return self._kept.pop(index).array
        return None

    def lend(self, owner: object, result: jax.Array) -> np.ndarray:
        """This rank's part of `result`, whose memory comes back with the last view of it."""
        view = np.asarray(result.addressable_data(0))
        self._kept.append(_Entry(owner, result, view.nbytes, weakref.ref(view)))
        while len(self._kept) > _MOST_BUFFERS or sum(kept.size for kept in self._kept) > MOST_KEPT:
            del self._kept[0]
        return view
