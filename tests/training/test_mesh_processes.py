"""The functions for a mesh on whatever devices the ranks have. Each rank builds the whole input."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.experimental import multihost_utils

import rsdist
import rsdist.optax
from tests import worlds
from tests.training.model import normal


def check():
    rsdist.initialize()
    mesh, n = jax.sharding.Mesh(jax.devices(), ("data",)), jax.device_count()
    w, x = normal(0, 3, 2 * n), normal(1, 4 * n, 3)
    specs = rsdist.shard_specs(w, mesh, "data", min_bytes=0)
    zero = rsdist.optax.sharded(
        optax.sgd(1), "data", 0.5, wire_dtype="float16", skip_nonfinite=True
    )
    clip = rsdist.optax.clip_by_global_norm(0.5, "data", sharded=specs)

    def loss(w, x):
        return jnp.sin(x @ w).mean()

    def step(shard, whole, x):
        def sharded_loss(w, x):
            return loss(rsdist.unshard(w, specs, "data"), x)

        _, grad = rsdist.value_and_grad(sharded_loss, "data", sharded=specs)(shard, x)
        _, own = rsdist.value_and_grad(loss, "data", reduce=False)(whole, x)
        rank = rsdist.rank("data")
        rows, _ = rsdist.all_to_all_ragged(x, 2 * (jnp.arange(n) == 0), "data", capacity=2 * n)
        return clip.update(grad, ())[0], (
            -zero.update(own, zero.init(whole))[0],
            rsdist.global_norm(grad, "data", sharded=specs),
            rsdist.nonfinite_ranks(1 / rank, "data"),
            *rsdist.broadcast((rows, rsdist.halo_exchange(x, "data")), "data"),
        )

    step = jax.shard_map(step, mesh=mesh, in_specs=(specs, P(), P("data")), out_specs=(specs, P()))
    whole = rsdist.replicate(w, mesh=mesh)
    batch, _ = rsdist.shard_batch(np.split(x, jax.process_count())[jax.process_index()], mesh=mesh)
    clipped, others = rsdist.to_host(jax.jit(step)(whole, whole, batch))
    grad = x.T @ np.cos(x @ w) / (x @ w).size
    norm, firsts = np.linalg.norm(grad), x.reshape(n, 4, 3)[:, :2].reshape(-1, 3)
    expected = [grad * min(1, 0.5 / norm)] * 2 + [norm, np.arange(n) == 0, firsts, x[np.r_[-1:5]]]
    for got, wanted in zip([clipped, *others], expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3)
    print("passed on", jax.default_backend())
    rsdist.shutdown()


@pytest.mark.parametrize(
    "platform",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_on_three_processes(platform):
    assert worlds.launch(3, check).stdout.count(f"passed on {platform}") == 3


def train_under_pmap(folder, steps_before):
    """One step of sharded Adam. The first run saves its state, and the second resumes from that."""
    import orbax.checkpoint as ocp

    rsdist.initialize()
    mesh, adam = jax.sharding.Mesh(jax.devices(), ("data",)), optax.adam(0.1)
    optimizer, grads = rsdist.optax.sharded(adam, "data"), [normal(0, 6, 12), normal(1, 5, 6)]
    specs = rsdist.shard_specs(expected := adam.init(grads), mesh, "data", min_bytes=0)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=specs)
    def to_pieces(rows):
        return optimizer.gather(jax.tree.map(lambda x: x[0], rows), grads, specs=specs)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P("data"))
    def to_rows(pieces):
        return jax.tree.map(lambda x: x[None], optimizer.split(pieces, grads, specs=specs))

    def pieces_of(state):
        return to_pieces(multihost_utils.host_local_array_to_global_array(state, mesh, P("data")))

    state = jax.pmap(optimizer.init, "data")(rsdist.replicate(grads))
    with ocp.StandardCheckpointer() as saver:
        if int(steps_before):
            rows = to_rows(saver.restore(folder, pieces_of(state)))
            state = multihost_utils.global_array_to_host_local_array(rows, mesh, P("data"))
            expected = adam.update(grads, expected)[1]
        pieces = pieces_of(jax.pmap(optimizer.update, "data")(rsdist.replicate(grads), state)[1])
        saver.save(folder, pieces, force=True)
    assert all(leaf.addressable_data(0).size < leaf.size for leaf in pieces[0].mu)
    chex.assert_trees_all_close(rsdist.to_host(pieces), adam.update(grads, expected)[1], rtol=1e-5)
    rsdist.shutdown()


@pytest.mark.slow
def test_the_shards_of_pmap_are_saved_on_two_processes_and_resumed_on_three(tmp_path):
    worlds.launch(2, train_under_pmap, tmp_path / "state", 0)
    worlds.launch(3, train_under_pmap, tmp_path / "state", 1)
