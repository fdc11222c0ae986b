"""Reads `PartitionSpec`s: which mesh axes split each leaf of a tree."""

import contextvars
import math
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from rsdist.collectives.axes import as_tuple, checks_vma, is_bound, mesh_axes, varying_axes
from rsdist.leaves import is_float
from rsdist.training.leaves import named_leaves

Axes: TypeAlias = tuple[Hashable, ...]

averaged_over = contextvars.ContextVar[Mapping[int, Axes] | None]("averaged_over", default=None)
"""While a loss is traced: by each parameter's id, the axes over which it is taken to be whole."""


def leaf_specs(specs: Any, tree: Any, argument: str, *, bools: bool = False) -> list[Any]:
    """One spec for each leaf of `tree`, from a prefix. None stands for `PartitionSpec()`.

    `argument` names the function and its argument in errors.
    """
    prefix: Any
    given, prefix = jax.tree.flatten(
        specs, is_leaf=lambda node: node is None or isinstance(node, PartitionSpec)
    )
    for spec in given:
        if not (spec is None or isinstance(spec, PartitionSpec) or (bools and type(spec) is bool)):
            raise TypeError(
                f"{argument} holds {spec!r:.80}. Its leaves must be PartitionSpecs, such as "
                f"jax.P('data'){', or bools' if bools else ''}."
            )
    try:
        subtrees = prefix.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{argument} is not a prefix of the tree that it describes. Pass the specs that "
            f"shard_map gets for this tree. {error!s:.300}"
        ) from None
    return [
        PartitionSpec() if spec is None else spec
        for spec, subtree in zip(given, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def dimensions(spec: PartitionSpec, ndim: int = 0) -> list[Axes]:
    """The axes that split each dimension, the slowest first, for at least `ndim` dimensions."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [() if x in (None, PartitionSpec.UNCONSTRAINED) else as_tuple(x) for x in entries]


def checked_dimensions(
    where: str, shape: tuple[int, ...], spec: PartitionSpec, sizes: Mapping[Any, int]
) -> list[Axes]:
    """`dimensions` of an array with this whole shape, on a mesh with these sizes."""
    split = dimensions(spec, len(shape))
    if (
        len(split) > len(shape)
        or not set(sum(split, ())) <= set(sizes)
        or any(length % count_parts(axes, sizes) for length, axes in zip(shape, split, strict=True))
    ):
        raise ValueError(
            f"{where} has shape {shape}, which {spec} cannot split on the mesh "
            f"{dict(sizes)}. Give it a spec whose axes divide its dimensions."
        )
    return split


def count_parts(axes: Axes, sizes: Mapping[Any, int]) -> int:
    return math.prod(sizes[name] for name in axes)


def splitting_axes(sharded: Any, tree: Any, names: Axes, argument: str, root: str) -> list[Axes]:
    """For each leaf, the mapped axes that split it. In `sharded`, True stands for all of `names`.

    Refuses an axis that does not exist, and one over which a leaf's type shows it to be whole.
    """
    mesh = jax.sharding.get_abstract_mesh()
    tracked = mesh.manual_axes if checks_vma(mesh.manual_axes) else ()
    specs, found = leaf_specs(sharded, tree, argument, bools=True), []
    for (name, leaf), spec in zip(named_leaves(tree, root), specs, strict=True):
        listed = (names if spec else ()) if type(spec) is bool else sum(dimensions(spec), ())
        unknown = [axis for axis in listed if axis not in mesh.axis_names and not is_bound(axis)]
        if unknown and mesh_axes(names):
            raise ValueError(
                f"{argument} splits {name} over {unknown[0]!r}, which is not an axis here. "
                f"Use the axes of the mesh, {mesh.axis_names}."
            )
        axes = tuple(axis for axis in listed if is_bound(axis))
        if isinstance(leaf, jax.Array) and is_float(leaf):
            _check_varies(leaf, [axis for axis in axes if axis in tracked], argument, name)
        if whole := tuple(a for a in (averaged_over.get() or {}).get(id(leaf), ()) if a in axes):
            raise ValueError(
                f"{argument} splits {name} over {whole}, but value_and_grad takes it for whole, "
                "and would average different shards. Give value_and_grad sharded=specs."
            )
        found.append(axes)
    return found


def _check_varies(leaf: jax.Array, axes: list[Hashable], argument: str, name: str) -> None:
    if whole := tuple(a for a in axes if a not in varying_axes(leaf) and jax.lax.axis_size(a) > 1):
        raise ValueError(
            f"{argument} splits {name} over {whole}, but check_vma shows that it is equal on all "
            "ranks there. Pass the same specs here and to shard_map's in_specs."
        )
