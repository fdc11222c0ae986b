"""Finds what keeps the right numbers from meeting, in a ring, a pipeline, a halo or a gather."""

import itertools
from collections.abc import Iterator

import numpy as np

from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.tracing import COLLECTIVES, SENDS
from rsdist.planning.check.twins import Heap, Twin


def holders(twin: Twin, ranks: Matching) -> list[Node]:
    """The node that computes it, and later ones that have all its numbers somewhere."""
    unmatched = (x for x, match in ranks.matches.items() if not match and x.is_data and x.axes)
    later = itertools.dropwhile(lambda x: x.site != twin.site, unmatched)
    holding = (x for x in later if twin.is_in(Heap([x])))
    return [*itertools.dropwhile(lambda x: x.site != twin.site, holding)]


def destroyer(holding: list[Node], nodes: list[Node]) -> Node | None:
    """What loses an operand's numbers, if they never arrive at the nodes."""
    takers = [x for x in reach(nodes, lambda x: True) if any(y in holding for y in x.operands)]
    has_arrived = any(x.site == nodes[0].site for x in takers)
    return None if has_arrived else next((x for x in takers if x not in holding), None)


def misplacer(nodes: list[Node], ranks: Matching) -> Node | None:
    """The likeliest of what places their operands: an offset, a write, a send, a choice by rank."""

    def may_be_misplaced(x: Node) -> bool:
        # What a mask has let through was in its right place.
        masks = (y for y in x.operands if y.array.dtype == bool and y.shape)
        is_masked = x.is_data and x.name == "select_n" and any(masks)
        return x in nodes or not (ranks.matches[x] or (is_masked and ranks.twins[x.site]))

    near = reach(nodes, may_be_misplaced)
    ranked = [x for x in near if any("axis_index" in y.primitives for y in x.operands)]
    offsets = [x for x in ranked if x.array.dtype != bool]
    writes = [x for x in near if x.name in ("scatter", "dynamic_update_slice") and x.is_data]
    sends = [x for x in near if x.primitives & SENDS]
    # Blocks that are packed by hand are out of place only once they are unpacked.
    if sends and any(x.name == "reshape" and x in near for x in sends[0].operands):
        later = near[near.index(sends[0]) :]
        sends = [x for x in later if len(x.shape) < len(sends[0].shape)] + sends
    # Where the numbers first left their places, unless a sum follows, which does not mind that.
    firsts = [x for x in near if all(ranks.matches[y] for y in x.operands if y.is_data)]
    firsts = [] if "reduce_sum" in nodes[0].primitives else firsts
    return next(iter(offsets + writes + sends + ranked + firsts), None)


def halo(lost: list[Node], ranks: Matching) -> Node | None:
    """What puts something other than its neighbour's edge beside a rank's block."""
    for node in lost:
        for side, order in _wrong_sides(node, ranks) if node.name == "concatenate" else ():
            for piece in (x for x in node.operands[::order] if np.array_equal(x.array, side)):
                return misplacer([piece], ranks) or piece
    return None


def _wrong_sides(node: Node, ranks: Matching) -> Iterator[tuple[np.ndarray, int]]:
    """What stands before (1) or after (-1) the largest operand, along the split dimension."""
    block = max(node.operands, key=lambda x: (x.array.size, x.order), default=node)
    if not (match := ranks.matches[block]) or match.joins.count("split") != 1:
        return
    sizes = zip(node.shape, block.shape, match.twins[0].shape, strict=False)
    for dim in (i for i, (a, b, c) in enumerate(sizes, len(node.axes)) if a != b != c):
        axes = match.joins.index("split"), dim
        whole, own = (np.moveaxis(x.array, axes, (0, 1)) for x in (node, block))
        n, same = own.shape[1], np.array_equal
        for start in (i for i in range(whole.shape[1]) if same(whole[:, i : i + n], own)):
            before, after = whole[:, :start], whole[:, start + n :]
            if not same(before[1:], own[:-1, n - start :]):
                yield np.moveaxis(before, (0, 1), axes), 1
            if not same(after[:-1], own[1:, : after.shape[1]]):
                yield np.moveaxis(after, (0, 1), axes), -1


def mask(node: Node, ranks: Matching) -> Node | None:
    """What lets more or less than a rank's own part into a sum, as from a split table."""
    chosen = [x for x in node.operands if x.name == "select_n" and not ranks.matches[x]]
    masks = reach([y for x in chosen for y in x.operands], lambda x: x.array.dtype == bool)
    return next((x for x in masks if x.is_index and x.is_data), None)


def cut(missing: Twin, ranks: Matching) -> Node | None:
    """A `stop_gradient` at a collective, in the part of the step whose gradient is `missing`."""
    forward = [x for x in ranks.matches if not x.site.backward] if missing.site.backward else []
    between = {x for x in forward if not ranks.matches[x] or x.name == "concatenate"}
    for stop in (x for x in forward if "stop_gradient" in x.primitives):
        near = [x for x in forward if x.site.line == stop.site.line or stop in x.operands]
        if any("reduce_max" in x.primitives for x in near):
            continue  # A maximum that only keeps exponentials in range needs no gradient.
        start = [y for x in near for y in (x, *x.operands) if x.site.line == stop.site.line]
        part = {*ranks.later(start, between.__contains__)}
        part.update([x for x in forward if part.intersection(x.operands)])
        part.update(reach([stop], lambda x: not ranks.matches[x]))
        is_sent = any(x.primitives & COLLECTIVES or x.is_index for x in near + stop.operands)
        if is_sent and any(x.site.line == missing.site.line for x in part):
            return stop
    return None
