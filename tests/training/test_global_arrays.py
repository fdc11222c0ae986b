import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import rsdist
from rsdist.training.global_arrays import on_one_device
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


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_shard_gives_each_device_its_piece(kind, tmp_path):
    np.save(tmp_path / "w.npy", whole := np.arange(24, dtype="f").reshape(4, 6))
    tree = {"w": np.load(tmp_path / "w.npy", mmap_mode="r"), "step": 3, "f": jnp.tanh}
    tree["keys"], mesh = jax.random.split(jax.random.key(0), 4), grid(2, 2, kind)
    specs = dict.fromkeys(tree) | {"w": P("model", "data"), "keys": P(("data", "model"))}
    with jax.set_mesh(mesh):
        placed = rsdist.shard(tree, specs, mesh)
        again = rsdist.shard(placed["w"], P("data"), mesh)
    assert placed["f"] is jnp.tanh and placed["step"].sharding == jax.NamedSharding(mesh, P())
    assert (placed["w"].sharding.spec, again.sharding.spec) == (specs["w"], P("data"))
    for piece in placed["w"].addressable_shards + again.addressable_shards:
        np.testing.assert_array_equal(piece.data, whole[piece.index])
    np.testing.assert_array_equal(rsdist.to_host(placed["keys"]), rsdist.to_host(tree["keys"]))
    for spec in (P("typo"), P(None, ("data", "model")), P(None, None, "data")):
        with pytest.raises(ValueError, match=r"tree\[0\] has shape \(4, 6\)"):
            rsdist.shard([whole], spec, mesh)


def test_an_array_of_an_explicit_mesh_is_placed_again():
    mesh, whole = grid(2, 2, "explicit"), np.arange(40, dtype="f").reshape(10, 4)
    x = jax.device_put(whole, jax.NamedSharding(mesh, P("model", "data")))
    # JAX's caches hide a mesh that stays in the type, so the type itself is looked at.
    assert jax.typeof(on_one_device(x, "x")).sharding.mesh.empty
    np.testing.assert_array_equal(rsdist.shard(x, P("data"), mesh), whole)
    np.testing.assert_array_equal(rsdist.unreplicate(rsdist.replicate(x)), whole)
    np.testing.assert_array_equal(
        rsdist.to_host(rsdist.shard_batch(x, mesh=grid(4, 1))[0])[:10], whole
    )


@pytest.mark.parametrize(
    "place",
    [
        rsdist.replicate,
        lambda x: rsdist.replicate(x, mesh=grid(2, 1)),
        lambda x: rsdist.shard(x, P("data"), grid(2, 1)),
        lambda x: rsdist.shard_batch(x, mask=x),
        lambda x: rsdist.shard_batch(x, mask=x, mesh=grid(2, 1)),
    ],
)
def test_a_placed_array_does_not_follow_later_writes(place):
    memory = np.zeros(2048 + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][:2048]
    placed = jax.block_until_ready(place(aligned))
    aligned += 1
    assert not any(leaf.any() for leaf in jax.tree.leaves(rsdist.to_host(placed)))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("on_mesh", [True, False])
def test_under_set_mesh_a_jax_array_is_placed_as_a_numpy_array_is(kind, on_mesh):
    mesh, x = grid(4, 2, kind), np.arange(12, dtype="f").reshape(6, 2)
    options, elsewhere = {"mesh": mesh} if on_mesh else {}, jnp.asarray(x)
    with jax.set_mesh(mesh):
        for given in (elsewhere, jnp.asarray(x), rsdist.shard(x, P("model"), mesh)):
            for place in (
                lambda x: rsdist.shard_batch(x, mask=x, **options),
                lambda x: rsdist.replicate(x, **options),
            ):
                chex.assert_trees_all_equal(*rsdist.to_host((place(given), place(x))))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_shapes_get_the_types_that_their_arrays_would(kind):
    mesh, specs = grid(2, 2, kind), {"w": P("model", "data"), "keys": P("data")}
    tree = {"w": np.ones((4, 6), jnp.bfloat16), "keys": jax.random.split(jax.random.key(0), 4)}
    shapes = jax.eval_shape(lambda: tree)
    for place in (lambda x: rsdist.shard(x, specs, mesh), lambda x: rsdist.replicate(x, mesh=mesh)):
        for name, shape in place(shapes).items():
            array = place(tree)[name]
            assert type(shape) is jax.ShapeDtypeStruct and jax.typeof(shape) == jax.typeof(array)
            assert shape.sharding.is_equivalent_to(array.sharding, array.ndim)
    with pytest.raises(ValueError, match=r"tree has shape \(4, 6\)"):
        rsdist.shard(shapes["w"], P(None, ("data", "model")), mesh)
    for place in (rsdist.replicate, lambda x: rsdist.shard_batch(x, mesh=mesh)):
        with pytest.raises(TypeError, match=r"ShapeDtypeStruct.* rsdist\.shard\("):
            place(shapes["w"])
