"""Tells which values of one device the ranks compute, and how their blocks make them up."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.results import last_bits, norm
from rsdist.planning.check.sites import Site
from rsdist.planning.check.tracing import SENDS
from rsdist.planning.check.twins import Heap, Twin, equals, numbers, sketch


class Match(NamedTuple):
    """The ranks hold `scale` times the `twins`: on each axis "whole", "split" or "partial"."""

    joins: Sequence[str]
    scale: float
    twins: Sequence[Twin]

    def is_partial(self) -> bool:
        return "partial" in self.joins


class Matching:
    """A twin is `found` if a node matches it, by its `scales`, or if its site holds its numbers.

    That is how a ring, a pipeline or a halo holds it: in other turns and places, and beside more.
    The step `is_staged` if it sends, and a single rank holds a whole product of one device.
    """

    def __init__(self, nodes: list[Node], twins: list[Twin]) -> None:
        self.nodes = collections.defaultdict[Site, list[Node]](list)
        self.twins = collections.defaultdict[Site, list[Twin]](list)
        self.matches, self._pools = dict[Node, Match | None](), functools.lru_cache(1024)(_pools)
        sizes = {axis: n for x in nodes for axis, n in zip(x.axes, x.array.shape, strict=False)}
        powers = ([n**k for k in (0, 1, -1, 2, -2)] for n in sizes.values())
        self._factors = [*dict.fromkeys(map(math.prod, itertools.product(*powers)))]
        self.users = collections.defaultdict[Node, list[Node]](list)
        for twin in twins:
            self.twins[twin.site].append(twin)
        for node in nodes:
            self.nodes[node.site].append(node)
            for operand in node.operands:
                self.users[operand].append(node)
            alike = self.twins[node.site]
            if node.primitives & SENDS or not alike:
                # On one device a collective may leave no operation.
                given = filter(None, map(self.matches.get, node.operands))
                alike = alike + [twin for match in given for twin in match.twins]
            self.matches[node] = self._match(node, alike)
        self.scales = {x: y.scale for y in reversed(self.matches.values()) if y for x in y.twins}
        self.found, self.is_staged = set(self.scales), False
        is_sent = any(x.name == "ppermute" for x in nodes)
        for site, own in self.nodes.items():
            if rest := [x for x in self.twins[site] if x not in self.scales]:
                takes_turns = len(own) > len(self.twins[site])
                heap = Heap(x for x in own if takes_turns or not self.matches[x])
                scales = self._factors if site.backward else [1]
                # In a pipeline each value is whole on some rank, so nothing less counts.
                varied = (x for x in rest if is_sent and x.is_data and x.is_varied)
                whole = [x for x in varied if x.is_block(heap)]
                self.is_staged |= any(x.name == "dot_general" for x in whole)
                holds = Twin.is_block if whole and self.is_staged else Twin.is_in
                self.found.update(x for x in rest if any(holds(x, heap, y) for y in scales))

    def counterparts(self, twin: Twin, start: int) -> list[Node]:
        """The nodes after `start` that should have made it up: several, if a ring takes turns."""
        own = [x for x in self.nodes[twin.site] if x.name == twin.name]
        twins = [x for x in self.twins[twin.site] if x.name == twin.name]
        alike = own[twins.index(twin) :] if len(own) == len(twins) else own
        unmatched = [x for x in alike if not self.matches[x] and x.order > start]
        others = [x for x in self.nodes[twin.site] if not self.matches[x]]
        return unmatched[: math.ceil(len(own) / len(twins))] or others[:1]

    def call(self, node: Node) -> Site:
        """Its site, or the call that leads there if the helper is right for other callers."""
        so_far = (x for x in self.nodes[node.site] if x.order <= node.order)
        turns = [x for x in so_far if x.is_data and x.array.any()]
        wrong = {x.site.callers for x in turns if not (y := self.matches[x]) or y.scale != 1}
        right = {call for x in turns if x.site.callers not in wrong for call in x.site.callers}
        own = (call for call in node.site.callers if call not in right)
        return next(own, node.site) if right and node.site.callers in wrong else node.site

    def later(self, start: Sequence[Node], holds: Callable[[Node], bool]) -> list[Node]:
        """These nodes, what uses them and so on, as long as each `holds`."""
        return reach(start, lambda x: x in start or holds(x), self.users.__getitem__)

    def scattered(self, twin: Twin) -> list[Twin]:
        """Its operands that no node makes up."""
        return [x for x in twin.operands if x.is_data and x.is_telling and x not in self.scales]

    def is_off(self, node: Node) -> bool:
        """Whether it is anything but the whole or the blocks of one device's value."""
        return not (match := self.matches[node]) or match.scale != 1 or match.is_partial()

    def has_other_literals(self, node: Node) -> bool:
        """Whether Python gives it other numbers than it gives one device, as from a local size."""
        alike = match.twins if (match := self.matches[node]) else self.twins[node.site]
        known = {x.literals for x in alike if x.name == node.name}
        return bool(known) and node.literals not in known

    def is_partial(self, node: Node) -> bool:
        return bool((match := self.matches[node]) and match.is_partial())

    def is_moved(self, node: Node) -> bool:
        """Whether its site has one device's numbers, but not in their places."""
        twins = [x for x in self.twins[node.site] if x.name == node.name and x.is_varied]
        lost = [x for x in twins if x not in self.scales]
        return not self.matches[node] and any(x in self.found for x in lost[:1])

    def _match(self, node: Node, twins: Sequence[Twin]) -> Match | None:
        slack, pools = self._pools(*twins)
        may_add = (
            node.array.dtype != bool if node.is_data else node.is_index and last_bits(node.array)
        )
        ways = [
            (joins, sketch(x), pools[x.shape])
            for joins, x in _joined(numbers(node.array), len(node.axes), slack, [*pools])
            if may_add or "partial" not in joins
        ]
        is_count = may_add and not node.shape
        scales = self._factors if last_bits(node.array) or is_count else [1]
        for scale, (joins, own, (alike, *known)) in itertools.product(scales, ways):
            if (is_equal := equals(own / scale, *known)).any():
                return Match(joins, scale, [*itertools.compress(alike, is_equal)])
        return None


