"""Computes a microbatch so that its bits do not depend on the program around it."""

import functools
import os
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from rsdist import _jax_private
from rsdist.collectives.axes import platform, varying_axes
from rsdist.collectives.bits import is_key
from rsdist.leaves import Leaves
from rsdist.training.gradient_checks import COLLECTIVES, axes_used
from rsdist.training.partition_specs import Axes

_USING_RANKS = (*COLLECTIVES, "axis_index", "pmax", "pmin", "pbroadcast", "ragged_all_to_all")


def isolated(compute: Callable[..., Any], names: Axes, *args: Any) -> tuple[Any, list[Any]]:
    """`compute` for arguments like `args`, and the types of its terms.

    It returns anything, and a list of terms that must not depend on the ranks.
    """
    results = []
    terms: list[Any] = []

    def arrays(*args: Any) -> list[Any]:
        outputs = Leaves(result := compute(*args)).arrays
        results.append(outputs.rest)
        terms.extend(map(jax.typeof, result[1]))
        return jax.tree.leaves(outputs.part)

    program = _steadied(jax.make_jaxpr(arrays)(*args))
    others = len(program.out_avals) - len(terms)
    needed, _ = dce_jaxpr(program.jaxpr, [False] * others + [True] * len(terms), instantiate=True)
    read = {id(atom) for step in needed.eqns for atom in step.invars}
    given = [x for var, x in zip(needed.constvars, program.consts, strict=True) if id(var) in read]
    if used := {*axes_used(needed, _USING_RANKS), *_ranks_behind(given)} & set(names):
        raise ValueError(
            f"value_and_grad: the loss uses a collective or the rank over {tuple(used)}, so with "
            "reproducible=True its result would still depend on the number of ranks. Put one "
            "random key for each sample in the batch, not one from fold_in_rank beside it, and "
            "normalise within a microbatch."
        )

    def run(*args: Any) -> Any:
        # Without the barriers, a loop of one step would be compiled with the code around it.
        inputs = map(lax.optimization_barrier, jax.tree.leaves(args))
        outputs = core.jaxpr_as_fun(program)(*inputs)
        return results[0].merge([*map(lax.optimization_barrier, outputs)])

    return run, terms


@jax.jit
def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """`x / divisor`, with a divisor that XLA cannot take for a broadcast.

    Before JAX 0.12, XLA multiplies by the reciprocal of a broadcast divisor that has no other use.
    It merges equal expressions before that choice for several devices, and after it for one.
    """
    return lax.div(x, jnp.where(jnp.isnan(x), x, divisor))


def _ranks_behind(values: list[Any]) -> Iterator[Hashable]:
    """The axes over which a key is typed to vary, or from whose rank a value was computed."""
    for value in values:
        yield from varying_axes(value) if is_key(value) and not value.ndim else ()
    seen = set()
    while values:
        step, inputs = _jax_private.step_that_made(values.pop())
        if step is not None and id(step) not in seen:
            seen.add(id(step))
            alone = SimpleNamespace(eqns=[step])
            if not set(axes_used(alone, ("psum", "pmax", "pmin", "all_gather", "rsdist_"))):
                yield from axes_used(alone, ("axis_index",))
                values += inputs


def _steadied(value: Any) -> Any:
    """A program, or a parameter of one of its steps, without steps whose bits XLA may vary."""
    if type(value) is tuple:
        return tuple(map(_steadied, value))
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[*map(_steadied_step, value.eqns)])
    if isinstance(value, core.ClosedJaxpr):
        return value.map_jaxpr(_steadied)
    return value


def _steadied_step(step: Any) -> Any:
    steady: Any = divide if step.primitive is lax.div_p else None
    if platform() == "cpu" and step.primitive in _BY_THREADS:
        is_whole = not any(any(each.aval.sharding.spec) for each in step.invars)
        steady = is_whole and jax.jit(functools.partial(_BY_THREADS[step.primitive], **step.params))
    if steady and jnp.issubdtype(step.outvars[0].aval.dtype, jnp.floating):
        with step.ctx.manager:
            (call,) = jax.make_jaxpr(steady)(*(each.aval for each in step.invars)).eqns
        return call.replace(invars=step.invars, outvars=step.outvars)
    return step.replace(params={name: _steadied(x) for name, x in step.params.items()})


def _sum(x: jax.Array, axes: tuple[int, ...], **_: Any) -> jax.Array:
    """XLA's library would cut a sum by the number of threads. It does not know this as one."""
    last = tuple(range(x.ndim - len(axes), x.ndim))
    rows = lax.optimization_barrier(jnp.moveaxis(x, axes, last))
    zero = jnp.zeros((), jnp.float32 if x.itemsize < 4 else x.dtype)
    return lax.reduce(rows.astype(zero.dtype), zero, lambda a, b: a - -b, last).astype(x.dtype)


def _product(x: jax.Array, y: jax.Array, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Before JAX 0.12, a transposed left factor goes to Eigen, which cuts by threads too."""
    (inner, other_inner), (batch, other_batch) = dimension_numbers
    first, last = tuple(range(len(batch))), tuple(range(x.ndim - len(inner), x.ndim))
    x = lax.optimization_barrier(jnp.moveaxis(x, (*batch, *inner), first + last))
    result = lax.dot_general(x, y, ((last, other_inner), (first, other_batch)), **options)
    return lax.optimization_barrier(result)  # To transpose it, XLA would swap the factors.


def _convolution(x: jax.Array, y: jax.Array, **options: Any) -> jax.Array:
    threads = os.environ.get("NPROC", "")
    if not threads.isdecimal() or int(threads) < jax.local_device_count():
        raise ValueError(
            "value_and_grad: on a CPU, the bits of a convolution depend on XLA's number of "
            "threads. With reproducible=True, start every run with the same NPROC in its "
            f"environment, at least {jax.local_device_count()} here: NPROC=8 rsdist run ..."
        )
    return lax.conv_general_dilated_p.bind(x, y, **options)


_BY_THREADS: dict[Any, Any] = {lax.reduce_sum_p: _sum, lax.conv_general_dilated_p: _convolution}
if jax.__version_info__ < (0, 12):
    _BY_THREADS[lax.dot_general_p] = _product
