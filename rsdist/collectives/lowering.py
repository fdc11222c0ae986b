"""Primitives that choose their algorithm when they are lowered, and what JAX tells them then."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from rsdist.collectives.axis_groups import AxisGroup

_MATMULS = {f"stablehlo.{name}" for name in ("dot_general", "convolution", "custom_call", "while")}


def linear(
    name: str, result_type: Callable[..., Any], transpose: Callable[..., jax.Array], lower: Any
) -> Primitive:
    """A collective that is linear in each operand alone, for which further last axes are data.

    It is bound with `axis_name`, by which others know a collective; `group`; and its own settings.
    """

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval())
            if type(tangent) is ad.Zero
            else primitive.bind(tangent, **params)[0]
            for result, tangent in zip(results, tangents, strict=True)
        ]

    def transposed(cotangents: Any, *_: Any, axis_name: Any, **params: Any) -> Any:
        return [None if type(each) is ad.Zero else transpose(each, **params) for each in cotangents]

    def batch(arrays: Any, axes: Any, **params: Any) -> Any:
        pairs = zip(arrays, axes, strict=True)
        moved = (x if axis is None else jnp.moveaxis(x, axis, -1) for x, axis in pairs)
        results = primitive.bind(*moved, **params)
        return results, [None if axes[i] is None else x.ndim - 1 for i, x in enumerate(results)]

    primitive = Primitive(f"rsdist_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *types, group, **_: [result_type(x, group) for x in types])
    # A cached rule would not see the program around it.
    mlir.register_lowering(primitive, lower, cacheable=False)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transposed
    batching.primitive_batchers[primitive] = batch
    return primitive


def is_compile_only(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


def machine_of(device: Any) -> int:
    """XLA numbers the machines of GPUs. A rack whose GPUs share one NVLink switch counts as one."""
    if is_compile_only(device):
        return device.process_index
    return getattr(device, "slice_index", device.process_index)


def has_one_kind_of_link(context: Any, group: AxisGroup) -> bool:
    """Whether each group is known to lie within one machine, or to have a machine for each rank."""
    mesh = context.module_context.axis_context.mesh
    if not isinstance(mesh, jax.sharding.Mesh):  # An abstract mesh has no devices.
        return False
    axes = [mesh.axis_names.index(name) for name in group.names]
    # Each index along the mesh's other axes has its own groups.
    rows = np.moveaxis(mesh.devices, axes, range(-len(axes), 0)).reshape(-1, group.members.size)
    groups = rows[:, group.members].reshape(-1, group.size)
    return all(len(set(map(machine_of, devices))) in (1, group.size) for devices in groups)


def by_last_matmul(context: Any, values: Sequence[Any]) -> list[int]:
    """The indices of `values`, in the order of the last matmul that each needs."""
    if len(values) == 1:
        return [0]
    places = _last_matmuls(ir.InsertionPoint.current.block, context.module_context.symbol_table)
    return sorted(range(len(values)), key=lambda index: places.get(values[index], ()))


def _last_matmuls(block: Any, functions: Any) -> dict[Any, tuple[int, ...]]:
    """For each value, that matmul's place in the block, and then in the functions that it calls."""
    places: dict[Any, tuple[int, ...]] = {}
    for place, step in enumerate(view.operation for view in block.operations):
        needed = max((places.get(operand, ()) for operand in step.operands), default=())
        places |= dict.fromkeys(step.results, (place,) if step.name in _MATMULS else needed)
        if step.name == "func.call":
            body = functions[step.attributes["callee"].value].regions[0].blocks[0]
            inner, returned = _last_matmuls(body, functions), body.operations[-1].operands
            for result, value in zip(step.results, returned, strict=True):
                places[result] = (place, *inner[value]) if inner.get(value) else needed
    return places
