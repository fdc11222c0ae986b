"""Follows a pipeline, in which one rank in one turn holds a whole value of one device."""

import collections

from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.tracing import READS, SENDS
from rsdist.planning.check.twins import Twin, equals, numbers, sketch


def misfeeder(missing: Twin, ranks: Matching) -> Node | None:
    """Why no stage takes a right activation further: what it meets, or where it goes."""
    turns = [x for x in ranks.nodes[missing.site] if x.name == missing.name]
    before = reach(turns, ranks.is_off)
    is_staged = len(turns) > 1 and any(x.primitives & SENDS for x in before)
    if not (is_staged and turns[0].shape == missing.shape and (inputs := ranks.scattered(missing))):
        return None
    activation = max(inputs, key=lambda x: len(reach([x], lambda y: y.is_data)))
    arrivals = ((x, y, r) for x in turns for y in x.operands for r in _holders(y, activation))
    for turn, given, rank in arrivals:
        earlier = reach([given], ranks.is_off)
        for other in (x for x in turn.operands if x not in earlier):
            needed = [x for x in missing.operands if (x.site, x.shape) == (other.site, other.shape)]
            # If the rank has what it needs in another turn, the activation is where it belongs.
            held = [x for x in ranks.nodes[other.site] for y in needed if rank in _holders(x, y)]
            if held and other not in held:
                return _chooser(other, ranks)
        return next((x for x in reversed(earlier) if x.primitives & SENDS), None)
    # What the last turn makes has no turn left to arrive in.
    if _holders(ranks.nodes[activation.site][-1], activation):
        ticks = (x for x in reach(turns, lambda x: True) if x.name == "iota")
        return next((x for x in ticks if any(not y.shape for y in ranks.users[x])), None)
    return None


def gate(nodes: list[Node], ranks: Matching) -> Node | None:
    """What decides which stages and turns count, in a sum of terms that are all right."""
    if any(x.name == "ppermute" for x in reach(nodes, ranks.is_off)):
        terms = reach(nodes, lambda x: x in nodes or not (x.shape or "psum" in x.primitives))
        choices = (x for x in reversed(terms) if x.name == "select_n" and x.is_data)
        for mask in (y for x in choices for y in x.operands):
            if mask.array.dtype == bool and mask.is_index and not mask.is_data:
                return _chooser(mask, ranks)
    return None


def _chooser(node: Node, ranks: Matching) -> Node:
    """The first arithmetic on rank and turn that only this value needs, or else what picks it."""
    turns = collections.Counter(x.source for x in ranks.matches)

    def varies(x: Node) -> bool:
        return (turns[x.source] > 1 or not ranks.matches[x]) and not x.primitives & SENDS

    route = reach([node], varies)
    lines = {x.site.line for x in route}
    others = (x for x in ranks.matches if x.site.line not in lines and not x.site.backward)
    shared = {y.site.line for x in others for y in x.operands if y.source != node.source}
    own = [x for x in route if x.site.line not in shared and x.operands and x.name != "pvary"]
    picks = [x for x in reversed(route) if x.primitives & READS]
    same = [x for x in route if x.is_data and ranks.matches[x]]
    return [*(x for x in own if x.is_index or not x.is_data), *picks, *same, node][0]


def _holders(node: Node, twin: Twin) -> list[int]:
    """The ranks whose block of the node is the twin."""
    blocks = node.array.reshape(-1, *node.shape) if node.shape == twin.shape else ()
    sketches = enumerate(sketch(numbers(x)) for x in blocks)
    return [rank for rank, x in sketches if equals(x, twin.sketch, twin.tolerance)]
