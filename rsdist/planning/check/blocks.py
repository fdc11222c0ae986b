"""Finds what takes a rank's block for the whole array: positions, random numbers or a maximum."""

import functools
import operator

from rsdist.planning.check import routes
from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node, reach
from rsdist.planning.check.results import last_bits
from rsdist.planning.check.tracing import COLLECTIVES

_CHOICES = {"reduce_max", "reduce_min", "argmax", "argmin", "top_k", "cumsum", "sort"}
_CHOICES |= {"scatter-max", "scatter-min"}
_JOINS = COLLECTIVES | {"pmax", "pmin"}
_SPREADS = {"pvary", "broadcast_in_dim", "convert_element_type", "mul"}


def local(before: list[Node], ranks: Matching) -> Node | None:
    """The first of these values that does so, or what then merges the ranks' results."""
    for node in (x for x in before if not ranks.matches[x]):
        data = [x for x in node.operands if x.is_data]
        # In a pipeline, right random numbers come in other turns.
        has_other_turns = len(ranks.nodes[node.site]) != len(ranks.twins[node.site])
        if "random_bits" in node.primitives and not has_other_turns:
            keys = (x for x in reach([node], ranks.is_off) if not last_bits(x.array))
            return next((x for x in keys if x.is_index and x.is_data), node)
        if node.name == "iota" and (found := _unplaced(node, before, ranks)):
            return found
        # Positions that are whole need no rank, so it is that of another axis.
        is_whole = node.shape and any(x.shape == node.shape for x in ranks.twins[node.site])
        if node.name == "add" and node.is_index and is_whole and not has_other_turns:
            return routes.misplacer([node], ranks)
        if node.name == "reshape" and is_whole and _is_interleaved(node, ranks):
            return node
        is_choice = node.primitives & _CHOICES and not node.site.backward
        if is_choice and data and not any(map(ranks.is_off, data)):
            return _merge(node, ranks)
    return None


def _unplaced(node: Node, before: list[Node], ranks: Matching) -> Node | None:
    """Positions within a block are right once the rank is added, or as distances."""
    own = ranks.later([node], lambda x: x.name in _SPREADS and not (x.is_data or x.is_index))
    users = [y for x in own for y in ranks.users[x] if y not in own]

    def places(x: Node) -> bool:
        is_other = x.shape and not (x.is_data or x.is_index or x in own or ranks.matches[x])
        return bool(is_other or (x.is_index and not x.shape))

    right = [x for x in users if x.name in ("add", "sub") and any(map(places, x.operands))]
    right += [x for x in users if x.array.dtype == bool and {*x.operands} <= {*own}]
    wrong = [x for x in before if x in users and x not in right and x.shape]
    is_block = any(x.shape != node.shape for x in ranks.twins[node.site])
    if is_block and wrong and len({x.source for x in wrong}) == len(wrong):
        return wrong[0] if right else node
    return None


def _is_interleaved(node: Node, ranks: Matching) -> bool:
    """Whether it only rearranges right blocks that were gathered."""
    moves = reach([node], ranks.is_off)
    is_gathered = moves[0].name.startswith("all_gather")
    return is_gathered and all(x.name in ("reshape", "transpose") for x in moves[1:])


def _merge(node: Node, ranks: Matching) -> Node:
    """A rank's own result is right so far, if the ranks go on to merge theirs."""
    line = ranks.later([node], lambda x: x.site.line == node.site.line)
    for user in sorted({y for x in line for y in ranks.users[x]}, key=lambda x: x.order):
        if user.name == "all_gather":
            part = [user]
        elif user.primitives & _JOINS:
            return user
        else:
            own = {*ranks.later(line, functools.partial(operator.is_not, user))}
            part = [x for x in reach(user.operands, ranks.is_off) if x not in own]
        if joins := [x for x in part if x.primitives & _JOINS]:
            masks = [x for x in part if x.is_index and x.array.dtype == bool]
            shifts = [x for x in joins if "ppermute" in x.primitives]
            return [*masks, *shifts, *ranks.later(joins[:1], ranks.is_off)[1:], *joins][0]
    return node
