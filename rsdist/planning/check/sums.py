"""Finds the sum over ranks that is missing, late or extra, behind a partial or scaled value."""

from collections.abc import Callable

from rsdist.planning.check.matching import Match, Matching
from rsdist.planning.check.nodes import Node
from rsdist.planning.check.tracing import SENDS, SUMS


def misleader(node: Node, ranks: Matching) -> Node | None:
    """Who is at fault if the node takes a partial or scaled operand for a whole one."""
    operands = [x for x in node.operands if x.is_data or x.shape]
    origins = {x: y for x in operands if (y := origin(x, ranks))}
    partials = [y for x, y in origins.items() if ranks.is_partial(x)]
    if not partials:
        return next(iter(origins.values()), None)
    # Of a partial total over a partial count, a later sum mends only the total.
    earlier = [x for x in partials if x.site.line != node.site.line]
    if len(partials) == 2 and len(earlier) == 1 and node.name == "div":
        return earlier[0]
    if "shard_map" in node.primitives or "psum" in partials[0].primitives:
        return partials[0]
    if node.primitives & SENDS and not node.site.backward:
        # The ranks are joined by hand.
        later = (x for x in ranks.later([node], lambda x: True) if "reduce_sum" in x.primitives)
        return next(later, node)
    # The user did not write the arithmetic of a derivative.
    is_late = "psum" in node.primitives if node.site.backward else _is_summed(node, ranks)
    return _gather(node, ranks) if is_late or "dynamic_slice" in node.primitives else partials[0]


def origin(node: Node, ranks: Matching) -> Node | None:
    """Where a value that matches became partial or scaled."""
    if chain := _chain(node, ranks, lambda match: "partial" in match.joins):
        # A collective that follows at once has left out an axis.
        sums = (x for x in chain[-2:] if x.site.backward == chain[-1].site.backward)
        return next((x for x in sums if "psum" in x.primitives), chain[-1])
    if chain := _chain(node, ranks, lambda match: match.scale != 1):
        # A mean over one rank's examples is right so far. What joins the ranks must average.
        start, scaled = chain[-1], (x for x, y in ranks.matches.items() if y and y.scale != 1)
        sums = (x for x in scaled if "psum" in x.primitives and not x.site.backward)
        is_seed = start.site.backward and "psum" not in start.primitives
        if is_seed or ranks.is_partial(start):
            return next((x for x in sums if not ranks.is_partial(x)), start)
        # A sum that is right for other callers has been given a whole value.
        return _gather(start, ranks) if ranks.call(start) != start.site else start
    return None


def user(partial: Node, ranks: Matching) -> Node | None:
    """The first on another line of its file that takes the value for a whole one."""
    later = ranks.later([partial], lambda x: any(map(ranks.is_partial, x.operands)))
    lost = (x for x in later if not (ranks.matches[x] or x.site.backward or x.name == "shard_map"))
    file, line = partial.site.line
    return next((x for x in lost if x.site.filename == file and x.site.lineno != line), None)


def _is_summed(node: Node, ranks: Matching) -> bool:
    """Whether the ranks are joined right after it, so that their sum is late, and not missing."""
    size = node.array.size
    later = ranks.later([node], lambda x: x.array.size >= size and not x.primitives & SUMS)
    return any("psum" in x.primitives for x in later)


def _gather(node: Node, ranks: Matching) -> Node:
    """The gather that made its forward value whole, which is why a sum is extra or missing."""
    forward = [x for x in ranks.nodes[node.site.forward] if x.order <= node.order]
    chain = _chain(forward[-1], ranks, lambda y: {*y.joins} == {"whole"}) if forward else []
    return chain[-1] if chain and chain[-1].primitives & SENDS else node


def _chain(node: Node, ranks: Matching, holds: Callable[[Match], bool]) -> list[Node]:
    """The node, an operand of it, and so on, as long as their matches are of one kind."""
    chain, options = list[Node](), [node]
    while options := [x for x in options if (match := ranks.matches[x]) and holds(match)]:
        chain.append(max(options, key=lambda x: (x.array.size == node.array.size, x.order)))
        options = [x for x in chain[-1].operands if x.is_data or x.shape or x.site.backward]
    return chain
