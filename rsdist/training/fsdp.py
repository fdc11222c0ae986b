"""Fully sharded data parallelism: each rank keeps one n-th of each large parameter."""

import math
import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from rsdist import _jax_private, collectives
from rsdist.collectives.arguments import static_int
from rsdist.collectives.axes import AxisName, as_tuple, axis_names, is_bound, to_varying
from rsdist.leaves import Kind, Leaves, read
from rsdist.training.leaves import named_leaves, with_tangent_of
from rsdist.training.partition_specs import (
    Axes,
    checked_dimensions,
    count_parts,
    dimensions,
    leaf_specs,
    splitting_axes,
)

# The dimensions of a leaf to gather, each with the axes that split it.
Gathers: TypeAlias = list[tuple[int, Axes]]


def shard_specs(
    params: Any,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    *,
    specs: Any = None,
    min_bytes: int = 2**16,
) -> Any:
    """Chooses how to split each large leaf over `axis_name`.

    It avoids the first dimension, which may count the layers that a `scan` runs over. A leaf
    with no dimension that divides stays whole, with a warning if it has 64 KiB or more.

    Args:
        params: A pytree of arrays or `jax.ShapeDtypeStruct`s, in their global shapes.
        mesh: The mesh.
        axis_name: The mesh axis to split over, or a tuple of them.
        specs: A pytree prefix of `PartitionSpec`s to add to, such as those of tensor parallelism.
            A leaf whose spec names the axis already keeps it.
        min_bytes: Smaller leaves stay whole. Each element counts as 4 bytes, so that a weight and
            its moments get one spec whatever their dtypes.

    Returns:
        A `PartitionSpec` for each array, and None for other leaves.

    Raises:
        ValueError: An axis is not in the mesh, or `specs` does not fit a leaf.

    Examples:
        >>> mesh = jax.sharding.AbstractMesh((4,), ("data",))
        >>> specs = rsdist.shard_specs([jnp.ones((512, 256)), jnp.ones(256)], mesh, "data")
        >>> specs == [jax.P(None, "data"), jax.P()]
        True
    """
    names, min_bytes = as_tuple(axis_name), static_int("min_bytes", min_bytes)
    if not set(names) <= set(mesh.axis_names):
        raise ValueError(
            f"shard_specs: axis_name={axis_name!r} is not in the mesh. Use one of its axes, "
            f"{mesh.axis_names}."
        )
    arrays = read(params, "shard_specs: params", whole=False).arrays
    given = arrays.select(leaf_specs(specs, params, "shard_specs: specs"))
    chosen, whole = [], []
    for (name, leaf), spec in zip(named_leaves(arrays.part, "params"), given, strict=True):
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        split = checked_dimensions(f"shard_specs: {name}", leaf.shape, spec, mesh.shape)
        size = 4 * math.prod(leaf.shape)
        if size >= max(min_bytes, 1) and not set(names) & set(sum(split, ())):
            for index in _by_preference(split):
                if leaf.shape[index] % count_parts(split[index] + names, mesh.shape) == 0:
                    split[index] += names
                    break
            else:
                whole += [f"{name} of shape {leaf.shape}"] if size >= 2**16 else []
        # At full length, a spec lets unshard tell a stack of layers from one layer.
        chosen.append(PartitionSpec(*(axes or None for axes in split)) if any(split) else spec)
    if whole:
        ranks = count_parts(names, mesh.shape)
        warnings.warn(
            f"shard_specs: {', '.join(whole[:3])}{' and more' * (len(whole) > 3)} will be whole on "
            f"every device, since {ranks} divides no dimension. Pad one to a multiple of {ranks}.",
            stacklevel=2,
        )
    return jax.tree.unflatten(jax.tree.structure(arrays.part), chosen)


