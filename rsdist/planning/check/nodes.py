"""Each turn of each recorded value, in the order of the run, with what it was computed from."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from rsdist.planning.check.results import last_bits
from rsdist.planning.check.sites import Site
from rsdist.planning.check.tracing import Value

# Among the primitives of a value that only some ranks use.
BRANCH = "cond"


@dataclasses.dataclass(eq=False)
class Node:
    """`arrays` has one for each sample of rounding, with a leading dimension for each of `axes`.

    All turns of a value have the same `source`. It `is_data` if an argument reaches it,
    `is_index` if it is arithmetic on the rank, and `is_constant` if it is any other scalar.
    Its `literals` are the numbers that Python gives it.
    """

    order: int
    source: int
    site: Site
    name: str
    axes: list[Hashable]
    arrays: list[np.ndarray]
    operands: list["Node"]
    primitives: set[str]
    literals: tuple[str, ...]

    def __post_init__(self) -> None:
        self.array, self.shape = self.arrays[0], self.arrays[0].shape[len(self.axes) :]
        self.is_data: bool = "argument" in self.primitives or any(x.is_data for x in self.operands)
        is_ranked = "axis_index" in self.primitives or any(x.is_index for x in self.operands)
        self.is_index: bool = is_ranked and not (self.is_data and last_bits(self.array))
        self.is_constant = not (self.is_data or self.is_index or self.shape)
        self.is_gradient: bool = self.site.backward or any(x.is_gradient for x in self.operands)


def unroll(watched: dict[int, Value], runs: Sequence[Any], results: dict[str, Value]) -> Any:
    """All nodes, and those of each result. An operand is its value's latest turn so far."""
    turns = []
    for stacked, (array, live) in runs[0].items():
        path = watched[stacked[0]].path
        loops = {x: size for x, size in zip(path, array.shape, strict=False) if type(x) is int}
        rows = enumerate(stacked)
        for numbers, (row, order) in itertools.product(np.ndindex(*loops.values()), rows):
            time = [*zip(map(abs, loops), numbers, strict=True), (order, 0)]
            slots = {x: n if x > 0 else ~n for x, n in zip(loops, numbers, strict=True)}
            index = (*(slots[x] if type(x) is int else slice(None) for x in path),)
            if live is None or live[index].any():
                arrays = [run[stacked][0][*index, row, ...] for run in runs]
                turns.append((time, watched[order], arrays, live is None or live[index].all()))
    nodes, latest = list[Node](), dict[int, Node]()
    sources = functools.cache(lambda value, fresh: _sources(value.inputs, watched, fresh))
    for time, value, arrays, is_shared in sorted(turns, key=lambda turn: turn[0]):
        orders, names, literals = sources(value, tuple(loop for loop, number in time if not number))
        operands = [latest[order] for order in orders if order in latest]
        axes, names = [x[0] for x in value.path if type(x) is list], {value.name, *names}
        names |= set() if is_shared else {BRANCH}
        origin = value.order, value.site, value.name
        nodes.append(Node(len(nodes), *origin, axes, arrays, operands, names, literals))
        latest[value.order] = nodes[-1]
    ends = {name: _sources([value], watched, ())[0] for name, value in results.items()}
    return nodes, {name: [latest[x] for x in ends[name] if x in latest] for name in ends}


def _sources(values: list[Value], records: Any, fresh: Sequence[int]) -> Any:
    """The nearest recorded values, and the primitives and literals on the way.

    The loops that are `fresh` are in their first turn.
    """
    seen, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            if value.order not in records:
                waiting += value.inputs[:1] if value.loop in fresh else value.inputs
    orders = sorted(x.order for x in seen if x.order in records)
    literals = tuple(sorted(str(x.array) for x in seen if not (x.name or x.inputs)))
    return orders, {x.name for x in seen if x.order not in records}, literals


def reach(
    start: Iterable[Any],
    holds: Callable[[Any], bool],
    step: Callable[[Any], list[Any]] = lambda x: x.operands,
) -> list[Any]:
    """These values, their operands and so on, as long as each `holds`. The earliest come first."""
    found, waiting = set(), list(start)
    while waiting:
        if (value := waiting.pop()) not in found and holds(value):
            found.add(value)
            waiting += step(value)
    return sorted(found, key=lambda x: x.order)
