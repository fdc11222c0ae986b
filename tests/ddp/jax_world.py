"""DDP for JAX models against one process on the whole batch. Every rank runs this."""

import copy
import os
import pickle
import sys

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsdist.compat as dist
from rsdist.compat import DistributedDataParallel as DDP
from tests.checks import Checks
from tests.ddp.jax_setup import (
    ROWS,
    STEPS,
    arrays,
    assert_close,
    batch,
    descend,
    versions,
    whole_batch,
)

check = Checks()


def make_params(seed):
    random = np.random.default_rng(seed)
    shapes = {"w": (3, 3), "out": (3, 2), "frozen": (3,), "unused": (5,), "half": (2,)}
    params = {
        name: jnp.asarray(random.normal(size=s).astype("f") / 2) for name, s in shapes.items()
    }
    return {**params, "half": params["half"].astype(jnp.bfloat16)}


def params_loss(params, x, y):
    hidden = jnp.tanh(x @ params["w"] + jax.lax.stop_gradient(params["frozen"]))
    tied = jnp.tanh(hidden @ params["w"].T)
    return jnp.mean((tied @ params["out"] - y) ** 2) + jnp.mean((params["half"] - y) ** 2)


params_gradient = jax.jit(jax.value_and_grad(params_loss))


def train_params(ddp, rows=ROWS):
    params, expected = ddp.module, make_params(0)
    for step in range(STEPS):
        loss, grads = ddp.value_and_grad(params_loss)(params, *batch(step, RANK, rows))
        expected_loss, expected_grads = params_gradient(expected, *whole_batch(step, rows))
        np.testing.assert_allclose(loss, expected_loss, rtol=2e-2)
        params, expected = descend(params, grads), descend(expected, expected_grads)
    assert versions((params, loss)) == 1
    assert_close(params, expected)
    return params


@check
def a_pytree_trains_like_one_process():
    trained = train_params(DDP(make_params(RANK), check_reduction=True))
    for name in ("frozen", "unused"):
        np.testing.assert_array_equal(trained[name], make_params(0)[name])


@check
def buckets_set_the_number_of_collectives():
    def collectives(**settings):
        ddp = DDP([jnp.zeros(256)] * 6, **settings)
        counts = []
        for _ in range(2):
            before = dist.group.WORLD._comm.peers.calls
            means = ddp.sync_gradients([jnp.full(256, float(RANK + i)) for i in range(6)])
            counts.append(dist.group.WORLD._comm.peers.calls - before)
            assert_close(means, [jnp.full(256, (SIZE - 1) / 2 + i) for i in range(6)])
        return counts

    assert collectives() == [2, 2]
    assert collectives(bucket_cap_mb=2 / 1024) == [4, 4]
    assert collectives(static_graph=True) == [2, 1]


@check
def no_sync_accumulates():
    ddp = DDP(make_params(RANK))
    step, params, expected = ddp.value_and_grad(params_loss), ddp.module, make_params(0)
    for first in range(0, STEPS * 3, 3):
        with ddp.no_sync():
            _, local = step(params, *batch(first, RANK))
            assert_close(local, params_gradient(params, *batch(first, RANK))[1])
        ddp.set_gradient_sync(False)
        ddp.sync_gradients(params_gradient(params, *batch(first + 1, RANK))[1])
        ddp.set_gradient_sync(True)
        params = descend(params, step(params, *batch(first + 2, RANK))[1])
        parts = [params_gradient(expected, *whole_batch(first + i))[1] for i in range(3)]
        expected = descend(expected, jax.tree.map(lambda *grads: sum(grads), *parts))
    assert versions(params) == 1
    assert_close(params, expected)
    with ddp.no_sync():
        step(params, *batch(0, RANK))
    ddp.zero_grad()
    assert_close(step(params, *batch(1, RANK))[1], params_gradient(params, *whole_batch(1))[1])


@check
def missing_gradients_count_as_zero_when_asked():
    params = {"a": jnp.ones(2), "b": jnp.ones(3), "c": jnp.ones(1)}
    grads = {"a": jnp.full(2, 1.0 * RANK), "b": jnp.full(3, 6.0) if RANK else None, "c": None}
    means = DDP(params, find_unused_parameters=True).sync_gradients(grads)
    assert means["c"] is None
    assert_close(means, [jnp.full(2, (SIZE - 1) / 2), jnp.full(3, 6 * (SIZE - 1) / SIZE)])
    with pytest.raises(dist.MismatchError, match=r"\['b'\] has no gradient on rank 0.*find_unused"):
        DDP(params).sync_gradients(grads)
    with pytest.raises(dist.MismatchError, match="differ in structure"):
        DDP(params).sync_gradients({f"w{RANK}": jnp.ones(1)})


@check
def the_model_from_before_wrapping_is_refused():
    params = make_params(RANK)
    with pytest.raises(ValueError, match=r"continue from `ddp\.module`"):
        DDP(params).value_and_grad(params_loss)(params, *batch(0, RANK))
    with pytest.warns(UserWarning, match=r"continue from `ddp\.module`"):
        DDP(params).sync_gradients({"w": jnp.ones(2)})
    same = make_params(0)
    DDP(same).value_and_grad(params_loss, jit=False)(same, *batch(0, RANK))


@check
def a_loss_that_does_not_fit_has_aux_is_explained():
    ddp = DDP(jnp.ones(2))
    for jit in (True, False):
        with pytest.raises(TypeError, match=r"only a loss\. Drop has_aux"):
            ddp.value_and_grad(jnp.sum, has_aux=True, jit=jit)(ddp)
        with pytest.raises(TypeError, match=r"more than a loss.*set has_aux"):
            ddp.value_and_grad(lambda w: (w.sum(), w), jit=jit)(ddp)


