"""Compiles a step, and tells what it sends, how long it takes and what it holds."""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rsdist import _jax_private
from rsdist.backends.xla import gpus
from rsdist.collectives.lowering import is_compile_only, machine_of
from rsdist.hlo import schema
from rsdist.hlo.groups import Groups
from rsdist.hlo.schedule import Schedule
from rsdist.planning.estimate import add_estimate
from rsdist.planning.explanation import Collective, Explanation
from rsdist.planning.memory import buffers_at_peak
from rsdist.planning.network import Traffic, traffic_of
from rsdist.planning.sites import Site, find_sites
from rsdist.runtime import job
from rsdist.runtime.jax.patches import Patches

# On a GPU, XLA times several kernels for each matmul, and cuBLAS is one. Untimed, it would take one
# of Triton's that may not fit. And no kernel of another library need be installed.
_WITHOUT_A_GPU: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_mock_custom_calls": True,
}


def explain(step: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `step` for these arguments, without running it, and lists its collectives.

    For GPUs, present or not, it also estimates the time of the step.

    Args:
        step: A function from `jax.pmap` or `jax.jit`, or any function that `jax.jit` takes, such
            as one from `jax.shard_map`. Also what `.lower(...)` or `.compile()` returned, without
            arguments.
        *args: What `step` would be called with. A `jax.ShapeDtypeStruct` can stand for an array,
            and must on a mesh of `compile_only_devices`.
        **kwargs: Likewise.

    Returns:
        A `Collective` for each, those that the compiler added or joined included, in an
        `Explanation`. That is a table in a terminal and in a notebook.

    Raises:
        TypeError: `step` cannot be compiled with these arguments.

    Examples:
        With two devices or more:

        >>> step = jax.pmap(lambda x: rsdist.all_reduce(x, "i"), "i")
        >>> (row,) = rsdist.explain(step, jnp.ones((2, 256)))
        >>> row.operation, row.group_size, row.bytes
        ('all_reduce', 2, 1024)
    """
    with _jax_private.with_own_source_locations(), Patches() as patches:
        if not gpus.visible():
            patches.apply(_jax_private.attention_without_cudnn())
        compiled = _compiled(step, args, kwargs)
    shardings = jax.tree.leaves((compiled.output_shardings, compiled.input_shardings))
    # The program itself has no names for its axes.
    meshes = [each.mesh for each in shardings if isinstance(getattr(each, "mesh", None), Mesh)]
    meshes, devices = list(dict.fromkeys(meshes)), _jax_private.devices_of(compiled)
    schedule = Schedule(_jax_private.serialized_program(compiled))
    sites = find_sites(schedule, [each.id for each in devices])
    machines = [_machine(device) for device in devices]
    traffic = [traffic_of(site, machines) for site in sites]
    rows = [_row(*each, devices, meshes) for each in zip(sites, traffic, strict=True)]
    explanation = Explanation(rows)
    explanation.memory_bytes = _memory_bytes(compiled.memory_analysis(), schedule)
    explanation.largest = tuple(buffers_at_peak(schedule))
    sent: collections.Counter[Hashable] = collections.Counter()
    for row, each in zip(rows, traffic, strict=True):
        times = 1 if row.times is None else row.times
        sent.update({machine: size * times for machine, size in each.by_machine.items()})
    explanation.network_bytes = max(sent.values(), default=0)
    if devices[0].platform == "gpu":
        return add_estimate(explanation, devices[0], schedule, sites, traffic)
    return explanation


def _compiled(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> jax.stages.Compiled:
    if isinstance(step, jax.stages.Lowered | jax.stages.Compiled):
        if args or kwargs:
            raise TypeError("explain: this step already has its arguments. Call explain(step).")
        return step if isinstance(step, jax.stages.Compiled) else _compile(step)
    if isinstance(step, functools.partial) and hasattr(step.func, "lower"):
        return _compiled(step.func, step.args + args, step.keywords | kwargs)
    if not callable(step):
        raise TypeError(
            f"explain needs a function, not {type(step).__name__}. "
            "Write explain(step, *args), not explain(step(*args))."
        )
    try:  # A step's own `lower` knows its static arguments and shardings.
        lowered = (step if hasattr(step, "lower") else jax.jit(step)).lower(*args, **kwargs)
    except ValueError as error:
        if str(error).startswith("in_specs passed to shard_map"):
            error.add_note(
                "On a mesh with explicit axes, as from jax.make_mesh, arguments and shapes need "
                "their shardings: explain(step, *rsdist.shard(args, in_specs, mesh))."
            )
        raise
    return _compile(getattr(lowered, "lowered", lowered))  # Equinox wraps it.


def _compile(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    is_absent = is_compile_only(_jax_private.devices_of(lowered)[0])
    return lowered.compile(_WITHOUT_A_GPU if is_absent else None)


def _row(
    site: Site, traffic: Traffic, devices: Sequence[Any], meshes: Sequence[Mesh]
) -> Collective:
    platform, processes = devices[0].platform, len({device.process_index for device in devices})
    transport = {"gpu": "NCCL", "cpu": "Gloo" if processes > 1 else "XLA"}.get(platform, "XLA")
    return Collective(
        operation=site.operation,
        dtype=", ".join(site.dtypes),
        group_size=site.group_size,
        bytes=site.bytes,
        times=site.context.times,
        inside=site.context.inside,
        source=site.context.source,
        transport="shared memory" if site.native else transport,
        axes=_axes(site.groups, meshes),
        link_bytes=site.link_bytes,
        machines=traffic.machines,
        overlapped=None if platform == "cpu" else site.context.overlapped,
        phase=site.context.phase,
    )


def _machine(device: Any) -> Hashable:
    """CPU devices do not know their machine, but the job that joined their processes does."""
    joined = job.current()
    if device.platform == "cpu" and joined and len(joined.machines) == jax.process_count("cpu"):
        return joined.machines[device.process_index]
    return machine_of(device)


def _axes(groups: Groups, meshes: Sequence[Mesh]) -> tuple[str, ...]:
    """The axes along which the members of a group differ, in the mesh that fits most closely."""
    found = []
    for mesh in meshes:
        if mesh.size > max(map(max, groups)):
            spans = [np.ptp(np.unravel_index(group, mesh.axis_sizes), axis=1) for group in groups]
            names = list(itertools.compress(mesh.axis_names, np.any(spans, axis=0)))
            found.append((math.prod(mesh.shape[name] for name in names), tuple(map(str, names))))
    return min(found, key=lambda each: each[0], default=(0, ()))[1]


def _memory_bytes(memory: Any, schedule: Schedule) -> int | None:
    if memory is None:
        return None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    # The arrays that a step closes over become constants, which XLA does not count.
    constants = [x.shape for x in schedule if x.opcode == "constant" and x.shape.dimensions]
    return held - memory.alias_size_in_bytes + sum(map(schema.byte_size, constants))
