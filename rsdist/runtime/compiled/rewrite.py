"""The compiler pass: replaces a program's collectives by calls of the native core.

XLA's CPU runtime starts an operation as soon as no earlier one conflicts with it in memory, and a
collective that blocks must start in the same order on all ranks. So the pass chains them through a
token, a scalar that each call nominally overwrites. Loops, branches and collectives that stay on
Gloo read the token, and a call that does nothing overwrites it after them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from rsdist.runtime.compiled import hlo, plan
from rsdist.runtime.compiled.editor import Editor, replace
from rsdist.runtime.compiled.hlo import Message
from rsdist.runtime.compiled.in_place import overwritable
from rsdist.runtime.compiled.plan import KINDS, Kind, Place, Plan

KEEPS_DONATIONS = jax.__version_info__ >= (0, 11)
"""Older versions forget which arguments a program may overwrite, once any pass has changed it."""

_CONTROL_FLOW = ("while", "conditional", "call")
# Communication that the pass could not keep in order. XLA has none of it on CPUs today.
_UNKNOWN = {
    *("send", "recv", "collective-broadcast", "ragged-all-to-all"),
    *(f"{opcode}-start" for opcode in KINDS),
}


class _Unprovable(Exception):
    """The order of the program's collectives cannot be fixed, so all of them stay on Gloo."""


def rewrite(module: Message, places: Sequence[Place]) -> bool:
    """Edits the module, whose partition p runs at `places[p]`. If False, discard it."""
    if module.donations and not KEEPS_DONATIONS:
        return False
    try:
        program = _Program(module, places)
        if program.plans:
            _Chain(program, module.entry_computation_id).rewrite_entry()
    except _Unprovable:
        return False
    return bool(program.plans)


class _Program:
    """What is known before any edit.

    Attributes:
        communicating: The computations that hold a collective, directly or not.
        plans: For each collective that the core will run, its plan and its number.
    """

    def __init__(self, module: Message, places: Sequence[Place]) -> None:
        name = module.name.removeprefix("jit_")
        # JAX gives every function under pmap this one name.
        self.name, self.places = "a pmap step" if name == "_fun" else name, places
        self.computations = {each.id: each for each in module.computations}
        self.communicating: set[int] = set()
        self.plans: dict[tuple[int, int], tuple[Plan, int]] = {}
        self.callers: Counter[int] = Counter()
        self.collectives = 0
        # A computation comes after those that it calls.
        for computation in self.computations.values():
            if not computation.is_fusion:
                self._survey(computation)

    def _survey(self, computation: Message) -> None:
        instructions = {}
        for instruction in computation.instructions:
            instructions[instruction.id], opcode = instruction, instruction.opcode
            callees = instruction.called_computation_ids
            if opcode in _CONTROL_FLOW:
                self.callers.update(callees)
            if opcode in KINDS:
                self.communicating.add(computation.id)
                self.collectives += 1
                shapes = [instructions[operand].shape for operand in instruction.operand_ids]
                reducer = self.computations[callees[0]] if callees else None
                if found := plan.make_plan(instruction, shapes, reducer, self.places):
                    self.plans[computation.id, instruction.id] = found, self.collectives
            elif opcode in _UNKNOWN:
                raise _Unprovable
            elif not self.communicating.isdisjoint(callees):
                if opcode not in _CONTROL_FLOW:
                    raise _Unprovable
                self.communicating.add(computation.id)


