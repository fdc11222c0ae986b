import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import rsdist
from tests.training.maps import grid


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_replicated_tree_may_be_donated_and_comes_back_whole(kind):
    tree, mesh = {"w": jnp.arange(6.0), "h": np.ones((0, 2)), "step": 3}, grid(2, 2, kind)
    with jax.set_mesh(mesh):
        placed, key = rsdist.replicate((tree, jax.random.key(5)), mesh=mesh)
        assert all(x.sharding == jax.NamedSharding(mesh, P()) for x in [*placed.values(), key])
        saved, key = rsdist.to_host((jax.jit(lambda x: x, donate_argnums=0)(placed), key))
    assert all(type(leaf) is np.ndarray for leaf in [*saved.values(), key])
    chex.assert_trees_all_equal(saved, tree)
    assert jax.random.wrap_key_data(key) == jax.random.key(5)


@pytest.mark.parametrize(
    ("spec", "parts"),
    [(None, 4), (P("model"), 2), (P(("model", "data")), 8), (P("data", "model"), 4), (P(), 1)],
)
def test_a_batch_is_padded_and_split_by_its_spec(spec, parts):
    mesh = grid(4, 2)
    for length in (0, 7, 16):
        x, keys = (
            np.arange(length * 2).reshape(length, 2),
            jax.random.split(jax.random.key(0), length),
        )
        batch, mask = rsdist.shard_batch((x, keys), mesh=mesh, spec=spec)
        assert batch[0].sharding.spec == (P("data") if spec is None else spec)
        (rows, data), mask = rsdist.to_host((batch, mask))
        assert mask.tolist() == [True] * length + [False] * (-length % parts)
        np.testing.assert_array_equal(rows[mask], x)
        np.testing.assert_array_equal(data[mask], jax.random.key_data(keys))


@pytest.mark.parametrize(
    ("rows", "devices", "spec"), [(8, 4, P()), (8, 4, P("data")), (1, 4, P()), (8, 1, P())]
)
def test_unreplicate_refuses_an_array_without_a_device_axis(rows, devices, spec):
    x = jax.device_put(np.ones((rows, 16)), jax.NamedSharding(grid(devices, 1), spec))
    with pytest.raises(ValueError, match=r"tree\['w'\].*rsdist.to_host"):
        rsdist.unreplicate({"w": x})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mesh": None, "spec": P("data")}, ValueError, "Pass mesh="),
        ({"mesh": "data"}, TypeError, "not a jax.sharding.Mesh"),
        ({"devices": []}, ValueError, "or devices="),
        ({"spec": "data"}, TypeError, "not a PartitionSpec"),
        ({"spec": P("batch")}, ValueError, "not in the mesh"),
        ({"spec": P("data", "model")}, ValueError, r"batch\[0\].*Pad it to 4"),
    ],
)
def test_misuse(options, error, message):
    with pytest.raises(error, match=message):
        rsdist.shard_batch([np.ones((4, 3))], **{"mesh": grid(2, 2)} | options)


def test_to_host_is_refused_while_tracing():
    with pytest.raises(TypeError, match="on the step's result"):
        jax.eval_shape(rsdist.to_host, 1.0)
