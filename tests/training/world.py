"""What each process of test_processes.py runs. Every rank builds the whole input itself."""

import sys

import jax
import numpy as np
import optax
from jax import P

import rsdist
import rsdist.optax
from tests.training import model
from tests.training.maps import assert_on_every_rank
from tests.training.model import PARAMS, normal


def placement():
    data, sampler = normal(0, 11, 5), rsdist.DistributedSampler(11)
    ((indices, mask),) = sampler.batches(7)

    def step(state, batch):
        params, _ = state
        x, mask = batch
        loss = rsdist.weighted_mean(model.errors(params, x), mask, "i")
        agree = [rsdist.replicas_agree(tree, "i") for tree in (state, x)]
        return state, loss, agree

    state = rsdist.replicate((PARAMS, jax.random.key(3)), axis_name="i")
    result = jax.pmap(step, "i")(state, rsdist.shard_batch(data[indices], mask))
    if jax.process_index() == 1:  # alone, so it would hang if it communicated
        rsdist.unreplicate(result)
    (params, key), loss, agree = saved = rsdist.unreplicate(result)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(saved))
    np.testing.assert_equal((params, key, agree), (PARAMS, np.uint32([0, 3]), [True, False]))
    np.testing.assert_allclose(loss, jax.jit(model.loss)(PARAMS, data), rtol=1e-5)


def global_arrays():
    """With "model" across the processes, all pass the same rows. With "data", each its own."""
    x, processes = normal(0, 24, 4), jax.process_count()
    devices = np.reshape(jax.devices(), (processes, -1))
    for names, rows in [
        (("data", "model"), np.split(x, processes)[jax.process_index()]),
        (("model", "data"), x),
    ]:
        mesh = jax.sharding.Mesh(devices, names)
        batch, mask = rsdist.shard_batch(rows, mesh=mesh, spec=P("data"))
        scale, key = rsdist.replicate((2.0, jax.random.key(3)), mesh=mesh)
        got = rsdist.to_host((batch, mask, jax.jit(jax.numpy.multiply)(scale, batch), key))
        np.testing.assert_equal(got, (x, np.ones(24, bool), 2 * x, np.uint32([0, 3])))

    mesh = jax.sharding.Mesh(devices[::-1], ("far", "near"))
    for axis in (name for name, size in mesh.shape.items() if size > 1):
        total = jax.shard_map(
            lambda x, a=axis: rsdist.all_reduce(x, a), mesh=mesh, in_specs=P(axis), out_specs=P()
        )
        assert [row.axes for row in rsdist.explain(total, x)] == [(axis,)]


def sharded_optimizer(plain, max_norm=None):
    optimizer, batches = rsdist.optax.sharded(plain, "i", max_norm), normal(1, 20, 12, 5)

    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(model.loss)(params, batch[0]), state, params)
        return optax.apply_updates(params, updates), state

    step, params = jax.pmap(step, "i"), rsdist.replicate(PARAMS, axis_name="i")
    state = jax.pmap(optimizer.init, "i")(params)
    for x in batches:
        own = x[jax.process_index() :: jax.process_count()]
        params, state = jax.block_until_ready(step(params, state, rsdist.shard_batch(own)))
    largest = max(leaf.shape[1] for leaf in jax.tree.leaves(state))
    assert largest == -(-PARAMS["w"].size // jax.device_count())
    whole = jax.pmap(optimizer.gather, "i")(state, params)
    assert_on_every_rank((params, whole), model.train(plain, batches, max_norm), atol=1e-5)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
    rsdist.initialize()
    placement()
    global_arrays()
    sharded_optimizer(optax.adamw(0.02, weight_decay=0.1), max_norm=0.5)
    if "all" in sys.argv:
        sharded_optimizer(optax.sgd(0.01, momentum=0.9))
        sharded_optimizer(optax.adam(0.02))
    print(f"passed on {jax.device_count()} devices")
    rsdist.shutdown()
