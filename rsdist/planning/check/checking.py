"""Runs a step on each mesh and on one device, and raises at the first that differs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from rsdist.planning.check import meshes, messages
from rsdist.planning.check.baseline import Baseline
from rsdist.planning.check.blame import culprit
from rsdist.planning.check.lines import place
from rsdist.planning.check.matching import Matching
from rsdist.planning.check.missing import first_missing
from rsdist.planning.check.results import CheckError, Comparison, Row, differences
from rsdist.planning.check.runs import Run, is_array, quick_jit, refuse_large
from rsdist.planning.check.twins import summarise

_BUILD = (
    "Pass lambda mesh: jax.shard_map(step, mesh=mesh, in_specs=..., out_specs=...). In place of "
    "pmap, add check_vma=False and pass arrays without the axis of devices. Return JAX's arrays."
)


def check(
    build: Callable[[Mesh], Callable[..., Any]],
    /,
    *args: Any,
    mesh: Mesh | dict[Any, int] | Sequence[Mesh | dict[Any, int]],
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
) -> Comparison:
    """Checks that a step gives on `mesh` what it gives on one device, or finds the faulty line.

    It compares every leaf of the results, and every copy of one that is declared replicated.

    Args:
        build: `build(mesh)` returns the step, which may be any mix of `jit` and `shard_map`.
        *args: The step's arguments, as whole arrays of 1 GiB at most. The step gets copies. One
            that is sharded over axes of the same names keeps its spec.
        mesh: A `Mesh`, a dict of sizes such as `{"data": 4, "model": 2}`, or a list of these. A
            dict gets CPU devices of its own, whatever devices the process has.
        reference: A plain function, whose `reference(*args)` must agree too.
        rtol: The error that a leaf may have, relative to its 2-norm. By default it follows from
            how much rounding alone moves that leaf.

    Returns:
        A table with a row for each leaf and mesh: `leaf`, `mesh`, `error`, `tolerance`, and a
        `note` if the leaf proves nothing, as when it is all zeros. If half have one, it warns.

    Raises:
        CheckError: The step differs from one device or `reference`, a leaf is NaN throughout, or
            no leaf proves anything.
        ValueError: The model is too large, there is nothing to compare with, or the step does
            not use the mesh that `build` is given.

    Examples:
        >>> def build(mesh):
        ...     total = lambda x: rsdist.all_reduce(x.sum(), "i")
        ...     return jax.shard_map(total, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
        >>> rsdist.check(build, jnp.arange(8.0), mesh={"i": 4}).summary
        'The step equals one device.'
    """
    __tracebackhide__ = True  # pytest shows the message, without this source.
    if hasattr(build, "lower"):
        raise TypeError(f"check takes a function that builds the step, not the step. {_BUILD}")
    chosen = [*map(meshes.read_mesh, mesh if isinstance(mesh, list | tuple) else [mesh])]
    if not chosen or not (reference or any(each.size > 1 for each in chosen)):
        raise ValueError("check has nothing to compare. Pass a mesh of several devices.")
    if rtol is not None and not rtol >= 0:
        raise ValueError(f"check: rtol={rtol} must be None or at least 0.")
    refuse_large("the arguments", [*filter(is_array, jax.tree.leaves(args))])
    rows, alone = list[Row](), functools.cache(lambda one: Baseline(Run(build, one, args), rtol))
    for each in chosen:
        baseline, run = _runs(alone, each)
        rows += (found := _compare(run, baseline))
        is_used = run.is_parallel or each.size == 1 or any(row.error for row in found)
        if baseline.run.is_parallel or not is_used:
            raise ValueError(f"check: no result comes from the mesh that build is given. {_BUILD}")
        if any(row.differs for row in found):
            raise _error(run, baseline, found)
    if reference:
        plain = Run(lambda _: reference, baseline.run.mesh, args)
        rows += (found := baseline.compare("reference", plain.results))
        if any(row.differs for row in found):
            text = f"The step differs from the reference: {differences(found)}.\n"
            raise CheckError(f"{text}No line can be told, since it does so on one device too.")
    notes = {row.leaf: row.note for row in rows}
    noted = [f"{leaf} ({note})" for leaf, note in notes.items() if note]
    doubt = (
        f"{len(noted)} of {len(notes)} leaves can show no fault: {', '.join(noted[:6])}. Pass "
        "random arguments, return the gradients, or compute in float32."
    )
    if len(noted) == len(notes) or "NaN or infinite" in notes.values():
        raise CheckError(doubt)
    if 2 * len(noted) >= len(notes):
        warnings.warn(doubt, stacklevel=2)
    return Comparison(rows)


def _runs(alone: Callable[[Mesh], Baseline], mesh: Mesh) -> tuple[Baseline, Run]:
    def both(mesh: Mesh) -> tuple[Baseline, Run]:
        baseline = alone(meshes.along(mesh, ()))
        return baseline, Run(baseline.run.build, mesh, baseline.run.args)

    try:
        return both(mesh)
    except Exception as error:
        # `shard_map` takes whole arrays only on automatic axes, and `reshard` needs explicit ones.
        with contextlib.suppress(Exception):
            return both(meshes.retyped(mesh))
        error.add_note(f"check runs build(mesh) for {dict(mesh.shape)}, and for sizes of 1.")
        raise


def _compare(run: Run, baseline: Baseline) -> list[Row]:
    label = ", ".join(f"{name}={size}" for name, size in run.mesh.shape.items())
    return baseline.compare(label, run.results)


def _error(run: Run, baseline: Baseline, rows: list[Row]) -> CheckError:
    for mesh in meshes.smaller(run.mesh):
        try:
            found = _compare(fewer := Run(run.build, mesh, run.args, quick_jit), baseline)
        except Exception:  # A step need not run on every mesh.
            continue
        if any(row.differs for row in found):
            run, rows = fewer, found
            break
    axes = meshes.split_axes(run.mesh)
    text = f"The step differs from one device over {messages.quoted(axes)}: {differences(rows)}."
    wrong = [row.leaf for row in rows if row.differs]
    if unequal := [name for name in wrong if len(run.results.get(name, ())) > 1]:
        text += f" The ranks' copies of {unequal[0]} differ, though it is declared replicated."
    try:
        explanation, line = _locate(run, baseline.run, wrong, axes)
    except Exception as error:  # The difference stands, whatever keeps the line from being found.
        return CheckError(f"{text}\nNo line can be told: {error}", axes)
    return CheckError(f"{text}\n{explanation}", axes, line)


def _locate(run: Run, alone: Run, wrong: list[str], axes: Sequence[Hashable]) -> Any:
    if not (run.jaxpr and alone.jaxpr):
        raise LookupError("the step cannot be traced. If it rounds to 16 bits, pass rtol.")
    twins, expected = summarise(*alone.nodes(samples=1))
    nodes, results = run.nodes()
    ranks = Matching(nodes, twins)
    ends = [(x, name) for name in wrong for x in results.get(name, ())]
    # A forward result, or else the first to be computed, has the fewest values to suspect.
    ends.sort(key=lambda end: (end[0].is_gradient, [x.order for x in end[0].operands]))
    for end, name in ends:
        node = culprit(end, first_missing(expected.get(name, []), twins, ranks), ranks)
        if node and (site := place(node, ranks)).filename:
            return messages.explanation(node, site, axes, ranks), (site.filename, site.lineno)
    raise LookupError("each value of your code is like one of one device.")
