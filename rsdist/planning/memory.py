"""Which buffers of a compiled program are alive when its memory peaks."""

import dataclasses
import itertools
from typing import Any

import jax

from rsdist.hlo import schema
from rsdist.hlo.schedule import Schedule, metadata
from rsdist.hlo.schema import Message
from rsdist.planning.kernels import VIEWS, Result, results_of


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in one device's memory.

    Attributes:
        bytes: Its size.
        dtype: The name of its type.
        shape: Its shape on that device.
        source: The argument that it is, or the call that makes it as "function:line", if known.
    """

    bytes: int
    dtype: str
    shape: tuple[int, ...]
    source: str


@dataclasses.dataclass(eq=False)
class _Life:
    """From its first to its last place in the schedule, with each loop's body counted once."""

    shape: Message
    maker: Message
    first: int
    last: int
    takes_space: bool = True


def buffers_at_peak(schedule: Schedule) -> list[Buffer]:
    """The largest first. XLA's own layout differs a little: it has gaps, and reuses operands."""
    lives: list[_Life] = []
    places = itertools.count(1)

    # A value is a `_Life`, or for a tuple a list of values.
    def new(shape: Message, maker: Message, place: int) -> Any:
        if schema.is_tuple(shape) or not schema.arrays(shape):
            return [new(part, maker, place) for part in shape.tuple_shapes]
        lives.append(_Life(shape, maker, place, place))
        return lives[-1]

    def use(value: Any, place: int) -> None:
        for life in jax.tree.leaves(value):
            life.last = place

    def updated(result: Result, operands: list[Any]) -> _Life:
        """A loop's stack of saved values is named after what fills it."""
        life, update = operands[result.base.parameter_number], result.written
        while update.opcode in ("copy", "bitcast"):
            (update,) = schedule.operands(update)
        if life.first:
            is_operand = update.opcode == "parameter"
            life.maker = operands[update.parameter_number].maker if is_operand else update
        return life

    def run(computation: int, arguments: list[Any]) -> Any:
        values: dict[int, Any] = {}
        for x in schedule.instructions(computation):
            operands, place = [values[id_] for id_ in x.operand_ids], next(places)
            use(operands if x.opcode not in VIEWS else [], place)
            values[x.id] = value_of(x, operands, arguments, place)
        return values[schedule.root(computation).id]

    def value_of(x: Message, operands: list[Any], arguments: list[Any], place: int) -> Any:
        callees = x.called_computation_ids
        match x.opcode:
            case "parameter":
                return arguments[x.parameter_number]
            case "tuple":
                return operands
            case "get-tuple-element":
                return operands[0][x.tuple_index]
            case "bitcast" | "opt-barrier" | "add-dependency" | "all-reduce" | "all-reduce-start":
                return operands[0] if len(operands) == 1 or x.opcode in VIEWS else operands
            case "call":
                return run(callees[0], operands)
            case "async-start":
                return [operands, run(callees[0], operands)]
            case "conditional":
                results = list(map(run, callees, ([each] for each in operands[1:])))
                return results[0]
            case "while":  # The body's results overwrite the carry.
                for life in jax.tree.leaves(run(callees[0], operands)):
                    life.takes_space &= life.first < place
                use(operands, next(places))
                return operands[0]
            case "fusion":
                results = results_of(schedule, callees[0])
                if not any(result.base for result in results):
                    return new(x.shape, x, place)
                pairs = zip(results, schema.parts(x.shape), strict=True)
                parts = [
                    updated(result, operands) if result.base else new(shape, x, place)
                    for result, shape in pairs
                ]
                return parts if schema.is_tuple(x.shape) else parts[0]
        if x.opcode.endswith("-start"):  # Its shape is that of the operands, then of the results.
            return [operands, new(x.shape.tuple_shapes[x.opcode != "copy-start"], x, place)]
        if x.opcode.endswith("-done") and x.opcode not in ("send-done", "recv-done"):
            return operands[0] if x.opcode == "all-reduce-done" else operands[0][1]
        return new(x.shape, x, place)

    parameters = [x for x in schedule.instructions(schedule.entry) if x.opcode == "parameter"]
    arguments = [new(x.shape, x, 0) for x in sorted(parameters, key=lambda x: x.parameter_number)]
    results, end = run(schedule.entry, arguments), next(places)
    for donation in schedule.donations:
        result = results[donation.output_index[0]] if donation.output_index else results
        result.takes_space &= result.first == 0
    use([arguments, results, [life for life in lives if life.maker.opcode == "constant"]], end)

    lives = [life for life in lives if life.takes_space]
    changes = [0] * (end + 2)
    for life in lives:
        changes[life.first] += schema.byte_size(life.shape)
        changes[life.last + 1] -= schema.byte_size(life.shape)
    held = list(itertools.accumulate(changes))
    peak = held.index(max(held))
    alive = [_buffer(schedule, life) for life in lives if life.first <= peak <= life.last]
    return sorted(alive, key=lambda buffer: -buffer.bytes)


def _buffer(schedule: Schedule, life: _Life) -> Buffer:
    shape, maker = life.shape, life.maker
    source = metadata(maker).op_name if maker.opcode == "parameter" else schedule.source(maker)
    return Buffer(schema.byte_size(shape), schema.dtype(shape).name, (*shape.dimensions,), source)
