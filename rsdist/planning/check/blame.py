"""Tells which line of the ranks is why they lack a value of one device."""

from rsdist.planning.check import routes, sums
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
        if origin := next(filter(None, (sums.origin(x, ranks) for x in nearest)), None):
            return origin
        unmatched = [x for x in nearest if not ranks.matches[x]]
        return _cause(unmatched[-1:], ranks) if unmatched else None
    if cut := routes.cut(missing, ranks):
        return cut
    scattered = [
        x for x in missing.operands if x.is_data and x.is_telling and x not in ranks.scales
    ]
    holders = routes.holders(scattered[-1], ranks) if scattered else []
    nodes = ranks.counterparts(missing, holders[0].order if holders else -1)
    lost = reach([result], lambda x: not ranks.matches[x])
    if BRANCH in nodes[0].primitives:
        # Other ranks take a branch that one device never does.
        others = [x for x in lost if BRANCH in x.primitives and not ranks.twins[x.site]]
        nodes = [x for x in others if x.is_data][-1:] or nodes
    is_derived = missing.site.backward and not any(sums.origin(x, ranks) for x in nodes[0].operands)
    sends = [x for x in lost if x.primitives & SENDS and x.order <= nodes[-1].order]
    if is_derived and sends:
        # The user did not write the arithmetic of a derivative, but what it is sent by.
        return max(sends, key=lambda x: x.site.backward)
    if found := routes.halo(nodes, ranks) or routes.destroyer(holders, nodes):
        return found
    # Nothing can be followed through a mask, or an operand that a right ring lacks too.
    lacks = any(x not in ranks.found and x.name != "slice" for x in scattered)
    if lacks or nodes[0].array.dtype == bool:
        return routes.deserter(nodes, ranks) or nodes[0]
    return (holders and routes.laggard(nodes[0], ranks)) or _cause(nodes, ranks)


def _cause(nodes: list[Node], ranks: Matching) -> Node:
    """For values whose operands the ranks all have: what misled them, or else the first."""
    if origin := sums.misleader(first := nodes[0], ranks):
        return origin
    sizes = reach(first.operands, lambda x: x.is_constant and not ranks.matches[x])
    if sizes and all(ranks.matches[x] for x in first.operands if x.is_data):
        return sizes[0]
    if first.primitives & COLLECTIVES:
        return routes.mask(first, ranks) or first
    mask = routes.mask(first, ranks) if first.name == "reduce_sum" else None
    return mask or routes.misplacer(nodes, ranks) or first
