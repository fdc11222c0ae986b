"""Makes arrays that span a mesh from what each process holds, and brings them back to the host."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from rsdist.collectives.bits import is_key
from rsdist.leaves import read, refuse_overflow
from rsdist.training.agreement import refuse_differences
from rsdist.training.leaves import as_array, named_leaves
from rsdist.training.partition_specs import checked_dimensions, count_parts, dimensions, leaf_specs


def shard(tree: Any, specs: Any, mesh: Mesh) -> Any:
    """Makes global arrays from whole values, which must be equal on every process.

    Each process copies only its own shards, and waits for no other. Of a memory-mapped file, only
    those are read.

    Args:
        tree: A pytree of arrays, numbers and PRNG keys. A `jax.ShapeDtypeStruct` only gets its
            sharding, as `explain` needs it. Other leaves pass through.
        specs: A pytree prefix of `PartitionSpec`s, as from `shard_specs`. None keeps a leaf whole.
        mesh: The mesh.

    Returns:
        `tree`, with each array on `mesh` as its spec says.

    Raises:
        ValueError: `specs` does not fit `tree` or the mesh, a leaf is not whole on this process,
            or another process has placed other values.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        >>> rsdist.shard(jnp.arange(4), jax.P("data"), mesh).addressable_data(1).tolist()
        [2, 3]
    """
    check_mesh("shard", mesh, None)
    arrays, placed = read(tree, "shard: tree").arrays, []
    given = arrays.select(leaf_specs(specs, tree, "shard: specs"))
    for (name, leaf), spec in zip(named_leaves(arrays.part, "tree"), given, strict=True):
        checked_dimensions(f"shard: {name}", np.shape(leaf), spec, mesh.shape)
        placed.append(_place(leaf, NamedSharding(mesh, spec), f"shard: {name}"))
    return refuse_differences(arrays.merge(placed), "shard: tree", mesh)


def to_host(tree: Any) -> Any:
    """Copies every array of `tree` whole to the host, however it is sharded.

    An array with parts on other processes is gathered, so all of them must call this together.

    Args:
        tree: A pytree. Leaves that are not arrays or numbers pass through.

    Returns:
        NumPy arrays. A typed PRNG key becomes its data, which `jax.random.wrap_key_data` turns
        back.

    Raises:
        TypeError: It is called inside `jit` or a map.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        >>> rsdist.to_host(rsdist.replicate({"w": jnp.arange(3)}, mesh=mesh))
        {'w': array([0, 1, 2], dtype=int32)}
    """

    def fetch(leaf: Any, _: str) -> np.ndarray:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("to_host cannot run inside jit or a map. Call it on the step's result.")
        leaf = as_array(leaf)
        leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            with outside_any_mesh():
                leaf = multihost_utils.process_allgather(leaf, tiled=True)
        return np.array(leaf)

    return read(tree, "to_host: tree", tied=True).map_arrays(fetch, "")


def check_mesh(caller: str, mesh: Any, devices: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"{caller}: mesh={mesh!r:.80} is not a jax.sharding.Mesh of devices.")
    if devices is not None:
        raise ValueError(f"{caller}: pass mesh= for jit and shard_map, or devices= for pmap.")
    if not mesh.local_devices:
        raise ValueError(f"{caller}: this process has no device in the mesh, so leave it out.")


def outside_any_mesh() -> Any:
    """Suspends `jax.set_mesh`, under which operations on a single device's arrays fail."""
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )


def on_one_device(leaf: Any, where: str) -> Any:
    """`leaf` as an array that can be sliced and padded without regard to any mesh."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{where} is a ShapeDtypeStruct. Use rsdist.shard(shapes, specs, mesh).")
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        refuse_overflow(leaf, where)
        return as_array(leaf)
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise ValueError(
            f"{where} has parts on other processes. Move a global array with jax.device_put."
        )
    leaf = leaf.addressable_data(0) if leaf.is_fully_replicated else leaf
    first = min(leaf.sharding.device_set, key=lambda device: device.id)
    with outside_any_mesh():
        # Given a bare device, JAX leaves the mesh in the array's type.
        return jax.device_put(leaf, make_single_device_sharding(first))


def unshared(leaf: Any) -> Any:
    """A copy of a NumPy array, since a CPU device may share its memory and show later writes."""
    return leaf if isinstance(leaf, jax.Array) else np.array(leaf, order="C")


def replicated(mesh: Mesh, leaf: Any, name: str) -> jax.Array:
    """A global array with a whole copy of `leaf` on every device."""
    sharding = NamedSharding(mesh, PartitionSpec())
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return jax.device_put(leaf, sharding, may_alias=False)
    return _place(leaf, sharding, name)


def _place(leaf: Any, sharding: NamedSharding, name: str) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    return _assemble(on_one_device(leaf, name), np.shape(leaf), sharding, lambda index: index)


class BatchLayout:
    """Which parts of a global batch this process holds, when `spec` splits it over `mesh`."""

    def __init__(self, mesh: Mesh, spec: PartitionSpec | None) -> None:
        spec = PartitionSpec(mesh.axis_names[0]) if spec is None else spec
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"shard_batch: spec={spec!r:.80} is not a PartitionSpec, as P('data').")
        self._mesh, self._entries, split = mesh, tuple(spec), dimensions(spec) or [()]
        if not set(sum(split, ())) <= set(mesh.axis_names):
            raise ValueError(
                f"shard_batch: spec={spec} names an axis that is not in the mesh. Use its axes, "
                f"{mesh.axis_names}."
            )
        self._counts = [count_parts(axes, mesh.shape) for axes in split]
        held = collections.defaultdict(set)
        rows: Any = self._sharding(1).devices_indices_map((self._counts[0],))
        for device, index in rows.items():
            held[device.process_index].add(index[0].start or 0)
        self.own_parts = sorted(held[mesh.local_devices[0].process_index])
        distinct = {frozenset(parts) for parts in held.values()}
        if len({*map(len, distinct)}) > 1 or sum(map(len, distinct)) != self._counts[0]:
            raise ValueError(
                f"shard_batch: with spec={spec} the processes hold unequal or overlapping parts "
                f"of the batch, {dict(held)}. Order the mesh's devices so that each process holds "
                "equally many, and any two hold the same or none in common."
            )

    def place(self, name: str, leaf: Any) -> jax.Array:
        """The global array of which `leaf` holds this process's parts, in order."""
        for axis, (length, count) in enumerate(zip(leaf.shape, self._counts, strict=False)):
            if axis and length % count:
                raise ValueError(
                    f"shard_batch: {name} has shape {leaf.shape}, whose axis {axis} the spec "
                    f"cannot split in {count}. Pad it to {length + -length % count}."
                )
        rows = len(leaf) // len(self.own_parts)

        def local(index: tuple[slice, ...]) -> tuple[slice, ...]:
            first = rows and self.own_parts.index((index[0].start or 0) // rows) * rows
            return slice(first, first + rows), *index[1:]

        shape = (rows * self._counts[0], *leaf.shape[1:])
        return _assemble(leaf, shape, self._sharding(leaf.ndim), local)

    def _sharding(self, ndim: int) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*self._entries[:ndim]))


def _assemble(
    leaf: Any, shape: tuple[int, ...], sharding: NamedSharding, local: Callable[[Any], Any]
) -> jax.Array:
    """Unlike `device_put`, this never talks to the other processes."""
    with outside_any_mesh(), jax.transfer_guard_host_to_device("allow"):
        pieces = [
            jax.device_put(unshared(leaf[local(index)]), device, may_alias=False)
            for device, index in sharding.addressable_devices_indices_map(shape).items()
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)
