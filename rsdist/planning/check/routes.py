"""Finds what keeps the right numbers from meeting, in a ring, a pipeline, a halo or a gather."""

import collections
import itertools

from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.tracing import COLLECTIVES, SENDS
from rsdist.planning.check.twins import Heap, Twin

_ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "max", "min", "dot_general"}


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


def laggard(node: Node, ranks: Matching) -> Node | None:
    """An operand that is the same on all ranks in each turn, while another one travels."""
    turns = collections.Counter(x.source for x in ranks.matches)

    def lags(x: Node) -> bool:
        joins = {*match.joins} if (match := ranks.matches[x]) else set()
        return x.is_data and turns[x.source] > 1 and joins == {"whole"}

    return next(iter(reach(node.operands, lags)), None)


def deserter(nodes: list[Node], ranks: Matching) -> Node | None:
    """The send that changes one factor of a product in each turn, and leaves the other behind."""
    fixed = [x for x in nodes[0].operands if all(x in y.operands for y in nodes)]
    joins = [y for x in fixed if x.is_data and (match := ranks.matches[x]) for y in match.joins]
    is_sent = any(x.primitives & SENDS for x in nodes[-1].operands)
    if len(nodes) > 1 and nodes[0].name == "dot_general" and "split" in joins and not is_sent:
        lost = reach(nodes, lambda x: not ranks.matches[x])
        return next((x for x in lost if x.name == "ppermute"), None)
    return None


def misplacer(nodes: list[Node], ranks: Matching) -> Node | None:
    """The likeliest of what places their operands: an offset, a write, a send, a choice by rank."""

    def may_be_misplaced(x: Node) -> bool:
        # Operands that have met rightly were in the right places, unless one was broadcast.
        full = (y for y in x.operands if y.shape == x.shape or x.name == "dot_general")
        is_joint = x.name in _ARITHMETIC and sum(y.is_data for y in full) > 1
        masks = (y for y in x.operands if y.array.dtype == bool and y.shape)
        is_masked = x.is_data and x.name == "select_n" and any(masks)
        has_met = (is_joint or is_masked) and ranks.twins[x.site]
        return x in nodes or not (ranks.matches[x] or has_met or "axis_index" in x.primitives)

    near = reach(nodes, may_be_misplaced)
    ranked = [x for x in near if any("axis_index" in y.primitives for y in x.operands)]
    offsets = [x for x in ranked if x.array.dtype != bool]
    writes = [x for x in near if x.name in ("scatter", "dynamic_update_slice") and x.is_data]
    sends = [x for x in near if x.primitives & SENDS]
    # Where the numbers first left their places, unless a sum follows, which does not mind that.
    firsts = [x for x in near if all(ranks.matches[y] for y in x.operands if y.is_data)]
    firsts = [x for x in firsts if x.is_data or len(set(x.array.flat[:64])) > 1]
    firsts = [] if "reduce_sum" in nodes[0].primitives else firsts
    return next(iter(offsets + writes + sends + ranked + firsts), None)


def mask(node: Node, ranks: Matching) -> Node | None:
    """What lets more or less than a rank's own part into a sum, as from a split table."""
    chosen = [x for x in node.operands if x.name == "select_n" and not ranks.matches[x]]
    masks = reach([y for x in chosen for y in x.operands], lambda x: x.array.dtype == bool)
    return next((x for x in masks if x.is_index and x.is_data), None)


def cut(missing: Twin, ranks: Matching) -> Node | None:
    """A `stop_gradient` at a collective, in the part of the step whose gradient is `missing`."""
    own = [x for x, match in ranks.matches.items() if not (match or x.site.backward)]
    stops = (x for x in ranks.matches if "stop_gradient" in x.primitives and not x.site.backward)
    for stop in stops if missing.site.backward else ():
        part = {stop}
        for node in own:
            if part.intersection(node.operands):
                part.add(node)
        part.update([x for x in ranks.matches if part.intersection(x.operands)])
        part.update(reach([stop], lambda x: not ranks.matches[x]))
        near = [x for x in ranks.matches if x.site.line == stop.site.line or stop in x.operands]
        is_sent = any(x.primitives & COLLECTIVES for x in near + stop.operands)
        if is_sent and any(x.site.line == missing.site.line for x in part):
            return stop
    return None
