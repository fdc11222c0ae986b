"""Lists the collectives of a compiled step."""

import dataclasses
import functools
import html
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from rsdist.viz import hlo
from rsdist.viz.groups import axes_of

_OPERATIONS = {
    "all-gather": "all_gather",
    "all-reduce": "all_reduce",
    "all-to-all": "all_to_all",
    "collective-broadcast": "broadcast",
    "collective-permute": "permute",
    "ragged-all-to-all": "ragged_all_to_all",
    "reduce-scatter": "reduce_scatter",
    "send": "send",
}
# Each heading, and the side that its column keeps to.
_COLUMNS = {
    "operation": "left",
    "dtype": "left",
    "axes": "left",
    "group size": "right",
    "bytes": "right",
    "times": "right",
    "inside": "left",
    "source": "left",
    "transport": "left",
}


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective of a compiled program.

    Attributes:
        operation: Such as "all_reduce". It is what the compiler runs, which may not be what was
            called: `rsdist.broadcast` is an all_reduce of integers.
        dtype: The name of the type that is sent; several, with commas, if the compiler joined them.
        group_size: How many ranks act together. For "permute", how many its pairs link together.
        bytes: The size of what one rank puts in, each time.
        times: How often a step runs it, if its branch is taken. None in a loop whose length the
            compiler does not know.
        inside: "loop" or "branch" for each that surrounds it, the outermost first.
        source: The call outside rsdist that it came from, as "function:line", if that is known.
        transport: What carries it: "shared memory", "Gloo", "NCCL", or else "XLA", as between the
            CPU devices of a single process.
        axes: The mesh axes along which the ranks that act together differ, in the mesh's order.
    """

    operation: str
    dtype: str
    group_size: int
    bytes: int
    times: int | None
    inside: tuple[str, ...]
    source: str
    transport: str = dataclasses.field(default="XLA", compare=False)
    axes: tuple[str, ...] = dataclasses.field(default=(), compare=False)


class Explanation(tuple[Collective, ...]):
    """A step's collectives in the program's order: a tuple that prints and displays as a table."""

    @property
    def total_bytes(self) -> int:
        """What one rank puts in, counting every branch, and a loop of unknown length once."""
        return sum(row.bytes * (1 if row.times is None else row.times) for row in self)

    def __repr__(self) -> str:
        if not self:
            return self._summary()
        rows = [list(_COLUMNS), *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        pads = [str.ljust if side == "left" else str.rjust for side in _COLUMNS.values()]
        lines = (
            "  ".join(pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True))
            for row in rows
        )
        return "\n".join([*map(str.rstrip, lines), self._summary()])

    def _repr_html_(self) -> str:
        summary = f"<p>{html.escape(self._summary())}</p>"
        if not self:
            return summary
        head = _html_row("th", list(_COLUMNS))
        body = "".join(_html_row("td", _cells(row)) for row in self)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{summary}"

    def _summary(self) -> str:
        if not self:
            return (
                "No collectives. Ranks that share a device, as under vmap or simulate, need none."
            )
        count = f"{len(self)} collective{'s' * (len(self) != 1)}"
        summary = f"{count}. Each rank puts in {self.total_bytes:,} bytes a step"
        if any("branch" in row.inside for row in self):
            summary += ", counting every branch"
        if any(row.times is None for row in self):
            summary += ", with each ? taken as 1"
        return summary + "."


def explain(step: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `step` for these arguments, without running it, and lists its collectives.

    Args:
        step: A function from `jax.pmap` or `jax.jit`, or any function that `jax.jit` takes, such
            as one from `jax.shard_map`. Also what `.lower(...)` or `.compile()` returned, without
            arguments.
        *args: What `step` would be called with. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: Likewise.

    Returns:
        A `Collective` for each, those that the compiler added or joined included. The result is a
        table in a terminal and in a notebook.

    Raises:
        TypeError: `step` cannot be compiled with these arguments.

    Examples:
        With two devices or more:

        >>> step = jax.pmap(lambda x: rsdist.all_reduce(x, "i"), "i")
        >>> (row,) = rsdist.explain(step, jnp.ones((2, 256)))
        >>> row.operation, row.group_size, row.bytes
        ('all_reduce', 2, 1024)
    """
    compiled = _compiled(step, args, kwargs)
    return explain_text(compiled.as_text() or "", _xla_transport(compiled), _meshes(compiled))


