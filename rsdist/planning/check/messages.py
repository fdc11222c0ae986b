"""Quotes the faulty line, and says what it does, the likely fix, and what its operands are."""

import linecache
import os
from collections.abc import Hashable, Sequence

from rsdist.planning.check import rings, sums
from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node
from rsdist.planning.check.sites import Site
from rsdist.planning.check.tracing import COLLECTIVES, READS, SENDS, SUMS

_ADDS = {"add", "sub", "add_any"}
_REDUCTIONS = SUMS | {"reduce_max", "reduce_min", "argmax", "argmin", "sort", "top_k"}
_TEXTS = {
    "random": "draws random numbers, as for dropout, for each rank of {over}.\nPass in a key for "
    "each example and jax.vmap over them, or draw for the whole array and take this rank's block.",
    "number": "gives another number on the ranks of {over} than on one device, for line {use}.\nA "
    "split dimension's whole length is rsdist.size({name}) * the local one.",
    "turns": "ends the loop before the last stage of {over} has its input.\nA pipeline needs "
    "rsdist.size({name}) - 1 more turns than it has microbatches.",
    "hops": "ends the ring before each block of {over} has been on each rank.\nA ring needs "
    "rsdist.size({name}) - 1 sends, and uses what the last one brings.",
    "keyed": "makes another key on a stage of {over} than one device does.\nFold in the numbers of "
    "the microbatch and the layer, not the tick or the rank.",
    "counted": "lets other ranks or turns of {over} count than one device does.\nCheck which rank "
    "holds the result, and the turns in which it works on nothing.",
    "omitted": "sums gradients over {over}, but leaves out one that is partial too.\nSum the "
    "gradient of each value that the ranks share.",
    "merged": "merges the ranks' own results over {over} into another value than one device has.\n"
    "Check the op, and what weighs or picks each rank's result.",
    "cut": "keeps the gradient from crossing between the ranks of {over}.\nRemove the "
    "stop_gradient: a collective's derivative returns to each rank what it is owed.",
    "partial": "leaves a partial {kind} over {over}, and the ranks are not joined{until}.\n{fix}.",
    "added": "adds a partial {kind} over {over} (line {line}) to a value that is whole on each "
    "rank.\n{fix}.",
    "used": "uses a partial {kind} over {over} (line {line}) as if it were whole.\n{fix}.",
    "scaled": "gives {scale:.3g} times what one device has.\nLook for a sum over {over} that "
    "should be a mean or the reverse, a local size, or a second sum: jax.grad may have made one.",
    "map": "joins the ranks' results into another array than one device has.\nCheck that "
    "out_specs says how each result is split over {over}, and that the others are reduced.",
    "moved": "puts the right numbers in other places over {over}.\nCheck the direction, the "
    "offset, the dimension, the order of the axes, and that all that belongs together is sent.",
    "lagging": "stays on its rank of {over}, but meets values that travel.\n"
    "Check that all that belongs together is sent, or is picked by turn and rank.",
    "gathered": "makes a value whole over {over}, which later lines take for a rank's part.\n"
    "Check that none sums it over the ranks, and that its gradient reaches the gather.",
    "size": "gives another number on the ranks of {over} than on one device.\nA split dimension's "
    "whole length is rsdist.size({name}) * the local one.",
    "index": "gives other positions on the ranks of {over} than on one device.\nIn a split "
    "dimension, they start at rsdist.rank({name}) * the local length.",
    "offset": "gives other positions on the ranks of {over} than on one device.\nCheck the rank's "
    "axis, the length that multiplies it, and that it counts in the direction of what is sent.",
    "joined": "joins the ranks of {over} into a value that one device does not have.\nCheck the "
    "op, the root and the axes, and that the ranks hold terms of one value, not different shards.",
    "derived": "sums the gradients of the ranks of {over}, since JAX takes a value for shared.\n"
    'For each rank\'s own gradient, pass it through jax.lax.pcast(x, {name}, to="varying") first.',
    "split": "reduces only this rank's part of what is split over {over}.\nJoin the ranks "
    "at once with rsdist.all_reduce(..., {name}) and the same op, or gather the operand.",
    "other": "is the first whose ranks over {over} do not make up one device's value.\nCheck that "
    "its operands are split and sent alike, and that it needs no size or data of other ranks.",
}


def quoted(axes: Sequence[Hashable]) -> str:
    return " and ".join(f'"{axis}"' for axis in axes)


