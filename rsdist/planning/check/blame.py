"""Tells which line of the ranks is why they lack a value of one device."""

from rsdist.planning.check import blocks, rings, routes, stages, sums
from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import BRANCH, Node, reach
from rsdist.planning.check.tracing import COLLECTIVES, SENDS
from rsdist.planning.check.twins import Twin


def culprit(result: Node, missing: Twin | None, ranks: Matching) -> Node | None:
    """With nothing `missing`, the ranks have the result, but partial, scaled or in other places."""
    if not missing:
        # A map's result is one rank's copy, which can be right where the others are not.
        outside = reach([result], lambda x: not x.axes)
        nearest = [result, *(x for node in outside for x in node.operands)]
        origins = filter(None, (sums.origin(x, ranks) for x in nearest))
        if found := sums.stray(reach(nearest, ranks.is_off), ranks) or next(origins, None):
            return found
        unmatched = [x for x in nearest if not ranks.matches[x]]
        return _cause(unmatched[-1:], ranks) if unmatched else None
    scattered = ranks.scattered(missing)
    holders = routes.holders(scattered[-1], ranks) if scattered else []
    nodes = ranks.counterparts(missing, holders[0].order if holders else -1)
    before, lost = reach(nodes, ranks.is_off), reach([result], lambda x: not ranks.matches[x])
    # These go by what a value is. The rest can only go by where it stands.
    if found := (
        routes.cut(missing, ranks)
        or sums.stray(before, ranks)
        or rings.fault(missing, nodes, lost, ranks)
        or blocks.local(before, ranks)
        or routes.halo(lost, ranks)
        or stages.misfeeder(missing, ranks)
        or (None if missing.shape else stages.gate(nodes, ranks))
    ):
        return found
    if BRANCH in nodes[0].primitives:
        # Other ranks take a branch that one device never does.
        others = [x for x in lost if BRANCH in x.primitives and not ranks.twins[x.site]]
        nodes = [x for x in others if x.is_data][-1:] or nodes
    if found := routes.destroyer(holders, nodes):
        return found
    # Nothing can be followed through a mask, or an operand that a right ring lacks too.
    lacks = any(x not in ranks.found and x.name != "slice" for x in scattered)
    if lacks or nodes[0].array.dtype == bool:
        return rings.deserter(nodes, ranks) or nodes[0]
    # After a pipeline's loop, all that was sent has arrived.
    is_after = len(ranks.nodes[missing.site]) == len(ranks.twins[missing.site])
    if scattered and ranks.is_staged and is_after:
        return sums.misleader(nodes[0], ranks) or nodes[0]
    return _cause(nodes, ranks)


def _cause(nodes: list[Node], ranks: Matching) -> Node:
    """For values whose operands the ranks all have: what misled them, or else the first."""
    before = [x for x in reach(nodes, ranks.is_off) if not ranks.matches[x]]
    # Where nothing is routed or regrouped, as into microbatches, a right step matches throughout.
    if not any(x.is_index or x.primitives & SENDS or x.name == "reshape" for x in before):
        nodes = before[:1] or nodes
    if origin := sums.misleader(first := nodes[0], ranks):
        return origin
    if first.primitives & COLLECTIVES:
        return routes.mask(first, ranks) or first
    mask = routes.mask(first, ranks) if first.name == "reduce_sum" else None
    return mask or routes.misplacer(nodes, ranks) or first
