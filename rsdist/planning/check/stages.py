"""Follows a pipeline, in which one rank in one turn holds a whole value of one device."""

import collections

from rsdist.planning.check import rings
from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.tracing import SENDS
from rsdist.planning.check.twins import Twin, equals, numbers, sketch


def misfeeder(missing: Twin, ranks: Matching) -> Node | None:
    """Why no stage takes a right activation further: where it goes, or what it meets."""
    turns = [x for x in ranks.nodes[missing.site] if x.name == missing.name]
    sends = [x for x in reach(turns, ranks.is_off) if x.primitives & SENDS]
    inputs = ranks.scattered(missing)
    if not (turns[1:] and sends and inputs and turns[0].shape == missing.shape):
        return None
    activation = max(inputs, key=lambda x: len(reach([x], lambda y: y.is_data)))
    arrivals = ((x, y, r) for x in turns for y in x.operands for r in _holders(y, activation))
    for turn, given, rank in arrivals:
        # Activations go to the next stage, and their gradients back.
        for send in [x for x in reach([given], ranks.is_off) if x in sends][-1:]:
            if not rings.moves(send, -1 if send.is_gradient else 1, wraps=False):
                return send
        first = _parting(turn, missing, rank, ranks, given)
        return first if first is not turn else None
    # What the last turn makes has no turn left to arrive in.
    if _holders(ranks.nodes[activation.site][-1], activation):
        ticks = (x for x in reach(turns, lambda x: True) if x.name == "iota")
        return next((x for x in ticks if any(not y.shape for y in ranks.users[x])), None)
    return None


def _parting(node: Node, twin: Twin, rank: int, ranks: Matching, right: Node) -> Node:
    """Where the rank, in this turn, first computes something else than one device does."""
    for x in (x for x in node.operands if not x.primitives & SENDS and x is not right):
        needed = [y for y in twin.operands if (y.site, y.name) == (x.site, x.name)]
        whole = match.twins if (match := ranks.matches[x]) else ()
        if needed and not any(y in whole or rank in _holders(x, y) for y in needed):
            if x.name == "iota" and x.shape < needed[-1].shape:
                return x
            # Ticks, ranks and a stage's stacks of weights are never like one device's.
            first = _parting(x, needed[-1], rank, ranks, right)
            if x.operands and (x.shape == needed[-1].shape or not first.is_data):
                return first
    return node


def gate(nodes: list[Node], ranks: Matching) -> Node | None:
    """What decides which stages and turns count, in a sum of terms that are all right."""
    # A collective with a root makes that choice itself.
    is_rooted = any(x.is_index and not x.is_data for x in ranks.nodes[nodes[0].site])
    if not is_rooted and any(x.name == "ppermute" for x in reach(nodes, lambda x: True)):
        terms = reach(nodes, lambda x: x in nodes or not (x.shape or "psum" in x.primitives))
        choices = (x for x in reversed(terms) if x.name == "select_n" and x.is_data)
        for mask in (y for x in choices for y in x.operands):
            if mask.array.dtype == bool and mask.is_index and not mask.is_data:
                return _chooser(mask, ranks)
    return None


def _chooser(node: Node, ranks: Matching) -> Node:
    """The first arithmetic on rank and turn that only this mask needs."""
    turns = collections.Counter(x.source for x in ranks.matches)

    def varies(x: Node) -> bool:
        return (turns[x.source] > 1 or not ranks.matches[x]) and not x.primitives & SENDS

    route = reach([node], varies)
    lines = {x.site.line for x in route}
    others = (x for x in ranks.matches if x.site.line not in lines and not x.site.backward)
    shared = {y.site.line for x in others for y in x.operands if y.source != node.source}
    own = [x for x in route if x.site.line not in shared and x.operands and x.name != "pvary"]
    return next((x for x in own if x.is_index or not x.is_data), node)


def _holders(node: Node, twin: Twin) -> list[int]:
    """The ranks whose block of the node is the twin."""
    blocks = node.array.reshape(-1, *node.shape) if node.shape == twin.shape else ()
    sketches = enumerate(sketch(numbers(x)) for x in blocks)
    return [rank for rank, x in sketches if equals(x, twin.sketch, twin.tolerance)]
