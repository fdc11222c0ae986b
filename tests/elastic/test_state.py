"""What `commit` keeps and refuses, in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rsdist
from rsdist.elastic.snapshot import Snapshot, refuse_differences


def test_the_state_comes_back_as_it_was_first_given_and_is_a_copy():
    first = {"w": np.ones((8, 2), jnp.bfloat16), "key": jax.random.key(1), "log": [], "n": 0}
    snapshot, mesh = Snapshot(first), jax.make_mesh((8,), ("i",))
    for place in (rsdist.replicate, lambda tree: rsdist.replicate(tree, mesh=mesh), lambda x: x):
        arrays = place({"w": jnp.asarray(first["w"] * 3), "key": first["key"]})
        snapshot.replace(state := {**arrays, "log": [0.5], "n": 1})
        state["log"].append(1), arrays["w"].delete(), snapshot.restore()["w"].fill(0)
        kept = snapshot.restore()
        np.testing.assert_array_equal(kept.pop("w"), first["w"] * 3, strict=True)
        assert kept == {"key": first["key"], "log": [0.5], "n": 1}


def test_rows_that_differ_between_devices_are_refused():
    snapshot = Snapshot({"w": np.zeros(2)})
    with pytest.raises(ValueError, match=r"state\['w'\] differs between this rank's devices"):
        snapshot.replace({"w": jax.pmap(lambda x: x)(np.arange(16.0).reshape(8, 2))}, compare=True)


def test_sharded_state_is_refused_and_the_earlier_one_kept():
    snapshot, mesh = Snapshot({"w": np.zeros(16)}), jax.make_mesh((8,), ("i",))
    optimizer = rsdist.optax.sharded(optax.adam(1), "i")
    for sharded in (
        jax.device_put(jnp.ones(16), jax.NamedSharding(mesh, jax.P("i"))),
        jax.pmap(optimizer.init, "i")(jnp.ones((8, 16))),
    ):
        with pytest.raises(ValueError, match=r"state\['w'\] is .*sharded.* Orbax"):
            snapshot.replace({"a": np.ones(16), "w": sharded})
    assert snapshot.restore()["w"].tolist() == [0] * 16


def test_ranks_with_different_arrays_are_refused_but_rounding_is_not():
    x = np.random.default_rng(0).normal(size=100_000)
    summaries = [Snapshot([each]).summary() for each in (x, x * (1 + 1e-6), x[::-1] * 1.01)]
    refuse_differences(summaries[:2])
    with pytest.raises(ValueError, match=r"state\[0\] differs between ranks 0 and 2"):
        refuse_differences(summaries)


def test_a_sampler_of_an_earlier_world_is_refused(monkeypatch):
    sampler, whole = rsdist.DistributedSampler(4), rsdist.DistributedSampler(4, 1, 0)
    for name, value in {"RSDIST_MEMBER": "0.1", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert len(list(whole)) == 4
    with pytest.raises(ValueError, match="inside the training function"):
        list(sampler)
    with pytest.raises(rsdist.DistError, match=r"rsdist\.elastic\.run joins the ranks"):
        rsdist.initialize()
