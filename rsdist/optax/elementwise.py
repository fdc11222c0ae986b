"""Decides whether an optimizer gives the same result on flat shards as on whole parameters.

Trying it on numbers would miss a clip that rarely bites or a rule that starts after a warm-up.
So its program is read instead. The program must combine elements only with the same element of
other arrays or with scalars, and it must not change with the shapes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from rsdist.collectives.bits import is_key
from rsdist.optax.zero_layout import column

# Leaf i is traced with `_MARK + i` elements, by which whatever derives from it is recognised.
_MARK = 1_000_000_007

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or pow real
    reduce_precision rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
_SAME_VALUE = frozenset({"broadcast_in_dim", "pvary"})
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"})


class NotElementwiseError(ValueError):
    """The function would compute something else on shards. The message says why."""


def marked(tree: Any) -> Any:
    """Flat stand-ins for abstract leaves, each with a length of its own."""
    leaves, structure = jax.tree.flatten(tree)
    stand_ins = [x.update(shape=column(_MARK + index, x.ndim)) for index, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, stand_ins)


def mark_of(shape: Sequence[int]) -> int | None:
    """The index of the leaf from whose stand-in an array of this shape derives."""
    return max(shape) - _MARK if max(shape, default=0) >= _MARK else None


def check_elementwise(
    trace: Callable[[Any], core.ClosedJaxpr], wholes: Any, shards: Any, stand_ins: Any
) -> None:
    """Raises NotElementwiseError unless `trace` gives one elementwise program for all shapes."""
    numbers: dict[Hashable, int] = {}
    expected = _Reader(numbers).outputs(trace(wholes))
    for shapes in (stand_ins, shards):
        try:
            program = trace(shapes)
        except (TypeError, ValueError, IndexError, AssertionError, OverflowError) as error:
            raise NotElementwiseError("it cannot be traced on flat arrays") from error
        if _Reader(numbers).outputs(program) != expected:
            raise NotElementwiseError("what it computes depends on the parameters' shapes")


class _Reader:
    """Numbers a program's values so that equal expressions, whatever their shapes, are equal."""

    def __init__(self, numbers: dict[Hashable, int]) -> None:
        self._numbers = numbers

    def outputs(self, program: core.ClosedJaxpr) -> list[int]:
        inputs = [self._number("input", index) for index in range(len(program.in_avals))]
        return self._run(program, inputs)

    def _number(self, *expression: Hashable) -> int:
        return self._numbers.setdefault(expression, len(self._numbers))

    def _constant(self, value: Any) -> int:
        if isinstance(value, jax.core.Tracer) or (isinstance(value, jax.Array) and is_key(value)):
            return self._number("closed over", id(value))
        return self._number("constant", np.asarray(value).tobytes())

    def _run(self, program: Any, inputs: list[int]) -> list[int]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = map(self._constant, getattr(program, "consts", ()))
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> int:
            return self._constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

        for step in jaxpr.eqns:
            results = self._apply(step, [read(atom) for atom in step.invars])
            known.update(zip(step.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, step: core.JaxprEqn, inputs: list[int]) -> list[int]:
        name = step.primitive.name
        if name == "cond":
            branches = [self._run(branch, inputs[1:]) for branch in step.params["branches"]]
            return [self._number(name, inputs[0], *each) for each in zip(*branches, strict=True)]
        if name in _CALLS:
            body = step.params.get("jaxpr") or step.params["call_jaxpr"]
            return self._run(body, inputs)
        _check_step(step)
        if name in _SAME_VALUE:
            return inputs[: len(step.outvars)]
        options = str(step.params.get("y")), str(step.params.get("new_dtype"))
        return [self._number(name, options, index, *inputs) for index in range(len(step.outvars))]


def _check_step(step: core.JaxprEqn) -> None:
    shapes = {getattr(atom.aval, "shape", ()) for atom in (*step.invars, *step.outvars)}
    if all(mark_of(shape) is None for shape in shapes):
        return
    arrays = {shape for shape in shapes if set(shape) - {1}}
    if step.primitive.name not in _ELEMENTWISE | _SAME_VALUE or len(arrays) > 1:
        raise NotElementwiseError(
            f"it applies {step.primitive.name} to a whole parameter, of which a rank sees a part"
        )
