"""The functions for a mesh on whatever devices the ranks have. Each rank builds the whole input."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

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