def explanation(node: Node, site: Site, axes: Sequence[Hashable], ranks: Matching) -> str:
    match, names = ranks.matches[node], node.primitives
    term = next((x for x in [node, *node.operands] if ranks.is_partial(x)), None)
    data = [ranks.matches[x] for x in node.operands if x.is_data]
    is_split = all(data) and any("split" in x.joins for x in data if x)
    forward = {y for x in ranks.nodes[node.site.forward] for y in x.primitives}
    is_stopped = "stop_gradient" in names and "reduce_max" not in names  # A softmax has one too.
    is_defined = site.line not in (x.line for x in (node.site, *node.site.callers))
    seeded = ranks.users[node] if node.is_data and node.is_index else []
    unmatched = [x for x in node.operands if not ranks.matches[x]]
    cases = {
        "hops": rings.stops_early(node, ranks),
        "keyed": node.name == "random_fold_in" and ranks.is_staged,
        "random": any(y.startswith("random_") for x in [node, *seeded] for y in x.primitives),
        "number": is_defined and ranks.has_other_literals(node),
        "turns": node.name == "iota" and match,
        "counted": node.array.dtype == bool and node.is_index and not node.shape,
        "omitted": sums.completes(node, ranks) and not ranks.is_off(node),
        "cut": node.name == "stop_gradient" or (is_stopped and not match),
        "partial": term is node,
        "scaled": match and match.scale != 1,
        "map": "shard_map" in names,
        "gathered": match and names & SENDS,
        "lagging": match or rings.stays_home(node, ranks),
        "split": names & _REDUCTIONS and is_split and not (term or "psum" in names),
        "derived": node.name == "psum" and "pvary" in forward and not forward & COLLECTIVES,
        "joined": "psum" in names and not term,
        "moved": names & {*SENDS, "concatenate"} or (node.is_data and ranks.is_moved(node)),
        "added": term and names & _ADDS and not names & {"mul", "div", *READS},
        "used": term,
        "merged": any(x.primitives & {"all_gather", "pmax"} for x in unmatched),
        "offset": node.is_index,
        "size": node.is_constant,
        "index": not node.is_data,
        "other": True,
    }
    name, term = quoted(axes) if len(axes) == 1 else str(tuple(axes)), term or node
    is_mean = (partial := ranks.matches[term]) and partial.scale != 1
    verb, kind, op = ("Average", "mean", ', op="mean"') if is_mean else ("Sum", "sum", "")
    fix = f"{verb} first: rsdist.all_reduce({_expression(term)}, {name}{op})"
    fix = f"Add {name} to the axes of this reduction" if "psum" in term.primitives else fix
    by_hand = f"{verb} this gradient over {name}: JAX does not in a custom_vjp or without check_vma"
    fix = by_hand if node.site.backward or term.site.backward else fix
    # The sum may as well have been meant for the line that needs it.
    user = sums.user(node, ranks) if term is node else None
    until = f" before line {user.site.lineno} uses it" if user else ""
    line, scale = (sums.origin(term, ranks) or term).site.lineno, match and match.scale
    words = {"name": name, "kind": kind, "fix": fix, "line": line, "scale": scale, "until": until}
    text = _TEXTS[next(case for case in cases if cases[case])]
    text = text.format(over=quoted(axes), use=node.site.lineno, **words)
    lines = [f"{os.path.basename(site.filename or '')}:{site.lineno}    {_line(site).strip()}"]
    lines += ["in the backward pass, " * node.site.backward + text]
    # What has the node's own site is from inside the library that it calls.
    operands = [x for x in node.operands if x.site != node.site and x.name != "axis_index"]
    lines += dict.fromkeys(_operand(x, axes, ranks) for x in operands[:6])
    return "\n".join(lines)


def _line(site: Site) -> str:
    return linecache.getline(site.filename or "", site.lineno or 0)


def _expression(node: Node) -> str:
    return _line(node.site).encode()[slice(*node.site.columns)].decode(errors="replace") or "..."


def _operand(node: Node, axes: Sequence[Hashable], ranks: Matching) -> str:
    name = f"{'a gradient at ' * node.site.backward}{_expression(node)} (line {node.site.lineno})"
    name = "an argument" if node.primitives & {"block", "argument"} else name
    state = "in other places" if ranks.is_moved(node) else "like no value of one device"
    if match := ranks.matches[node]:
        pairs = zip(match.joins, node.axes, strict=False)
        joins = [f'{join} over "{axis}"' for join, axis in pairs if axis in axes]
        state = ", ".join(joins or ["whole"]) + f", times {match.scale:.3g}" * (match.scale != 1)
    return f"  {name}, of shape {node.shape}: {state}"
