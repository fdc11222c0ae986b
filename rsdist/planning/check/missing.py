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
    cleared, turns = _cleared(twins, ranks, results), collections.defaultdict(list)
    doubtful = [x for x in twins if not (x in ranks.scales and x.is_telling)]
    for twin in doubtful:
        turns[twin.source].append(twin)
    # An operand from a loop stands for all of its turns.
    needed, waiting = set(), [x.source for x in results]
    while waiting:
        if (source := waiting.pop()) not in needed:
            needed.add(source)
            waiting += [y.source for x in turns[source] for y in x.operands]
    # A stage's sum over its own layers is another one, though all its terms are right.
    is_piped = any(x.name == "ppermute" for x in ranks.matches)
    for twin in (x for x in twins if is_piped and not x.shape and x not in ranks.found):
        terms = [x for x in twin.operands if x.is_data and x not in ranks.scales]
        is_staged = terms and len(ranks.nodes[twin.site]) > 1
        if is_staged and all(x in ranks.found or (x in cleared and not x.shape) for x in terms):
            cleared.add(twin)
    sites = {node.site for node, match in ranks.matches.items() if not match}
    suspects = (x for x in doubtful if x.is_telling and x.source in needed and x.site in sites)
    # JAX returns constants from a map for its backward pass, in a layout of its own.
    suspects = (x for x in suspects if x.is_data or x.name != "shard_map")
    suspects = (x for x in suspects if x not in ranks.found and x not in cleared)
    lacking = [x for x in suspects if not _is_spread(x, ranks)]
    # A right loss vouches for the forward pass.
    losses = (x for x in twins if x.name == "shard_map" and x.is_data and not x.shape)
    is_right = any(ranks.scales.get(x) == 1 and not x.site.backward for x in losses)
    return next(iter([x for x in lacking if is_right and x.site.backward] + lacking), None)


def _is_spread(twin: Twin, ranks: Matching) -> bool:
    """Whether it only repeats right positions, which changes how often each occurs."""
    is_repeat = twin.name in ("pvary", "broadcast_in_dim") and not twin.is_data
    return is_repeat and all(x in ranks.found for x in twin.operands)


def _cleared(twins: list[Twin], ranks: Matching, results: Sequence[Twin]) -> set[Twin]:
    """A right step lacks many values, as ring attention does its weights, but not their results.

    One use that shows a value to be right clears it. So do all uses together, if all are right.
    """
    cleared, shown, covered, doubted, used = set(), set(), set(), set(), set(results)
    for twin in reversed(twins):
        is_right, is_exact = _vouches(twin, ranks), twin in ranks.scales
        if not is_exact and (twin in shown or (twin in covered and twin not in doubted)):
            cleared.add(twin)
        for x in (x for x in twin.operands if x.site.backward == twin.site.backward):
            if (is_right if is_exact else twin in shown) and not _ignores(twin, x):
                shown.add(x)
            if twin in cleared or (is_right and (is_exact or not _ignores(twin, x))):
                covered.add(x)
            elif twin in used:
                doubted.add(x)
            if twin.name != "shard_map" or twin in results:
                used.add(x)
        if twin.name == "concatenate" and sum(x.is_data for x in twin.operands) > 1:
            # What a rank's slice lacks, its neighbour may send.
            cleared.update(x for x in twin.operands if x.name == "slice")
        elif twin.is_index and twin.is_varied:
            # Positions within a block are not at fault once the rank is added to them.
            cleared.update(x for x in twin.operands if not x.is_data and not x.is_index)
    # What only the backward pass uses is JAX's own arithmetic.
    for twin in twins:
        if twin not in used and any(x in cleared and x not in ranks.found for x in twin.operands):
            cleared.add(twin)
    return cleared


def _ignores(twin: Twin, operand: Twin) -> bool:
    """Whether it can look right with a wrong operand: a masked one, or a small term as in Adam."""
    if operand.is_index and (twin.name == "gather" or (twin.name == "slice" and operand.is_data)):
        return False
    if twin.primitives & _FORGIVES or (operand.tolerance and not twin.tolerance):
        return True
    if twin.name in ("add", "sub"):
        return norm(operand.sketch) < 0.01 * norm(twin.sketch)
    is_masked = twin.name == "mul" and any(x.has_zeros for x in twin.operands if x is not operand)
    return is_masked or (twin.name == "select_n" and operand.is_data)


def _vouches(twin: Twin, ranks: Matching) -> bool:
    """Whether it is found beyond chance, and could not be so with wrong operands."""
    is_sure = twin.is_telling and len(twin.sizes) > (4 if twin.is_data else 0)
    is_scaled = ranks.scales.get(twin, 1) != 1 and not twin.site.backward
    return twin in ranks.found and is_sure and not (is_scaled or twin.primitives & _REDUCTIONS)
