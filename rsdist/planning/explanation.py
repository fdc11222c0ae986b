"""The table that `explain` returns."""

import dataclasses
from collections.abc import Iterator

from rsdist import table
from rsdist.planning.findings import duration
from rsdist.planning.memory import Buffer
from rsdist.table import size_text

_WORDS = {"operation", "dtype", "axes", "pass", "overlapped", "source", "transport"}
# These columns move below the table if all rows agree in them.
_COMMON = "dtype", "machines", "transport"


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective of a compiled program.

    Attributes:
        operation: Such as "all_reduce". It is what the compiler runs, which may not be what was
            called: `rsdist.broadcast` is an all_reduce.
        dtype: The name of the type that is sent; several, with commas, if the compiler joined them.
        group_size: How many ranks act together. For "permute", how many its pairs link together.
        bytes: The size of what one rank puts in, each time.
        times: How often a step runs it, if its branch is taken. None in a loop whose length the
            compiler does not know.
        inside: "loop" or "branch" for each that surrounds it, the outermost first.
        source: The call that it came from, as "function:line", if possible outside installed
            libraries; failing that, the call that made its input, if that is known.
        transport: What carries it: "shared memory", "Gloo", "NCCL", or else "XLA", as between the
            CPU devices of a single process.
        axes: The mesh axes along which the ranks that act together differ, in the mesh's order.
        link_bytes: What the busiest rank sends or receives each time, by the bus-bandwidth factors
            of nccl-tests.
        machines: How many machines a group spans, at most.
        overlapped: Whether the schedule has a matmul, a convolution or a custom kernel between its
            start and its end. None on CPUs.
        seconds: How long it takes each time, by estimate. None on CPUs.
        waiting_seconds: How long the GPU computes nothing because of it, each time. That includes
            any time in the queue behind other collectives. None on CPUs.
        phase: "forward" or "backward" within a gradient, else "". What `jax.checkpoint` computes
            again counts as backward.
    """

    operation: str
    dtype: str
    group_size: int
    bytes: int
    times: int | None
    inside: tuple[str, ...]
    source: str
    transport: str = "XLA"
    axes: tuple[str, ...] = ()
    link_bytes: int = 0
    machines: int = 1
    overlapped: bool | None = None
    seconds: float | None = None
    waiting_seconds: float | None = None
    phase: str = ""


class Explanation(tuple[Collective, ...]):
    """A step's collectives in the program's order: a tuple that prints and displays as a table.

    All figures are for one device and one step. A loop counts by its trips, and the times and
    `flops` count the slowest branch.

    Attributes:
        seconds: The estimated time of a step. None on CPUs, and on GPUs that rsdist does not know.
        waiting_seconds: The part of that in which the GPU computes nothing.
        unknown: The kernels that could not be priced, and loops of unknown length. If there are
            any, `seconds` is a lower bound.
        flops: Those of matmuls, convolutions and attention. None where `seconds` is.
        network_bytes: What the busiest machine sends to others, counted as `total_bytes` is.
        memory_bytes: What a device holds while the step runs: arguments, constants, results and
            temporaries. A donated argument and the result in its place count once.
        largest: The `Buffer`s that make up the peak of memory, the largest first.
    """

    seconds: float | None = None
    waiting_seconds: float | None = None
    unknown: tuple[str, ...] = ()
    flops: int | None = None
    network_bytes: int = 0
    memory_bytes: int | None = None
    largest: tuple[Buffer, ...] = ()
    _findings: tuple[str, ...] = ()
    _timeline: str = ""

    @property
    def total_bytes(self) -> int:
        """What one rank puts in, counting every branch, and a loop of unknown length once."""
        return sum(row.bytes * _times(row) for row in self)

    @property
    def link_bytes(self) -> int:
        """What the busiest rank sends or receives in a step, counted as `total_bytes` is."""
        return sum(row.link_bytes * _times(row) for row in self)

    def __repr__(self) -> str:
        return "\n".join([table.as_text(*self._table()), *self._sentences()])

    def _repr_html_(self) -> str:
        paragraphs = "".join(map(table.as_paragraph, self._sentences()))
        return table.as_html(*self._table()) + paragraphs + self._timeline

    def _table(self) -> tuple[table.Columns, list[list[str]], str]:
        if not self:
            reason = "Ranks that share a device, as under vmap or simulate, need none."
            return {}, [], f"No collectives. {reason}"
        alike: dict[tuple[object, ...], list[Collective]] = {}
        for row in self:
            fixed = [cell for name, cell in _cells([row]).items() if name not in ("times", "waits")]
            key = *fixed, row.bytes, row.times is None, "branch" in row.inside
            alike.setdefault(key, []).append(row)
        rows = [*map(_cells, alike.values())]
        common = [name for name in _COMMON if len({row[name] for row in rows}) == 1]
        shown = [x for x in rows[0] if x not in common and any(row[x] for row in rows)]
        note = ", ".join(f"{name} = {rows[0][name]}" for name in common)
        columns = {name: "left" if name in _WORDS else "right" for name in shown}
        return columns, [[row[x] for x in shown] for row in rows], note and f"In all rows: {note}."

    def _sentences(self) -> Iterator[str]:
        branches = ", counting every branch" * any("branch" in row.inside for row in self)
        unknown = ", with each ? taken as 1" * any(row.times is None for row in self)
        if self:
            yield (
                f"{len(self)} collective{'s' * (len(self) != 1)}. Each rank puts in "
                f"{size_text(self.total_bytes)} a step, and its link carries "
                f"{size_text(self.link_bytes)}{branches}{unknown}."
            )
        if self.memory_bytes is not None:
            yield f"A device needs {size_text(self.memory_bytes)} of memory."
        yield from self._findings


def _times(row: Collective) -> int:
    return 1 if row.times is None else row.times


def _cells(alike: list[Collective]) -> dict[str, str]:
    """One line for collectives that differ only in when they run. Its wait is their mean."""
    row, times = alike[0], sum(map(_times, alike))
    waited = sum((each.waiting_seconds or 0) * _times(each) for each in alike)
    cells = {
        "operation": row.operation,
        "dtype": row.dtype,
        "axes": ", ".join(row.axes),
        "ranks": f"{row.group_size:,}",
        "machines": f"{row.machines:,}",
        "bytes": size_text(row.bytes),
        "link bytes": size_text(row.link_bytes),
        "times": "?" if row.times is None else f"{'≤' * ('branch' in row.inside)}{times:,}",
        "pass": row.phase,
        "overlapped": {True: "yes", False: "no", None: ""}[row.overlapped],
        "source": row.source,
        "transport": row.transport,
    }
    if row.seconds is not None:  # The times say what these two only hint at.
        del cells["link bytes"], cells["overlapped"]
        cells |= {"takes": duration(row.seconds), "waits": duration(waited / (times or 1))}
    return cells