def make_mlp(seed):
    return eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(seed))


def mlp_loss(model, x, y):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


@check
def equinox_trains_like_one_process():
    ddp, expected = dist.wrap_simple(make_mlp(RANK)), make_mlp(0)
    step, reference = ddp.value_and_grad(mlp_loss), eqx.filter_jit(eqx.filter_grad(mlp_loss))
    for index in range(STEPS):
        if index % 2:
            grads = step(ddp, *batch(index, RANK))[1]
        else:
            grads = ddp.sync_gradients(reference(ddp.module, *batch(index, RANK)))
        ddp.module = descend(ddp.module, grads)
        expected = descend(expected, reference(expected, *whole_batch(index)))
    assert versions(ddp.module) == 1
    assert_close(ddp.module, expected)
    assert_close(ddp(jnp.ones(3)), expected(jnp.ones(3)))
    assert next(ddp.named_parameters())[0] == "module.layers.0.weight"


@check
def statistics_in_aux_follow_broadcast_buffers():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch")
    linen = flax.linen.BatchNorm(use_running_average=False)

    def equinox_loss(pair, x):
        out, state = jax.vmap(pair[0], (0, None), (0, None), axis_name="rows")(x, pair[1])
        return jnp.mean(out**3), (state, x.sum())

    def linen_loss(variables, x):
        out, changed = linen.apply(variables, x, mutable=["batch_stats"])
        return jnp.mean(out**3), (changed, x.sum())

    variables = linen.init(jax.random.key(0), jnp.ones((1, 3)))
    for model, loss in [((norm, state), equinox_loss), (variables, linen_loss)]:
        for follows in (True, False):
            ddp = DDP(model, broadcast_buffers=follows)
            step = ddp.value_and_grad(loss, has_aux=True)
            (_, (statistics, own)), grads = step(ddp.module, batch(0, RANK)[0])
            assert len(arrays(grads)) == len(list(ddp.parameters())) == 2
            assert_close(statistics, loss(model, batch(0, 0 if follows else RANK)[0])[1][0])
            assert versions(own) == SIZE


@check
def random_keys_in_a_pytree_stay_each_ranks_own():
    keys = [jax.random.key(RANK), jax.random.PRNGKey(RANK)]
    ddp = DDP({"keys": keys, "count": jnp.int32(RANK), "w": float(RANK)})
    assert [versions(key) for key in ddp.module["keys"]] == [SIZE, SIZE]
    assert (ddp.module["count"], ddp.module["w"]) == (0, 0.0)


@check
def several_devices_share_the_batch():
    devices = jax.local_devices()
    for rows in (ROWS, 5):
        ddp = DDP(make_params(RANK), devices)
        assert train_params(ddp, rows)["w"].devices() == set(devices)


@check
def different_models_are_refused_by_name():
    odd = RANK == SIZE - 1
    for model, words in [
        ({"a": jnp.ones(2), "b": jnp.ones(3 + odd)}, r"module\['b'\]: float32\[4\]"),
        ({"a": jnp.ones(2, jnp.bfloat16 if odd else "f")}, r"module\['a'\]: bfloat16"),
        ([jnp.ones(1)] * (1 + odd), r"(?s)nothing more.*module\[1\]"),
        (eqx.nn.Linear(2, 2 + odd, key=jax.random.key(0)), r"module\.weight: float32\[3, 2\]"),
    ]:
        with pytest.raises(dist.MismatchError, match=words) as raised:
            DDP(model)
        assert raised.value.ranks == (SIZE - 1,)


@check
def a_subgroup_averages_among_its_members():
    pair = dist.new_group([SIZE - 2, SIZE - 1])
    if RANK < SIZE - 2:
        with pytest.raises(ValueError, match="not in process_group"):
            DDP(jnp.ones(1), process_group=pair)
        return
    ddp = DDP(jnp.float32(RANK), process_group=pair)
    assert ddp.process_group is pair and ddp.module == SIZE - 2
    assert ddp.sync_gradients(jnp.float32(RANK)) == SIZE - 1.5


@check
def every_kind_of_float_leaf_is_averaged():
    ddp, mean = DDP(make_params(0)), (SIZE - 1) / 2

    def tree():
        return {"float": float(RANK), "ref": jax.new_ref(jnp.float32(RANK)), "count": RANK}

    found = ddp.sync_gradients(tree())
    assert (found["float"], found["ref"][...], found["count"]) == (mean, mean, RANK)
    with ddp.no_sync():
        ddp.sync_gradients(tree())
    found = ddp.sync_gradients(tree())
    assert found["float"] == found["ref"] == 2 * mean


@check
def a_copy_of_the_wrapper_has_its_own_model_and_the_same_group():
    ddp, rank = DDP({"w": jnp.ones(2)}, device_ids=[0]), dist.get_rank()
    for twin in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        twin.module = {"w": twin.module["w"] + 1}
        _, grads = twin.value_and_grad(lambda m, x: m["w"] @ x)(twin.module, jnp.ones(2) * rank)
        assert grads["w"].tolist() == [(dist.get_world_size() - 1) / 2] * 2
        assert twin.process_group is ddp.process_group and ddp.module["w"].tolist() == [1, 1]
    with pytest.raises(TypeError, match="mixed_precision only with a torch module"):
        DDP(ddp.module, mixed_precision=None)


if __name__ == "__main__":
    world = dist.init_process_group(os.environ.get("BACKEND"), timeout=90)
    RANK, SIZE = world.rank(), world.size()
    check.run(RANK)
    assert "torch" not in sys.modules
    dist.destroy_process_group()
