"""Reads the text of a compiled XLA program, which is the only public view of it."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from rsdist.viz.groups import Groups, linked_groups, numbers, stated_groups

_PACKAGE = Path(__file__).parent.parent
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([^\]]*)\]")
_CALLEES = re.compile(r", (calls|to_apply|body|condition|\w+_computations?)=(\{.*?\}|%[^\s,]+)")
_NAME = re.compile(r"%([^\s,}]+)")
_QUOTED = re.compile(r"""('[^']*')|"(?:[^"\\]|\\.)*\"""")
_NATIVE_TARGET = re.compile(r', custom_call_target="rsdist_(\w+)"')
_NATIVE_PLAN = re.compile(r"plan = array<i64: ([-\d, ]*)>")
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a program, cut into its parts."""

    shape: str
    opcode: str
    operands: str
    raw_attributes: str

    @functools.cached_property
    def attributes(self) -> str:
        """Without double-quoted strings: these hold users' names, which may look like syntax."""
        return _QUOTED.sub(lambda match: match[1] or '""', self.raw_attributes)

    def callees(self) -> Iterator[tuple[str, str]]:
        """The computations that this runs, each after its role, such as "body"."""
        for role, names in _CALLEES.findall(self.attributes):
            yield from ((role, name) for name in _NAME.findall(names))

    def native_operation(self) -> str | None:
        """The collective, if this is a call that rsdist's compiler pass put in place of one."""
        target = self.opcode == "custom-call" and _NATIVE_TARGET.match(self.raw_attributes)
        return target[1] if target and target[1] not in ("order", "barrier") else None

    def native_plan(self) -> tuple[int, Groups]:
        """Of such a call: how many of its operands are data, and the device ids of each group."""
        words = [*map(int, _NATIVE_PLAN.findall(self.raw_attributes)[-1].split(","))]
        # After a header and each operand's size: a group's size, and three words for each member.
        operands, groups = words[4], []
        rest = words[5 + operands :]
        while rest:
            end = 1 + 3 * rest[0]
            groups.append(rest[1:end:3])
            rest = rest[end:]
        return operands, groups

    def trip_count(self) -> int | None:
        known = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?\}', self.raw_attributes)
        return int(known[1] or 0) if known else None


class Program:
    """A compiled module.

    Attributes:
        computations: Each computation's instructions by name, in the order in which they run.
        entry: The name of the outermost computation.
        devices: How many devices run it.
    """

    def __init__(self, text: str) -> None:
        header, *lines = text.split("\n")
        counts = re.findall(r", (?:num_partitions|replica_count)=(\d+)", header)
        self.devices = math.prod(map(int, counts))
        self.computations: dict[str, dict[str, Instruction]] = {}
        self.entry = ""
        for line in lines:
            if match := _COMPUTATION.match(line):
                current = self.computations[match[2]] = {}
                self.entry = match[2] if match[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                name, *parts = match.groups("")
                current[name] = Instruction(*parts)
        if not self.entry:
            raise ValueError("explain cannot read the program that this backend compiled.")
        self._files, self._functions, self._places, self._frames = (
            _table(text, title)
            for title in ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
        )

    def inputs(self, computation: str, instruction: Instruction) -> list[str]:
        """The shapes of the operands."""
        known = self.computations[computation]
        shapes = [known[name].shape for name in _NAME.findall(instruction.operands)]
        return shapes[: instruction.native_plan()[0]] if instruction.native_operation() else shapes

    def groups(self, instruction: Instruction) -> Groups:
        """Who acts together: partitions, or in a call of rsdist's compiler pass, device ids."""
        if instruction.native_operation():
            return instruction.native_plan()[1]
        if pairs := re.search(r'source_target_pairs="?\{([\d,{}]*)\}', instruction.raw_attributes):
            return linked_groups(pairs[1])
        return stated_groups(instruction.attributes) or [list(range(self.devices))]

    def source(self, instruction: Instruction) -> str:
        """The innermost call outside rsdist that led to it, as "function:line", or ""."""
        match = re.search(r"stack_frame_id=(\d+)", instruction.attributes)
        frame = int(match[1]) if match else 0
        while frame in self._frames:
            place, parent = numbers(self._frames[frame])
            file, function, line, *_ = numbers(self._places[place])
            if not Path(self._files[file]).is_relative_to(_PACKAGE):
                return f"{self._functions[function].rpartition('.')[2]}:{line}"
            # XLA prints parents one too high. The first frame has none, and so shows by how much.
            frame = parent - numbers(self._frames[1])[1]
        return ""


def arrays(shape: str) -> Iterator[tuple[str, int]]:
    """The dtype, by its name in JAX, and the bytes of each array in a shape."""
    for element, dimensions in _ARRAY.findall(shape):
        count = math.prod(numbers(dimensions))
        if element == "pred":
            yield "bool", count
        else:
            kind, bits, variant = re.split(r"(\d+)", element, maxsplit=1)
            name = _KINDS[kind] + bits + (variant and f"_{variant}")
            yield name, -(-count * int(bits) // 8)


def _table(text: str, title: str) -> dict[int, str]:
    section = re.search(rf"^{title}\n((?:\d+ .*\n)*)", text, re.MULTILINE)
    rows = re.findall(r"(\d+) .(.*).\n", section[1] if section else "")
    # Strings are UTF-8 with C's escapes.
    return {
        int(number): row.encode()
        .decode("unicode_escape")
        .encode("latin-1")
        .decode(errors="replace")
        for number, row in rows
    }
