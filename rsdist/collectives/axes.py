"""What JAX knows about named axes while it traces a function."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
from jax import lax

AxisName: TypeAlias = Hashable | tuple[Hashable, ...]
PyTree: TypeAlias = Any


def as_tuple(axis_name: Any) -> tuple[Hashable, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    """One name or several as a tuple. Raises a ValueError unless each is bound, and given once."""
    names = as_tuple(axis_name)
    for name in names:
        if hasattr(name, "dtype") and not isinstance(name, str):
            raise ValueError("axis_name is an array. The data comes first: all_reduce(x, 'i').")
        if isinstance(name, int) or not is_bound(name):
            bound = jax.sharding.get_abstract_mesh().manual_axes
            named = [repr(each) for each in bound if not str(each).startswith("_")]
            raise ValueError(
                f"axis_name={name!r} is an unbound axis name here. "
                + (f"The map around this call has {', '.join(named)}. " if named else "")
                + "Call this inside a function that is mapped over an axis of that name: "
                "jax.pmap(f, axis_name=...), jax.vmap(f, axis_name=...), or jax.shard_map on a "
                "mesh with such an axis."
            )
    if len(set(names)) < len(names):
        raise ValueError(f"axis_name={axis_name!r} repeats a name. Give each axis once.")
    return names


def is_bound(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except (NameError, KeyError, TypeError):
        return False
    return True


def mesh_axes(axis_name: AxisName) -> tuple[Hashable, ...]:
    """Those of the axes that run over devices, in the mesh's order. The rest belong to vmap."""
    names = as_tuple(axis_name)
    return tuple(name for name in jax.sharding.get_abstract_mesh().manual_axes if name in names)


def platform() -> str:
    """That of the surrounding map's devices, which may not be this process's: "cpu" or "gpu"."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def other_manual_axes(names: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """The axes of the surrounding map, apart from `names`, over which values or types vary."""
    mesh = jax.sharding.get_abstract_mesh()
    others = (name for name in mesh.manual_axes if name not in names)
    return tuple(name for name in others if mesh.shape[name] > 1 or checks_vma(name))


def varying_axes(x: jax.typing.ArrayLike) -> frozenset[Hashable]:
    """The mesh axes over which the type of `x` varies: none while `check_vma` is off."""
    return jax.typeof(x).manual_axis_type.varying


def checks_vma(axis_name: AxisName) -> bool:
    """Whether `shard_map` tracks which values vary over any of these axes."""
    return any(varying_axes(lax.axis_index(name)) for name in mesh_axes(axis_name))


def to_varying(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Types every leaf as varying over the axes. Does nothing where `check_vma` is off."""
    names = mesh_axes(axis_name)

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(name for name in names if name not in varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)
