"""What is kept of each value of one device: enough to know it again, whatever its size."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from rsdist.planning.check.nodes import Node
from rsdist.planning.check.results import MASKED, last_bits, norm, tolerance_of

_BINS, _KEPT = 16, 1024


class Twin:
    """Its `sketch` tells it elementwise, and its largest `sizes` in any order.

    It `is_telling` unless it is rounding noise, or so plain that any run may hold it or lack it.
    """

    def __init__(self, node: Node, operands: list["Twin"]) -> None:
        self.order, self.site, self.primitives = node.order, node.site, node.primitives
        self.name, self.operands, self.shape = node.name, operands, node.shape
        self.literals = node.literals
        self.source, self.is_data, self.is_index = node.source, node.is_data, node.is_index
        own, *shaken = (numbers(x[(0,) * len(node.axes)]) for x in node.arrays)
        noise = [norm(x - own) / (norm(own) or 1) for x in shaken]
        self.tolerance = min(tolerance_of(noise, node.array), 0.2)
        self.sketch, self.mean, self.has_zeros = sketch(own), own.mean(), not own.all()
        self.sizes = np.unique(abs(own[own != 0]))[-_KEPT:].astype("float32")
        self.is_varied = len(self.sizes) > min(2, own.size - 1)
        is_plain = not self.is_varied if node.is_data else own.size == 1
        self.is_telling = self.tolerance < 0.2 and not is_plain

    def is_block(self, heap: "Heap", scale: float = 1) -> bool:
        return bool(equals(heap.sketches / scale, self.sketch, self.tolerance).any())

    def is_in(self, heap: "Heap", scale: float = 1) -> bool:
        """Whether it is one of the heap's blocks, or its numbers are somewhere among them."""
        if self.is_block(heap, scale):
            return True
        # Positions and masks repeat, so it counts how often each does.
        repeats = not (self.is_varied and self.is_data)
        if repeats and not np.isclose(heap.mean, self.mean * scale, 1e-3):
            return False
        if not self._near(heap, scale).all():
            return False
        # Where rounding is coarse, any number has a neighbour.
        is_rounded = self.is_varied and self.tolerance
        return not (is_rounded and self._near(heap, 1.09 * scale).mean() > 0.8)

    def _near(self, heap: "Heap", scale: float) -> np.ndarray:
        sizes = self.sizes * np.float32(scale)
        gap = np.float32(self.tolerance) * (sizes + sizes.sum() / max(len(sizes), 1))
        return heap.sizes.searchsorted(sizes - gap) < heap.sizes.searchsorted(sizes + gap, "right")


class Heap:
    """The blocks of some nodes, from all ranks."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        blocks = [y for x in nodes for y in x.array.reshape(-1, *x.shape)]
        self.sketches = np.array([sketch(numbers(x)) for x in blocks]).reshape(-1, _BINS)
        joined = np.concatenate([[], *map(numbers, blocks)], None, dtype="float32")
        self.mean, self.sizes = joined.mean() if blocks else np.nan, np.sort(abs(joined))


def summarise(nodes: list[Node], results: dict[str, list[Node]]) -> Any:
    """The twins of all nodes, and those of each result."""
    twins = list[Twin]()
    for node in nodes:
        twins.append(Twin(node, [twins[x.order] for x in node.operands]))
    return twins, {name: [twins[x.order] for x in ends] for name, ends in results.items()}


def numbers(array: np.ndarray) -> np.ndarray:
    """Real numbers, linear in the array. Masks become zeros, so that they do not drown the rest."""
    real = np.asarray(array.real + 0.618 * array.imag if np.iscomplexobj(array) else array, float)
    return np.where(abs(real) < MASKED, real, 0) if last_bits(array) else real


def sketch(x: np.ndarray) -> np.ndarray:
    """Random sums of the elements, which keep distances between arrays."""
    bins, weights = _projection(x.size)
    return np.bincount(bins, x.ravel() * weights, _BINS)


def equals(sketches: np.ndarray, expected: np.ndarray, tolerance: float | np.ndarray) -> np.ndarray:
    size = np.linalg.norm(expected, axis=-1)
    return np.linalg.norm(sketches - expected, axis=-1) <= (tolerance + 1e-5) * size


@functools.lru_cache(32)
def _projection(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each size has its own, or a block would pass for the whole that has only zeros beside it."""
    return np.arange(size) % _BINS, np.random.default_rng(size).normal(size=size)