class _Chain:
    """Passes the token through one computation."""

    def __init__(self, program: _Program, computation: int) -> None:
        self._program, self._id = program, computation
        self._editor = Editor(program.computations[computation])
        self._links = [each.id for each in self._editor.original if self._communicates(each)]
        self._token: Message = None
        # The caller's token is only read, since overwriting it would have to be passed back.
        self._owns_token = False

    def rewrite_entry(self) -> None:
        by_id, program = self._editor.by_id, self._program
        # Ranks may take different paths through a loop or a branch. Without a last comparison, a
        # collective that one of them skipped would be paired with one of its next step.
        compares_at_end = any(by_id[link].opcode in _CONTROL_FLOW for link in self._links)
        self._rewrite(self._editor.original, token_needed_after=compares_at_end)
        if compares_at_end:
            self._call(plan.barrier(program.places), [], f"the end of {program.name}")
        self._editor.finish()

    def rewrite_callee(self, caller: str, is_loop_body: bool) -> None:
        editor = self._editor
        if self._program.callers[self._id] != 1:
            raise _Unprovable
        rest, parameters = editor.original, [x for x in editor.original if x.opcode == "parameter"]
        if caller == "call":
            token = editor.new("parameter", hlo.SCALAR, [], parameter_number=len(parameters))
            self._token = given = editor.keep(token)
        else:
            rest = [each for each in rest if each.id != parameters[0].id]
            self._token = given = editor.widen(parameters[0])
        self._rewrite(rest, token_needed_after=False)
        if is_loop_body:
            root = editor.by_id[editor.computation.root_id]
            editor.computation.root_id = editor.appended(root, given).id
        editor.finish()

    def _communicates(self, instruction: Message) -> bool:
        return instruction.opcode in KINDS or not self._program.communicating.isdisjoint(
            instruction.called_computation_ids
        )

    def _rewrite(self, instructions: list[Message], token_needed_after: bool) -> None:
        links = set(self._links)
        for instruction in instructions:
            if instruction.id not in links:
                self._editor.keep(instruction)
                continue
            is_last = instruction.id == self._links[-1] and not token_needed_after
            if instruction.opcode in _CONTROL_FLOW:
                self._link_control_flow(instruction, is_last)
            elif planned := self._program.plans.get((self._id, instruction.id)):
                self._link_shared_memory(instruction, *planned, is_last)
            else:
                self._link_gloo(instruction, is_last)

    def _link_shared_memory(self, collective: Message, how: Plan, number: int, last: bool) -> None:
        editor, program = self._editor, self._program
        site = f"collective {number} of {program.collectives} in {program.name}"
        sums = how.kind is Kind.ALL_REDUCE
        count, is_array = len(how.operands), last and not hlo.is_tuple(collective.shape)
        aliases = [
            {"output_shape_index": [] if is_array else [index], "operand_index": index}
            for index in (overwritable(collective, editor, program.computations) if sums else ())
        ]
        if self._owns_token and not last:
            aliases.append({"output_shape_index": [count], "operand_index": count})
        replace(
            collective,
            opcode="custom-call",
            operand_ids=[*collective.operand_ids, *([self._token.id] if self._token else [])],
            control_predecessor_ids=list(collective.control_predecessor_ids),
            **self._fields(how, site, aliases),
        )
        if last:
            editor.keep(collective)
        else:
            self._token, self._owns_token = editor.widen(collective), True

    def _link_gloo(self, collective: Message, is_last: bool) -> None:
        """It takes no token, so one of its operands is copied by a call that does."""
        editor = self._editor
        operands = [editor.by_id[operand] for operand in collective.operand_ids]
        sizes = [hlo.byte_size(x.shape) if hlo.is_dense(x.shape) else 0 for x in operands]
        if not any(sizes):
            raise _Unprovable
        if self._token:
            index = sizes.index(min(filter(None, sizes)))
            copy = self._call(Plan(Kind.ORDER, [operands[index].shape]), [operands[index]])
            collective.operand_ids[index] = editor.element(copy, 0).id
        editor.keep(collective)
        if not is_last:
            self._call(Plan(Kind.ORDER), editor.elements(collective))

    def _link_control_flow(self, instruction: Message, is_last: bool) -> None:
        editor, program, opcode = self._editor, self._program, instruction.opcode
        if not self._owns_token:
            self._call(Plan(Kind.ORDER), [])
        operands, callees = instruction.operand_ids, instruction.called_computation_ids
        for index, callee in enumerate(callees):
            # The body of a loop comes before its condition. Both take the same state.
            if opcode == "while" or callee in program.communicating:
                _Chain(program, callee).rewrite_callee(opcode, opcode == "while" and index == 0)
            if opcode == "conditional" and callee in program.communicating:
                operand = editor.by_id[operands[index + 1]]
                operands[index + 1] = editor.appended(operand, self._token).id
        if opcode == "while":
            operands[0] = editor.appended(editor.by_id[operands[0]], self._token).id
            self._token = editor.widen(instruction)
        else:
            operands.extend([self._token.id] * (opcode == "call"))
            editor.keep(instruction)
        if not is_last:
            self._call(Plan(Kind.ORDER), []).control_predecessor_ids.append(instruction.id)

    def _call(self, how: Plan, reads: list[Message], site: str = "") -> Message:
        """Adds a call. Its results are like the plan's operands, and then the token."""
        operands, count = [*reads, *([self._token] if self._token else [])], len(how.operands)
        alias = {"output_shape_index": [count], "operand_index": len(reads)}
        fields = self._fields(how, site, [alias] if self._owns_token else [])
        shape = hlo.tuple_of([*how.operands, hlo.SCALAR])
        call = self._editor.keep(self._editor.new("custom-call", shape, operands, **fields))
        self._token, self._owns_token = self._editor.element(call, count), True
        return call

    def _fields(self, how: Plan, site: str, aliases: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "custom_call_target": how.kind.target,
            "custom_call_api_version": hlo.TYPED_FFI,
            "custom_call_has_side_effect": True,
            "backend_config": how.attributes(self._program.places, site),
            "output_operand_aliasing": aliases,
        }