def explain_text(text: str, transport: str = "XLA", meshes: Sequence[Mesh] = ()) -> Explanation:
    """`transport` carries the collectives that rsdist's compiler pass has left as they were."""
    program = hlo.Program(text)
    return Explanation(_collectives(program, program.entry, 1, (), transport, meshes))


def _meshes(compiled: jax.stages.Compiled) -> list[Mesh]:
    """The meshes of the step's results and arguments. The program itself has no names."""
    shardings = jax.tree.leaves((compiled.output_shardings, compiled.input_shardings))
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings)
    return [mesh for mesh in dict.fromkeys(meshes) if isinstance(mesh, Mesh)]


def _xla_transport(compiled: jax.stages.Compiled) -> str:
    executable: Any = compiled.runtime_executable()
    if (platform := executable.client.platform) == "gpu":
        return "NCCL"
    return "Gloo" if platform == "cpu" and jax.process_count("cpu") > 1 else "XLA"


def _compiled(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> jax.stages.Compiled:
    if isinstance(step, jax.stages.Lowered | jax.stages.Compiled):
        if args or kwargs:
            raise TypeError("explain: this step already has its arguments. Call explain(step).")
        return step if isinstance(step, jax.stages.Compiled) else step.compile()
    if not callable(step):
        raise TypeError(
            f"explain needs a function, not {type(step).__name__}. "
            "Write explain(step, *args), not explain(step(*args))."
        )
    # A step's own `lower` knows its static arguments and shardings.
    compiled = (step if hasattr(step, "lower") else jax.jit(step)).lower(*args, **kwargs).compile()
    return getattr(compiled, "compiled", compiled)  # Equinox wraps it.


def _collectives(
    program: hlo.Program,
    computation: str,
    times: int | None,
    inside: tuple[str, ...],
    transport: str,
    meshes: Sequence[Mesh],
) -> Iterator[Collective]:
    nested = functools.partial(_collectives, program, transport=transport, meshes=meshes)
    for instruction in program.computations[computation].values():
        # An asynchronous operation counts once, where it starts.
        if instruction.opcode.endswith(("-update", "-done")):
            continue
        native = instruction.native_operation()
        operation = native or _OPERATIONS.get(instruction.opcode.removesuffix("-start"))
        if operation and "is_host_transfer=true" not in instruction.attributes:
            shapes = program.inputs(computation, instruction)
            sent = shapes[:1] if operation == "ragged_all_to_all" else shapes
            arrays = [array for shape in sent for array in hlo.arrays(shape)]
            groups = program.groups(instruction)
            yield Collective(
                operation=operation,
                dtype=", ".join(dict.fromkeys(dtype for dtype, _ in arrays)),
                group_size=max(map(len, groups), default=1),
                bytes=sum(size for _, size in arrays),
                times=times,
                inside=inside,
                source=program.source(instruction),
                transport="shared memory" if native else transport,
                axes=axes_of(groups, meshes, by_device_id=bool(native)),
            )
        for role, callee in instruction.callees():
            if instruction.opcode == "while":
                trips = instruction.trip_count()
                # The condition is checked once more than the body runs.
                extra = role == "condition"
                runs = None if times is None or trips is None else times * (trips + extra)
                yield from nested(callee, runs, (*inside, "loop"))
            elif instruction.opcode == "conditional":
                yield from nested(callee, times, (*inside, "branch"))
            else:
                yield from nested(callee, times, inside)


def _cells(row: Collective) -> list[str]:
    times = "?" if row.times is None else f"{row.times:,}"
    sizes = [", ".join(row.axes), str(row.group_size), f"{row.bytes:,}", times]
    return [row.operation, row.dtype, *sizes, " > ".join(row.inside), row.source, row.transport]


def _html_row(tag: str, cells: list[str]) -> str:
    parts = (
        f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
        for cell, side in zip(cells, _COLUMNS.values(), strict=True)
    )
    return f"<tr>{''.join(parts)}</tr>"