def unshard(
    params: Any,
    specs: Any,
    axis_name: AxisName,
    *,
    dtype: DTypeLike | None = None,
    keep: Any = None,
) -> Any:
    """Inside the map: gathers the leaves that `specs` splits over `axis_name`.

    The gradient is a reduce-scatter. Called for each layer under `jax.lax.scan` and
    `jax.checkpoint`, it keeps one layer whole at a time.

    Args:
        params: This rank's shards. Leaves that are not arrays pass through.
        specs: A pytree prefix of `PartitionSpec`s. If a spec has more entries than its leaf has
            dimensions, the first are taken for those that a `scan` has removed.
        axis_name: The mapped axis, or a tuple of them. Leaves stay split over other axes.
        dtype: A float type to which all real parameters are cast first, sharded or not. The shards
            and their gradients are sent in it. Buffers keep their type.
        keep: A pytree prefix of `PartitionSpec`s for what stays split even over `axis_name`, as
            experts do: the same that `shard_specs` got as `specs`.

    Returns:
        `params`, each leaf whole along `axis_name`.

    Raises:
        ValueError: `specs` does not fit `params`, or splits a leaf so that the pieces along
            `axis_name` do not adjoin; or a layer comes with the spec of its stack, and that spec
            lacks an entry for some dimension; or `keep` names a split that `specs` lacks.
        TypeError: `dtype` is not a float type.

    Examples:
        >>> whole = rsdist.simulate(lambda w: rsdist.unshard(w, jax.P("i"), "i"), "i")
        >>> whole(jnp.array([[1.0, 2.0], [3.0, 4.0]]))[0].tolist()
        [1.0, 2.0, 3.0, 4.0]
    """
    leaves = read(params, "unshard: params", whole=False)
    arrays, dtypes = leaves.arrays, casts(leaves, dtype, "unshard")
    plans = plan_gathers(params, specs, keep, axis_names(axis_name), "unshard")
    given = arrays.select(leaf_specs(specs, params, "unshard: specs"))
    _refuse_short_specs(named_leaves(arrays.part, "params"), given, plans)
    return arrays.merge([*map(gather_leaf, arrays.select(leaves.values), plans, dtypes)])


def plan_gathers(params: Any, specs: Any, keep: Any, names: Axes, caller: str) -> list[Gathers]:
    """Checks `specs` and `keep`, and gives the gathers for each array of `params`."""
    splitting_axes(specs, params, names, f"{caller}: specs", "params")
    arrays, plans = Leaves(params).arrays, []
    given = arrays.select(leaf_specs(specs, params, f"{caller}: specs"))
    kept = arrays.select(leaf_specs(keep, params, f"{caller}: keep"))
    leaves = named_leaves(arrays.part, "params")
    for (name, leaf), spec, stays in zip(leaves, given, kept, strict=True):
        over = _not_kept(f"{caller}: {name}", names, spec, stays)
        plans.append(gathered_dimensions(f"{caller}: {name}", np.ndim(leaf), spec, over))
    return plans


def _not_kept(where: str, names: Axes, spec: PartitionSpec, keep: PartitionSpec) -> Axes:
    kept = dimensions(keep)
    for stays, split in zip(kept, dimensions(spec, len(kept)), strict=False):
        if not set(stays) <= set(split):
            raise ValueError(
                f"{where} cannot keep {keep}, because its spec is {spec}. Pass as keep what "
                "shard_specs got as specs."
            )
    return tuple(name for name in names if name not in sum(kept, ()))


def gather_leaf(leaf: Any, gathers: Gathers, dtype: np.dtype | None) -> Any:
    """Casts and gathers one shard.

    Its transpose, as `jax.vjp` gives it, scatters the sum of the ranks' gradients.
    `value_and_grad` divides that by their number.
    """
    whole = leaf
    if dtype is not None and not jnp.iscomplexobj(leaf):
        whole = jnp.asarray(leaf).astype(dtype)
    if not gathers:
        return whole
    overflows = whole is not leaf and _has_small_range(whole) and not _has_small_range(leaf)
    whole = jax.lax.stop_gradient(whole) if overflows else whole
    for axis, over in gathers:
        whole = collectives.all_gather(whole, over, axis=axis, tiled=True, to="varying")
    return with_tangent_of(whole, _exchanged(leaf, gathers, whole.dtype)) if overflows else whole


