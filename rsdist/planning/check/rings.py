"""Follows a ring, in which every block visits every rank, with all that belongs to it."""

import numpy as np

from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.tracing import SENDS
from rsdist.planning.check.twins import Twin


def fault(missing: Twin, nodes: list[Node], lost: list[Node], ranks: Matching) -> Node | None:
    """What is wrong with the way that the blocks travel, if the `missing` value depends on that."""
    if ranks.is_staged or missing.site.backward:
        return None
    forward = [x for x in lost if not x.site.backward]
    sends = [x for x in forward if _is_send(x) and any(map(_is_send, x.operands + ranks.users[x]))]
    if not sends:
        return None
    before = reach(ranks.nodes[missing.site], lambda x: not ranks.matches[x])
    if missing.is_data and {*sends}.isdisjoint(before):
        return None
    steps = [next((n for n in range(1, _size(x)) if moves(x, n)), None) for x in sends]
    for send, step in zip(sends, steps, strict=True):
        if not step or 2 * steps.count(step) < len(steps) or stops_early(send, ranks):
            return send
    if not any(x in forward and not _is_send(x) for x in ranks.users[sends[0]]):
        return nodes[-1]  # Each turn's result replaces the one before.
    needed = {x.site for x in reach(missing.operands, lambda x: x not in ranks.found)}
    return next((x for x in forward if x.site in needed and stays_home(x, ranks)), None)


def stays_home(node: Node, ranks: Matching) -> bool:
    """Whether it is a mask from data that is never sent, in a step that sends blocks round."""
    if not (node.is_data and node.array.dtype == bool) or ranks.is_staged:
        return False
    moving = ranks.later([*filter(_is_send, ranks.matches)], lambda x: True)
    is_ring = any(_is_send(x) and any(map(_is_send, x.operands)) for x in moving)
    return is_ring and not any((x.site, x.name) == (node.site, node.name) for x in moving)


def deserter(nodes: list[Node], ranks: Matching) -> Node | None:
    """The send that changes one factor of a product in each turn, and leaves the other behind."""
    fixed = [x for x in nodes[0].operands if all(x in y.operands for y in nodes)]
    joins = [y for x in fixed if x.is_data and (match := ranks.matches[x]) for y in match.joins]
    is_sent = any(x.primitives & SENDS for x in nodes[-1].operands)
    if len(nodes) > 1 and nodes[0].name == "dot_general" and "split" in joins and not is_sent:
        return next(filter(_is_send, reach(nodes, lambda x: not ranks.matches[x])), None)
    return None


def stops_early(send: Node, ranks: Matching) -> bool:
    """Whether the blocks that it starts on their way are used on fewer ranks than there are."""
    is_first = _is_send(send) and not any(map(_is_send, send.operands))
    hops = ranks.later([send], _is_send) if is_first else []
    used = [x for x in hops if any(not (_is_send(y) or y.site.backward) for y in ranks.users[x])]
    return len(hops) > 1 and hops[: len(used)] == used and 0 < len(used) < _size(send) - 1


def moves(send: Node, count: int, wraps: bool = True) -> bool:
    """Whether it moves the blocks by `count` ranks. Unless it `wraps`, some ranks may get zeros."""
    given = [x.array for x in send.operands[-1:] if x.shape == send.shape and send.array.any()]
    rolled = (np.roll(x, count, axis) for x in given for axis in range(len(send.axes)))
    arrived = (send.array != 0) | wraps
    return any(np.array_equal(x[arrived], send.array[arrived]) for x in rolled)


def _is_send(node: Node) -> bool:
    return node.name == "ppermute"


def _size(send: Node) -> int:
    return max(send.array.shape[: len(send.axes)])
