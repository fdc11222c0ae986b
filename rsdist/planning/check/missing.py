"""Finds the first value of one device that a wrong result needs, and that no rank computes."""

import collections
from collections.abc import Sequence

from rsdist.planning.check.matching import Matching
from rsdist.planning.check.results import norm
from rsdist.planning.check.twins import Twin

# A right result of these says nothing of their operands, of which they ignore a part or the scale.
_FORGIVES = {"slice", "dynamic_slice", "gather", "split", "sqrt", "rsqrt", "sign", "argmax"}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}


def first_missing(results: Sequence[Twin], twins: list[Twin], ranks: Matching) -> Twin | None:
    cleared, turns = _cleared(twins, ranks), collections.defaultdict(list)
    doubtful = [x for x in twins if not (x in ranks.scales and x.is_telling)]
    for twin in doubtful:
        turns[twin.source].append(twin)
    # An operand from a loop stands for all of its turns.
    needed, waiting = set(), [x.source for x in results]
    while waiting:
        if (source := waiting.pop()) not in needed:
            needed.add(source)
            waiting += [y.source for x in turns[source] for y in x.operands]
    sites = {node.site for node, match in ranks.matches.items() if not match}
    suspects = (x for x in doubtful if x.is_telling and x.source in needed and x.site in sites)
    # JAX returns constants from a map for its backward pass, in a layout of its own.
    suspects = (x for x in suspects if x.is_data or x.name != "shard_map")
    return next((x for x in suspects if x not in ranks.found and x not in cleared), None)


def _cleared(twins: list[Twin], ranks: Matching) -> set[Twin]:
    """A right step lacks many values, as ring attention does its weights, but not their results."""
    cleared, used, doubted = set[Twin](), set[Twin](), set[Twin]()
    # A right turn of a loop says nothing of what another turn takes from the same operand.
    unfinished = {(x.source, y) for x in twins if x not in ranks.found for y in x.operands}
    for twin in reversed(twins):
        is_right = twin in cleared or _vouches(twin, ranks)
        # What only right values use is not at fault, even if they ignore a part of it.
        if twin in used and twin not in doubted and twin not in ranks.scales:
            cleared.add(twin)
        alike = [x for x in twin.operands if x.site.backward == twin.site.backward and x.is_data]
        (used if twin in cleared or (is_right and twin in ranks.scales) else doubted).update(alike)
        if is_right and not twin.primitives & _FORGIVES:
            lacking = [x for x in twin.operands if x not in ranks.found or not x.is_telling]
            lacking = [x for x in lacking if not (twin in ranks.found and _ignores(twin, x))]
            # To have a value among others does not show that its mask keeps the others out.
            is_loose = twin in ranks.found and twin not in ranks.scales
            lacking = [x for x in lacking if x.is_data or x.is_varied or not is_loose]
            lacking = [x for x in lacking if not (is_loose and (twin.source, x) in unfinished)]
            cleared.update(x for x in lacking if x.site.backward == twin.site.backward)
        elif is_right and twin.name == "gather":
            cleared.update(x for x in twin.operands if x.is_index)
        elif twin.name == "concatenate" and sum(x.is_data for x in twin.operands) > 1:
            # What a rank's slice lacks, its neighbour may send.
            cleared.update(x for x in twin.operands if x.name == "slice")
        elif twin.is_index and twin.is_varied:
            # Positions within a block are not at fault once the rank is added to them.
            cleared.update(x for x in twin.operands if not x.is_data and not x.is_index)
    return cleared


def _ignores(twin: Twin, operand: Twin) -> bool:
    """Whether it can look right with a wrong operand: a masked one, or a small term as in Adam."""
    if twin.name in ("add", "sub"):
        return norm(operand.sketch) < 0.01 * norm(twin.sketch)
    return twin.name == "mul" and any(x.has_zeros for x in twin.operands if x is not operand)


def _vouches(twin: Twin, ranks: Matching) -> bool:
    """Whether it is found beyond chance, and could not be so with wrong operands."""
    is_sure = twin.is_telling and len(twin.sizes) > (4 if twin.is_data else 0)
    is_scaled = ranks.scales.get(twin, 1) != 1 and not twin.site.backward
    return twin in ranks.found and is_sure and not (is_scaled or twin.primitives & _REDUCTIONS)
