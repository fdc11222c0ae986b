"""Runs a function of one device on a mesh that spans processes, and on one device alone."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

import rsdist

AXES = "a", "b"


def shuffled_mesh(rng, shape):
    devices = rng.permutation(np.array(jax.devices()))[: np.prod(shape)]
    return Mesh(devices.reshape(shape), AXES[: len(shape)])


def takes_part(mesh):
    return bool(mesh.local_devices)


def place(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def on_mesh(function, mesh, *stacks, **options):
    """The compiled step and its arguments. Each stack's leading axes are those of the mesh."""
    first, spec = (0,) * mesh.devices.ndim, jax.P(*mesh.axis_names)

    def on_device(*blocks):
        results = function(*(block[first] for block in blocks))
        return jax.tree.map(lambda x: x[(None,) * len(first)], results)

    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    arguments = [place(stack, mesh, spec) for stack in stacks]
    return jax.jit(mapped, **options).lower(*arguments).compile(), arguments


def on_one_device(function, mesh, *stacks):
    for name in reversed(mesh.axis_names):
        function = jax.vmap(function, axis_name=name)
    with mock.patch.object(lax, "all_to_all", _all_to_all):
        return jax.device_get(jax.jit(function)(*stacks))


def _all_to_all(x, name, split, join, tiled=False):
    """By its definition. JAX's own fails under nested `vmap`s inside a loop."""
    everything, n = lax.all_gather(x, name), lax.axis_size(name)
    length = x.shape[split] // n
    mine = lax.dynamic_slice_in_dim(everything, lax.axis_index(name) * length, length, split + 1)
    if tiled:
        return jnp.concatenate(list(mine), join)
    return jnp.stack(list(mine.squeeze(split + 1)), join)


def assert_own_shards(results, expected):
    for result, whole in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert result.shape == whole.shape and result.dtype == whole.dtype
        for shard in result.addressable_shards:
            ours, theirs = np.asarray(shard.data), whole[shard.index]
            if ours.dtype.kind == "V":
                ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
            np.testing.assert_array_equal(ours, theirs)


def transports(step):
    return {row.transport for row in rsdist.explain(step)}


def assert_as_on_one_device(function, mesh, *stacks, carried_by=("shared memory",), **options):
    """Returns the compiled step."""
    expected = on_one_device(function, mesh, *stacks)
    step, arguments = on_mesh(function, mesh, *stacks, **options)
    assert_own_shards(step(*arguments), expected)
    assert carried_by is None or transports(step) == set(carried_by), rsdist.explain(step)
    return step
