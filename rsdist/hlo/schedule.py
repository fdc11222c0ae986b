"""A compiled program's instructions, in the order in which a device runs them."""

import os
import re
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from rsdist.hlo import schema
from rsdist.hlo.schema import Message

_PACKAGE = Path(__file__).parent.parent
_EXPLAIN = str(_PACKAGE / "planning" / "explain.py")
_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
LIBRARIES = tuple(f"{path}{os.sep}" for path in _INSTALLED)
CONTROL_FLOW = ("while", "conditional", "call")


class Schedule:
    """A serialized `HloModuleProto`. Computations are named by their ids.

    Attributes:
        hides_latency: Whether XLA ordered it so that collectives run beside kernels.
        donations: Which results of the entry take the place of a parameter.
    """

    def __init__(self, serialized: bytes) -> None:
        module = schema.Module.FromString(serialized)
        self.entry: int = module.entry_computation_id
        self.donations = schema.Donations.FromString(module.donations).entries
        self._frames = schema.StackFrames.FromString(module.stack_frames)
        orders = {each.computation_id: each.sequence.ids for each in module.schedule.entries}
        self._by_id = {x.id: x for each in module.computations for x in each.instructions}
        self._roots = {each.id: each.root_id for each in module.computations}
        self._orders = {
            each.id: orders.get(each.id) or [x.id for x in each.instructions]
            for each in module.computations
        }
        # Only the latency-hiding scheduler records these names.
        self.hides_latency = any(metadata(x).scheduling_name for x in self.instructions(self.entry))

    def __iter__(self) -> Iterator[Message]:
        return iter(self._by_id.values())

    def instructions(self, computation: int) -> list[Message]:
        return [self._by_id[id_] for id_ in self._orders[computation]]

    def root(self, computation: int) -> Message:
        return self._by_id[self._roots[computation]]

    def operands(self, instruction: Message) -> list[Message]:
        return [self._by_id[id_] for id_ in instruction.operand_ids]

    def within(self, instruction: Message) -> Iterator[Message]:
        """The instruction, and all that it calls, however deep."""
        yield instruction
        for callee in instruction.called_computation_ids:
            for inner in self.instructions(callee):
                yield from self.within(inner)

    def source(self, instruction: Message) -> str:
        """The user's innermost call that led to it, or else a library's: "function:line" or ""."""
        if own := self._own_source(instruction):
            return own
        return next(filter(None, map(self._own_source, [*self.within(instruction)][::-1])), "")

    def _own_source(self, instruction: Message) -> str:
        index, described = self._frames, metadata(instruction)
        # What XLA adds inside a map is given the line that called the map.
        number = 0 if described.op_name.endswith("shard_map") else described.frame
        fallback = ""
        while 0 < number <= len(index.frames):  # The index counts from 1.
            frame = index.frames[number - 1]
            place, number = index.locations[frame.location - 1], frame.parent
            file, function = index.files[place.file - 1], index.functions[place.function - 1]
            if file == _EXPLAIN and fallback:  # Its caller is no part of the step.
                break
            if not Path(file).is_relative_to(_PACKAGE):
                source = f"{function.rpartition('<locals>.')[2]}:{place.line}"
                if not file.startswith(LIBRARIES):
                    return source
                fallback = fallback or source
        return fallback


def metadata(instruction: Message) -> Message:
    return schema.Metadata.FromString(instruction.metadata)


def trips(loop: Message) -> int | None:
    """How often a loop runs its body, if the compiler knows."""
    known = re.search(rb'"known_trip_count":\{(?:"n":"(\d+)")?\}', loop.backend_config)
    return int(known[1] or 0) if known else None
