"""Every kind of leaf in eager calls and in DDP, and what only several processes can show."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import rsdist
import rsdist.compat as dist
from harness.processes import ROOT
from tests.checks import Checks
from tests.objects import kinds
from tests.objects.gradients import BATCH, loss, one_device, own_gradient
from tests.objects.kinds import NUMBERS, STRANGE, W, assert_same, make, plain

check = Checks()


MOVED = STRANGE | {"function"}
CUT = MOVED | NUMBERS | {"sparse"}
EAGER = {
    "all_reduce": (lambda x: dist.all_reduce(x), MOVED | {"sparse", "keys"}),
    "reduce": (lambda x: [dist.reduce(x, 1, "max")][: RANK == 1], MOVED | {"sparse", "keys"}),
    "reduce_scatter": (lambda x: dist.reduce_scatter(None, [x] * 3), MOVED | {"sparse", "keys"}),
    "reduce_scatter_tensor": (lambda x: dist.reduce_scatter_tensor(None, x), CUT | {"keys"}),
    "broadcast": (lambda x: dist.broadcast(x, 1), MOVED),
    "broadcast_coalesced": (lambda x: dist.broadcast_coalesced(None, x, 64), MOVED),
    "all_gather": (lambda x: dist.all_gather(None, x), MOVED),
    "all_gather_into_tensor": (lambda x: dist.all_gather_into_tensor(None, x), MOVED | {"sparse"}),
    "gather": (lambda x: dist.gather(x, None, 0), MOVED),
    "scatter": (lambda x: dist.scatter(x, [x] * 3 if RANK == 0 else None, 0), MOVED),
    "all_to_all": (lambda x: dist.all_to_all(None, [x] * 3), MOVED),
    "all_to_all_single": (lambda x: dist.all_to_all_single(None, x), CUT),
    "send": (lambda x: dist.send(x, 1) if RANK == 0 else None, MOVED),
    "recv": (lambda x: dist.irecv(x, 0).result() if RANK == 1 else None, MOVED),
}


def own_tree(name):
    return make(name, jnp.asarray(W * (RANK + 1)))


@check
def eager_calls_equal_those_on_plain_arrays():
    for entry, (call, may_refuse) in EAGER.items():
        if entry == "send":
            continue
        if entry == "recv":
            call = lambda x: (EAGER["send"][0](x), EAGER["recv"][0](x))[1]  # noqa: E731

        def compare(name, call=call):
            assert_same(plain(call(own_tree(name))), plain(call(plain(own_tree(name)))))

        print(entry)
        kinds.for_each(compare, may_refuse)


@check
def ddp_equals_one_device():
    def differentiated(ddp, x):
        return ddp.value_and_grad(loss, jit=False)(ddp.module, x)[1]

    def given(ddp, x):
        return ddp.sync_gradients(own_gradient(ddp.module, x))

    def compare(name):
        ddp, expected = dist.DistributedDataParallel(own_tree(name)), make(name, jnp.asarray(W))
        module = {**expected, "odd": own_tree(name)["odd"]} if name == "keys" else expected
        assert_same(plain(ddp.module), plain(module))
        expected = plain(one_device(expected))
        assert_same(plain(given(ddp, BATCH[RANK])), expected)
        with ddp.no_sync():
            given(ddp, BATCH[RANK, :1])
        twice = plain(given(ddp, BATCH[RANK, 1:]))
        assert_same(
            twice, [x * (1 if (name, i) == ("fp8", 0) else 2) for i, x in enumerate(expected)]
        )
        if name != "torch":
            found = plain(differentiated(ddp, BATCH[RANK]))
            assert_same(found, expected[1:] if name == "statistics" else expected)

    # NNX's variables have their own rules, which tests/ddp/nnx_world.py checks.
    kinds.for_each(compare, STRANGE, [name for name in kinds.names() if name != "nnx"])


@check
def ddp_refuses_gradients_that_it_cannot_average():
    ddp = dist.DistributedDataParallel(jnp.ones(1))
    for name in (STRANGE | {"sparse"}) & set(kinds.names()):
        with pytest.raises((TypeError, ValueError), match=r"grads\['odd'\]"):
            ddp.sync_gradients(own_tree(name))


@check
def no_sync_adds_in_float32_and_keeps_what_it_was_given():
    ddp = dist.DistributedDataParallel(jnp.ones(1))
    with ddp.no_sync():
        for term in [256] + [1] * 7:
            given = ddp.sync_gradients([jnp.bfloat16([term]), np.float64([term + 1e-9])])
            given[0].delete(), given[1].fill(0)
    narrow, wide = ddp.sync_gradients([jnp.bfloat16([1]), np.float64([1])])
    assert narrow.dtype == jnp.bfloat16 and narrow == 264
    assert wide.dtype == np.float64 and abs(wide - (264 + 8e-9)) < 1e-12


@check
def a_released_pickle_of_the_wrapper_keeps_what_had_accumulated():
    ddp = pickle.loads((ROOT / "tests/ddp/stored/jax_wrapper_1.pickle").read_bytes())
    assert ddp.sync_gradients({"w": ddp.module["w"] * RANK})["w"].tolist() == [2, 3]


@check
def overlapping_views_are_read_before_they_are_written():
    calls = {
        "single": lambda outs, ins: dist.all_gather_into_tensor(outs[0].base[: 3 * k], ins[0]),
        "list": lambda outs, ins: dist.all_gather(outs, ins[0]),
        "gather": lambda outs, ins: dist.gather(ins[0], outs if RANK == 0 else None, 0),
        "scatter": lambda outs, ins: dist.scatter(outs[1], ins if RANK == 0 else None, 0),
        "exchange": dist.all_to_all,
        "sum": lambda outs, ins: dist.reduce_scatter(outs[1], ins),
    }
    for name, call in calls.items():
        # The first calls do not overlap, and so are prepared for the core to repeat.
        for shift in (3 * (k := 100_000), 3 * k, 3 * k, k // 2, RANK * k, 1):
            memory = np.arange(6 * k, dtype="f") + RANK * 1e6
            outs, ins = ([memory[at + i * k :][:k] for i in range(3)] for at in (0, shift))
            expected, originals = memory.copy(), [x.copy() for x in ins]
            call(outs, ins)
            call([expected[i * k :][:k] for i in range(3)], originals)
            assert (memory == expected).all(), (name, shift)


@check
def processes_that_place_different_values_are_refused():
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))

    def refusals(place, value):
        try:
            place({"odd": value})
        except ValueError as error:
            assert "['odd'] differs between processes" in str(error)
            return sum(dist.all_gather(None, 1))
        return sum(dist.all_gather(None, 0))

    for size, place in enumerate(
        [
            rsdist.replicate,
            lambda x: rsdist.replicate(x, mesh=mesh),
            lambda x: rsdist.shard(x, P(), mesh),
            lambda x: rsdist.shard_batch(x, mesh=mesh, spec=P()),
        ],
        1,
    ):
        draw = lambda seed, width: np.random.default_rng(seed).normal(size=(3, width))  # noqa: E731
        assert refusals(place, draw(RANK == 1, 10 * size))
        assert not refusals(place, draw(0, 10 * size + 1) * (1 + RANK * 1e-6))
    for call in range(1, 5):  # The fourth call with one shape is compared again.
        refused = refusals(lambda x: rsdist.shard(x, P(), mesh), np.full(77, RANK * (call == 4)))
        assert bool(refused) == (call == 4)
    assert refusals(lambda x: rsdist.shard_batch(x, mesh=mesh), np.ones((1 + (RANK == 2), 7)))
    assert not refusals(lambda x: rsdist.shard_batch(x, mesh=mesh), np.full((2, 8), RANK))
    assert not refusals(lambda x: rsdist.replicate(x, devices=jax.local_devices()), W * RANK)


@dataclasses.dataclass
class Progress:
    count: object


@check
def commit_compares_what_lies_in_a_plain_object():
    dist.destroy_process_group()
    rsdist.shutdown()

    def train(state, commit):
        commit(Progress({name: np.full(99, 1 + RANK * 1e-6) for name in "abc"[:: RANK % 2 or -1]}))
        with pytest.raises(ValueError, match=r"state\.count differs between ranks 0 and 1"):
            commit(Progress(1000 * RANK))
        with pytest.raises(ValueError, match=r"state\.count differs between ranks 0 and 2"):
            commit(Progress(np.full(3, RANK == 2)))
        return state.count

    assert rsdist.elastic.run(train, Progress(np.full(2, RANK + 5))).tolist() == [5, 5]


if __name__ == "__main__":
    rsdist.initialize()
    RANK = dist.init_process_group(timeout=90).rank()
    check.run(RANK)
    dist.destroy_process_group() if dist.is_initialized() else None
    rsdist.shutdown()