def _pools(*twins: Twin) -> tuple[float, dict[Any, Any]]:
    """Their widest tolerance, and for each shape the twins, their sketches and tolerances."""
    alike = {shape: [x for x in twins if x.shape == shape] for shape in {x.shape for x in twins}}
    pools = {
        shape: (xs, np.array([x.sketch for x in xs]), np.array([x.tolerance for x in xs]))
        for shape, xs in alike.items()
    }
    return max((x.tolerance for x in twins), default=0), pools


def _joined(
    x: np.ndarray, axes: int, slack: float, shapes: list[tuple[int, ...]]
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Each way to join the ranks that may give one of the `shapes`, the plainest first."""
    if not axes:
        yield from [([], x)] * (x.shape in shapes)
        return
    blocks = np.moveaxis(x, axes - 1, 0)
    agree = norm(blocks - blocks[0]) <= min(slack, 0.01) * norm(blocks) / 10
    are_terms = not agree and sum(x.any() for x in blocks) > 1
    ways = [("whole", blocks[0])] if agree else [("partial", blocks.sum(0))] if are_terms else []
    for dim in range(axes - x.ndim, 0) if len(blocks) > 1 else ():
        lengths = {shape[dim] for shape in shapes if len(shape) == x.ndim - axes}
        ways += [("split", y) for y in _end_to_end(blocks, dim, lengths)]
    for join, joined in ways:
        yield from (([*joins, join], y) for joins, y in _joined(joined, axes - 1, slack, shapes))


def _end_to_end(blocks: np.ndarray, dim: int, lengths: set[int]) -> Iterator[np.ndarray]:
    """Blocks with halos give one of the `lengths` if they overlap, and must then agree there."""
    parts, own = np.moveaxis(blocks, dim, 1), blocks.shape[dim]
    for overlap in sorted({max(len(parts) * own - n, 0) // (len(parts) - 1) for n in lengths}):
        heads, tails = parts[1:, :overlap], parts[:-1, own - overlap :]
        agree = 0 < overlap < own and np.array_equal(heads, tails)
        # Zeros agree by chance, but a mask has little else.
        if not overlap or (agree and (heads.any() or blocks.max() == 1)):
            yield np.moveaxis(np.concatenate([parts[0], *parts[1:, overlap:]]), 0, dim)