def _has_small_range(x: jax.Array) -> bool:
    return jnp.finfo(x.dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def _exchanged(leaf: jax.Array, gathers: Gathers, dtype: np.dtype) -> jax.Array:
    """A gather whose transpose sends `dtype`, but adds in that of `leaf`, where the sum fits."""
    leaf = to_varying(leaf, sum((over for _, over in gathers), ()))
    copies = jax.lax.broadcast(leaf, [collectives.size(over) for _, over in gathers]).astype(dtype)
    for axis, over in gathers:
        axis += copies.ndim - leaf.ndim
        copies = collectives.all_to_all(copies, over, concat_axis=axis, tiled=True)[0]
    return copies


def _refuse_short_specs(leaves: list[Any], specs: list[Any], plans: list[Gathers]) -> None:
    """Refuses a layer with the spec of its stack, if that reads as a spec of the layer.

    Neither argument tells, so the leaf is compared with the blocks that `shard_map` was given.
    """
    sizes, blocks = jax.sharding.get_abstract_mesh().shape, set()
    for shape, spec in _jax_private.shard_map_arguments():
        split = tuple(dimensions(spec, len(shape)))
        block = tuple(n // count_parts(axes, sizes) for n, axes in zip(shape, split, strict=False))
        blocks.add((block, split))
    for (name, leaf), spec, plan in zip(leaves, specs, plans, strict=True):
        if not plan or len(spec) > (ndim := np.ndim(leaf)):
            continue
        alike = [(block, split) for block, split in blocks if block[-ndim:] == np.shape(leaf)]
        if any([*split[-ndim:]] == dimensions(spec, ndim) for _, split in alike):
            continue
        for block, split in alike:
            is_device_axis = block[0] == 1 and split[0]
            if [*split] == dimensions(spec, len(block)) and not is_device_axis:
                raise ValueError(
                    f"unshard: {name} is one layer of a stack with {len(block)} dimensions, but "
                    f"{spec} would be read as the layer's own spec. Give the stack's spec an entry "
                    f"for each dimension: {PartitionSpec(*(axes or None for axes in split))}."
                )


def gathered_dimensions(where: str, ndim: int, spec: PartitionSpec, names: Axes) -> Gathers:
    """The dimensions of a leaf that `names` split, each with those axes in the spec's order."""
    split, found = dimensions(spec), []
    for axis, axes in enumerate(split, min(ndim - len(split), 0)):
        if not (over := tuple(name for name in axes if name in names)):
            continue
        if axis < 0:
            raise ValueError(
                f"{where} has {ndim} dimensions, and its spec {spec} splits one that it no longer "
                "has. Unshard the stack before the scan, or split another dimension."
            )
        if tuple(filter(is_bound, axes))[-len(over) :] != over:
            raise ValueError(
                f"{where} has the spec {spec}, so its pieces along {over} do not adjoin. Put "
                f"{over} last in {axes}."
            )
        if axes[0] in jax.sharding.get_abstract_mesh().explicit_axes:
            raise ValueError(
                f"{where} has the spec {spec}, but shard_map takes a dimension's manual axes "
                f"before its explicit ones. Put {over} first in {axes}."
            )
        found.append((axis, over))
    return found


def _by_preference(split: list[Axes]) -> list[int]:
    stacked = len(split) > 2
    return sorted(range(len(split)), key=lambda i: (stacked and i == 0, bool(split[i]), i == 0))


def casts(leaves: Leaves, dtype: DTypeLike | None, caller: str) -> list[np.dtype | None]:
    """For each array, `dtype` if it is a parameter. Rounding a buffer would change the model."""
    try:
        wanted = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        wanted = np.dtype(object)
    if wanted is not None and not jnp.issubdtype(wanted, jnp.floating):
        raise TypeError(f"{caller}: dtype={dtype!r} is not a float type, such as jnp.bfloat16.")
    return [
        wanted if kind is Kind.PARAMETER else None for kind in leaves.arrays.select(leaves.kinds)
    ]
