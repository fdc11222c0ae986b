"""Finds the sum over ranks that is missing, late or extra, behind a partial or scaled value."""

from collections.abc import Callable

from rsdist.planning.check.matching import Match, Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.results import last_bits
from rsdist.planning.check.tracing import SENDS, SUMS

_TERMS = {"add", "sub"}
_ARITHMETIC = {*_TERMS, "mul", "div", "pow", "pvary"}


def misleader(node: Node, ranks: Matching) -> Node | None:
    """Who is at fault if the node takes a partial or scaled operand for a whole one."""
    operands = [x for x in node.operands if x.is_data or x.shape]
    origins = {x: y for x in operands if (y := origin(x, ranks))}
    partials = [y for x, y in origins.items() if ranks.is_partial(x)]
    if not partials:
        return next(iter(origins.values()), None)
    # The value is not at fault if another line sums it, or if this line has a helper compute it.
    terms = _chain(next(filter(ranks.is_partial, origins)), ranks, Match.is_partial)
    is_joined = any(completes(y, ranks) for x in terms for y in ranks.users[x])
    is_shared = len({x.site.callers for x in ranks.nodes[partials[0].site]}) > 1
    is_helper = is_shared and node.site.line in (x.line for x in partials[0].site.callers)
    after = ranks.later(terms[:1], lambda x: not x.site.backward and x.shape == terms[0].shape)
    is_early = terms[-1].site.backward and any("psum" in x.primitives for x in after[1:])
    if (is_joined or is_helper or is_early) and node.name != "shard_map" and not node.site.backward:
        return node
    if node.name == "sqrt" and not (node.site.backward or "psum" in partials[0].primitives):
        return node  # A norm's squares are usually summed under its root.
    if node.name == "shard_map" and not terms[-1].shape:
        return terms[0]  # A rank's share of a loss is right until it is returned.
    # Of a partial total over a partial count, a later sum mends only the total.
    earlier = [x for x in partials if x.site.line != node.site.line]
    if len(partials) == 2 and len(earlier) == 1 and node.name == "div":
        return earlier[0]
    # The user did not write the arithmetic of a derivative.
    is_late = "psum" in node.primitives if node.site.backward else _is_summed(node, ranks)
    return _gather(node, ranks) if is_late or "dynamic_slice" in node.primitives else partials[0]


def origin(node: Node, ranks: Matching) -> Node | None:
    """Where a value that matches became partial or scaled."""
    if chain := _chain(node, ranks, Match.is_partial):
        # A collective on its way has left out an axis.
        near = chain if chain[-1].site.backward else chain[-2:]
        sums = [x for x in near if _is_written_sum(x) and _needs_axis(x, ranks)]
        if chain[-1].site.backward and not any(x.site.backward for x in ranks.users[node]):
            # Or the sum of the other gradients has left out this one.
            others = (x for x in ranks.matches if _is_written_sum(x) and completes(x, ranks))
            sums += (x for x in others if x.shape and any(y.site.backward for y in x.operands))
        return [*sums, chain[-1]][0]
    if chain := _chain(node, ranks, lambda match: match.scale != 1):
        start, scales = chain[-1], {x: y.scale for x, y in ranks.matches.items() if y}
        if start.is_data and not all(x in scales for x in start.operands):
            start = next(x for x in reach([start], ranks.is_off) if scales.get(x) == scales[start])
        # A mean over one rank's examples is right so far. What joins the ranks must average.
        given = any(x.site.backward and x.is_data and not ranks.is_off(x) for x in start.operands)
        is_seed = start.site.backward and "psum" not in start.primitives and not given
        if is_seed or ranks.is_partial(start):
            sums = [x for x in [*reversed(chain), *scales] if scales[x] != 1 and _is_written_sum(x)]
            return next((x for x in sums if not ranks.is_partial(x)), start)
        # A sum that is right for other callers has been given a whole value.
        return _gather(start, ranks) if ranks.call(start) != start.site else start
    return None


def stray(before: list[Node], ranks: Matching) -> Node | None:
    """The first that is wrong by a factor, or by a number that Python computes from a size."""

    def is_scaled(x: Node) -> bool:
        return bool(ranks.matches[x]) and ranks.is_off(x) and not ranks.is_partial(x)

    for node in (x for x in before if last_bits(x.array) and not x.site.backward):
        if is_scaled(node) and node.is_data:
            # Each rank's share of a whole value is right as a term of a partial sum.
            users = (y for x in ranks.later([node], is_scaled) for y in ranks.users[x])
            if not any(x.name in _TERMS and ranks.matches[x] and not is_scaled(x) for x in users):
                return origin(node, ranks)
        is_plain = node.name in _ARITHMETIC and "reduce_sum" not in node.primitives
        is_lost = not ranks.matches[node] and not any(map(ranks.is_partial, node.operands))
        if is_plain and is_lost and ranks.has_other_literals(node):
            return node
    return None


def user(partial: Node, ranks: Matching) -> Node | None:
    """The first on another line of its file that takes the value for a whole one."""
    later = ranks.later([partial], lambda x: any(map(ranks.is_partial, x.operands)))
    lost = (x for x in later if not (ranks.matches[x] or x.site.backward or x.name == "shard_map"))
    file, line = partial.site.line
    return next((x for x in lost if x.site.filename == file and x.site.lineno != line), None)


def _is_written_sum(node: Node) -> bool:
    return "psum" in node.primitives and not node.site.backward


def completes(node: Node, ranks: Matching) -> bool:
    """Whether it sums a partial value to a whole one."""
    is_whole = ranks.matches[node] and not ranks.is_partial(node)
    return bool(
        is_whole and "psum" in node.primitives and any(map(ranks.is_partial, node.operands))
    )


def _needs_axis(node: Node, ranks: Matching) -> bool:
    """Whether the sum could take in the axis, since nothing that it sums is split over that."""
    matches = [*filter(None, map(ranks.matches.get, ranks.nodes[node.site]))]
    axes = zip(*(x.joins for x in matches), strict=False)
    return not any({"partial", "split"} <= {*joins} for joins in axes)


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
