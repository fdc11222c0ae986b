"""Finds the collectives of a compiled program, in the order of its schedule."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rsdist.collectives.bits import CARRIES
from rsdist.hlo import schema
from rsdist.hlo.groups import Groups, linked, read_groups
from rsdist.hlo.schedule import Schedule, metadata, trips
from rsdist.hlo.schema import Message
from rsdist.runtime.compiled.plan import KINDS, Kind, read_plan

_NATIVE = {
    **{kind.target: kind.name.lower() for kind in (*KINDS.values(), Kind.BROADCAST)},
    Kind.GATHER_PIECES.target: "all_gather",
    Kind.SCATTER_PIECES.target: "reduce_scatter",
}
_OPERATIONS = {
    **{opcode: kind.name.lower() for opcode, kind in KINDS.items()},
    "collective-broadcast": "broadcast",
    "ragged-all-to-all": "ragged_all_to_all",
    "send": "send",
}


class Context(NamedTuple):
    """What surrounds an instruction: the fields of a `Collective` of these names."""

    times: int | None = 1
    inside: tuple[str, ...] = ()
    overlapped: bool = False
    source: str = ""
    phase: str = ""


class Site(NamedTuple):
    """A collective of a program.

    Attributes:
        inputs: The shapes of the arrays that a rank puts in.
        groups: The partitions that act together.
        pairs: Who sends to whom, in a permute or a send.
        native: Whether rsdist's compiler pass has given it to shared memory.
    """

    instruction: Message
    operation: str
    inputs: list[Message]
    groups: Groups
    pairs: list[tuple[int, int]]
    native: bool
    context: Context

    @property
    def bytes(self) -> int:
        return sum(map(schema.byte_size, self.inputs))

    @property
    def group_size(self) -> int:
        return max(map(len, self.groups))

    @property
    def dtypes(self) -> list[str]:
        """The user's, where rsdist sends their bits as integers."""
        names = [schema.dtype(shape).name for shape in self.inputs]
        scopes = re.findall(rf"{CARRIES}(\w+)_as_(\w+)", metadata(self.instruction).op_name)
        for dtype, carrier in reversed(scopes):
            names = [dtype if name == carrier else name for name in names]
        return list(dict.fromkeys(names))

    @property
    def link_bytes(self) -> int:
        """By the factors with which nccl-tests turns an algorithm's bandwidth into the bus's."""
        size, n = self.bytes, self.group_size
        match self.operation:
            case "all_reduce":
                return 2 * size * (n - 1) // n
            case "all_gather":
                return size * (n - 1)
            case "reduce_scatter" | "all_to_all":
                return size * (n - 1) // n
            case "ragged_all_to_all":  # The counts are not known yet, so this is the most.
                size = max(size, *map(schema.byte_size, schema.arrays(self.instruction.shape)))
        return size * (n > 1)


def find_sites(schedule: Schedule, device_ids: Sequence[int]) -> list[Site]:
    """The program's partitions run on the devices with these ids."""
    partitions = {device: place for place, device in enumerate(device_ids)}

    def walk(computation: int, around: Context) -> Iterator[Site]:
        ordered = schedule.instructions(computation)
        for place, instruction in enumerate(ordered):
            opcode, context = instruction.opcode, around
            # An asynchronous operation counts once, where it starts.
            if opcode.endswith(("-update", "-done")):
                continue
            context = context._replace(phase=_phase(instruction) or context.phase)
            if opcode.endswith("-start") or opcode == "send":
                meanwhile = _until_done(instruction, ordered[place + 1 :])
                overlapped = any(computes(schedule, each) for each in meanwhile)
                source = schedule.source(instruction) or _source_of_input(schedule, instruction)
                context = context._replace(overlapped=overlapped, source=source)
            native = _NATIVE.get(instruction.custom_call_target)
            operation = native or _OPERATIONS.get(opcode.removesuffix("-start"))
            if operation and not instruction.is_host_transfer:
                count, groups, pairs = _data_and_ranks(instruction, partitions)
                operands = schedule.operands(instruction)[:count]
                inputs = [array for each in operands for array in schema.arrays(each.shape)]
                source = schedule.source(instruction) or context.source
                context = context._replace(source=source or _source_of_input(schedule, instruction))
                yield Site(instruction, operation, inputs, groups, pairs, bool(native), context)
            for index, callee in enumerate(instruction.called_computation_ids):
                yield from walk(callee, _entering(instruction, index, context))

    return list(walk(schedule.entry, Context()))


def computes(schedule: Schedule, instruction: Message) -> bool:
    """Whether it runs a matmul, a convolution, or a kernel of a library or of the user."""
    return any(
        x.opcode in ("dot", "scaled-dot", "ragged-dot", "convolution")
        or x.custom_call_target not in ("", "AllocateBuffer")
        for x in schedule.within(instruction)
    )


def _phase(instruction: Message) -> str:
    """JAX names an operation after the transformations that made it."""
    name = metadata(instruction).op_name
    return "backward" if "transpose(" in name else "forward" if "jvp(" in name else ""


def _source_of_input(schedule: Schedule, x: Message) -> str:
    """For a collective that XLA has added or rebuilt. A ragged one has its counts last."""
    while x.operand_ids and not schedule.source(x):
        x = schedule.operands(x)[-1]
    return schedule.source(x)


def _data_and_ranks(
    instruction: Message, partitions: dict[int, int]
) -> tuple[int | None, Groups, list[tuple[int, int]]]:
    """How many of the operands are sent, None for all; the groups; and the pairs."""
    if instruction.custom_call_target:
        count, devices = read_plan(instruction.backend_config)
        return count, [[partitions[id_] for id_ in group] for group in devices], []
    if instruction.opcode == "send":
        stated = {each.key: each.value for each in instruction.frontend_attributes.entries}
        found = re.findall(rb"(\d+), *(\d+)", stated[b"_xla_send_recv_source_target_pairs"])
        pairs = [(int(a), int(b)) for a, b in found]
        return 1, linked(pairs, len(partitions)), pairs
    if (groups := read_groups(instruction, len(partitions))) is None:
        raise ValueError(
            f"explain cannot read which ranks take part in {instruction.name}: this JAX "
            "states them in a notation that rsdist does not know. Update rsdist."
        )
    pairs = [(each.source, each.target) for each in instruction.source_target_pairs]
    return 1 if instruction.opcode == "ragged-all-to-all" else None, groups, pairs


def _until_done(start: Message, later: list[Message]) -> Iterator[Message]:
    """What the schedule runs while an asynchronous operation is under way."""
    return itertools.takewhile(lambda x: start.id not in x.operand_ids, later)


def _entering(caller: Message, index: int, context: Context) -> Context:
    """The context within the computation that `caller` lists at `index`."""
    if caller.opcode == "conditional":
        return context._replace(inside=(*context.inside, "branch"))
    if caller.opcode != "while":
        return context
    # A loop lists its body and then its condition, which is checked once more.
    count = trips(caller)
    runs = context.times * (count + index) if count is not None and context.times else None
    return context._replace(times=runs, inside=(*context.inside, "loop"))
