import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import rsdist
import rsdist.optax
from tests.training import model
from tests.training.maps import (
    assert_on_every_rank,
    by_default,
    cuda_program,
    every_mode,
    mapped,
    per_rank_grad,
)
from tests.training.model import PARAMS, normal


def masked_sum(params, batch):
    x, mask = batch
    return (model.errors(params, x) * mask).sum(), mask.sum()


@every_mode
def test_the_gradient_is_the_mean_and_not_the_sum(mode):
    fn = mapped(mode, rsdist.value_and_grad(lambda w, d: w * d, "i"))
    assert_on_every_rank(fn(1.0, np.float32([1, 2, 3, 4])), (2.5, 2.5))


@every_mode
def test_tokens_weigh_equally_and_an_empty_rank_adds_nothing(mode):
    def safe(w, batch):
        return (w * batch[0] * batch[1]).sum(), batch[1].sum()

    def nan_when_empty(w, batch):
        total, count = safe(w, batch)
        return total / count * count, count

    def both(w, batch):
        functions = [rsdist.value_and_grad(f, "i", weighted=True) for f in (safe, nan_when_empty)]
        return [fn(w, batch) for fn in functions]

    losses = np.float32([[1] * 5, [7] * 5, [9] * 5])
    mask = np.arange(5) < np.array([[5], [1], [0]])
    fn = mapped(mode, both)
    assert_on_every_rank(fn(1.0, (losses, mask)), [(2.0, 2.0)] * 2)
    assert_on_every_rank(fn(1.0, (losses, mask & False)), [(0.0, 0.0)] * 2)


@by_default("checked")
def test_every_option_equals_one_device(mode):
    x, mask = normal(4, 3, 4, 5), normal(5, 3, 4) > 0

    def variants(params, batch):
        def weighted(**options):
            return rsdist.value_and_grad(masked_sum, "i", weighted=True, **options)(params, batch)

        def plain(**options):
            return rsdist.value_and_grad(model.loss, "i", **options)(params, batch[0])

        grads = per_rank_grad(model.loss, params, batch[0])
        return (
            [plain(), plain(microbatches=2), weighted(), weighted(microbatches=4)],
            rsdist.sync_gradients(grads, "i"),
            [plain(wire_dtype=jnp.float16), weighted(wire_dtype=" Float16", microbatches=2)],
        )

    exact, synced, narrow = mapped(mode, variants)(PARAMS, (x, mask))
    plain, weighted = (jax.jit(jax.value_and_grad(model.loss))(PARAMS, y) for y in (x, x[mask]))
    assert_on_every_rank(exact, [plain, plain, weighted, weighted])
    assert_on_every_rank(synced, plain[1])
    assert_on_every_rank(narrow, [plain, weighted], rtol=2e-3, atol=4e-3)
    assert {leaf.dtype for leaf in jax.tree.leaves(narrow)} == {np.dtype("float32")}


@by_default("pmap", "checked")
def test_the_loss_may_hold_collectives_or_ignore_the_batch(mode):
    def coupled(w, x):
        return jnp.sin(w * x * rsdist.all_gather(w * x, "i").sum())

    def replicated(w, x):
        return jnp.cos(rsdist.all_reduce(w * x, "i", op="mean"))

    def all_three(w, x):
        losses = (coupled, replicated, lambda w, _: w**2)
        return [rsdist.value_and_grad(loss, "i")(w, x) for loss in losses]

    x = normal(6, 4)
    whole = [
        lambda w: jnp.sin(w * x * (w * x).sum()).mean(),
        lambda w: jnp.cos((w * x).mean()),
        lambda w: w**2,
    ]
    expected = [jax.jit(jax.value_and_grad(loss))(0.7) for loss in whole]
    assert_on_every_rank(mapped(mode, all_three)(0.7, x), expected)


@by_default("simulate")
def test_aux_stays_per_rank_and_other_arguments_pass_through(mode):
    def loss(w, x, scale, *, shift):
        return (w * x.sum() * scale + shift, x.size), x.sum()

    def both(w, x):
        functions = [rsdist.value_and_grad(loss, "i", True, True, parts) for parts in (1, 2)]
        return [fn(w, x, 3.0, shift=0.0) for fn in functions]

    x = normal(7, 2, 4)
    ((value, aux), grad), ((_, parts), _) = mapped(mode, both)(1.0, x)
    assert_on_every_rank((value, grad), (3 * x.mean(),) * 2)
    np.testing.assert_allclose(aux, x.sum(1), rtol=1e-5)
    np.testing.assert_allclose(parts, x.reshape(2, 2, 2).sum(1), rtol=1e-5)


def test_two_axes_and_replicated_typing():
    x = normal(8, 8, 5)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    fn = rsdist.value_and_grad(model.loss, ("b", "a"), microbatches=2)
    fn = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=(P(), P(("a", "b"))), out_specs=P()))
    got = jax.tree.map(lambda leaf: leaf[None], jax.device_get(fn(PARAMS, x)))
    assert_on_every_rank(got, jax.jit(jax.value_and_grad(model.loss))(PARAMS, x))


def test_narrow_types_neither_overflow_nor_lose_small_terms():
    def run(_, x):
        def tokens(w, x):
            return w * x * 1e5, 1e5

        def part(w, x):
            return (w * x).sum()

        small = jnp.bfloat16([256] + [1] * 255)
        return (
            rsdist.sync_gradients(x, "i", jnp.float16),
            rsdist.value_and_grad(tokens, "i", weighted=True, wire_dtype=jnp.float16)(1.0, x)[1],
            rsdist.value_and_grad(part, "i", microbatches=256)(jnp.bfloat16(1), small)[1],
        )

    result = mapped("pmap", run)(0, np.float32([30000, 31000, 32000, 35000]))
    assert_on_every_rank(result, (32000.0, 32000.0, 2.0), rtol=4e-3)
    assert result[2].dtype == jnp.bfloat16


def test_gradients_are_divided_before_they_are_narrowed():
    def run(_, x):
        gradient = rsdist.value_and_grad(lambda w, x: (w * x).sum(), "i", microbatches=4)
        return (
            rsdist.sync_gradients(x, "i", jnp.float16),
            gradient(jnp.float16(1e-3), jnp.full(4, 20000, jnp.float16))[1],
        )

    # Each mean fits in float16. The first rank's gradient does not, nor the microbatches' sum.
    result = mapped("pmap", run)(0, np.float32([100000, 0, 0, 0]))
    assert_on_every_rank(result, (25000.0, 20000.0), rtol=1e-3)


def reduced_types(fn):
    text = cuda_program(fn, PARAMS, normal(0, 32, 5), in_specs=(P(), P("i")), out_specs=P())
    return sorted(re.findall(r'stablehlo.all_reduce".*?\}\) : \(tensor<(\w+)>', text, re.DOTALL))


@pytest.mark.gpu_compiler
def test_a_step_communicates_once_and_in_the_wire_type():
    def weighted(params, x):
        return model.loss(params, x), len(x)

    assert reduced_types(rsdist.value_and_grad(model.loss, "i", microbatches=4)) == ["51xf32"]
    assert reduced_types(rsdist.value_and_grad(weighted, "i", weighted=True)) == ["52xf32"]
    narrow = rsdist.value_and_grad(model.loss, "i", wire_dtype=jnp.bfloat16)
    assert reduced_types(narrow) == ["50xbf16", "f32"]


@pytest.mark.gpu_compiler
def test_large_leaves_travel_alone_and_keep_their_places():
    grads = [normal(index, 2, size) for index, size in enumerate([3, 10_000, 5, 20_000])]

    def sync(grads):
        return rsdist.sync_gradients(grads, "i")

    assert_on_every_rank(jax.pmap(sync, "i")(grads), [grad.mean(0) for grad in grads])
    stacked = [np.tile(grad, (4, 1)) for grad in grads]
    assert cuda_program(sync, stacked, in_specs=P("i"), out_specs=P()).count("all_reduce") == 3


@pytest.mark.long
def test_training_on_1_3_and_4_devices_equals_one_with_a_last_batch_that_does_not_divide():
    batches, optimizer = np.split(normal(9, 29, 5), [12, 24]) * 3, optax.sgd(0.01, momentum=0.9)

    @jax.jit
    def alone(params, state, x):
        updates, state = optimizer.update(jax.grad(model.loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    def step(params, state, batch):
        _, grads = rsdist.value_and_grad(masked_sum, "i", weighted=True)(params, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    step = jax.pmap(step, "i")
    expected = initial = PARAMS, jax.jit(optimizer.init)(PARAMS)
    for x in batches:
        expected = alone(*expected, x)
    for devices in (jax.devices()[:count] for count in (1, 3, 4)):
        state = rsdist.replicate(initial, axis_name="i", devices=devices)
        for x in batches:
            state = step(*state, rsdist.shard_batch(x, devices=devices))
        assert_on_every_rank(state, jax.device_get(expected))


@by_default("pmap")
def test_a_synchronized_optimizer_clips_the_mean_gradient(mode):
    plain = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
    optimizer, batches = rsdist.optax.synchronized(plain, "i"), normal(10, 3, 4, 2, 5)

    def train(params, batches):
        def step(carry, x):
            params, state = carry
            updates, state = optimizer.update(per_rank_grad(model.loss, params, x), state, value=0)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0]

    result = mapped(mode, train)(PARAMS, batches.swapaxes(0, 1))
    assert_on_every_rank(result, model.train(plain, batches))


def test_gradients_that_jax_has_summed_are_refused():
    def step(params, x):
        return rsdist.sync_gradients(jax.grad(model.loss)(params, x), "i")

    with pytest.raises(ValueError, match=r"grads\['b'\] is already equal.*rsdist.value_and_grad"):
        mapped("checked", step)(PARAMS, normal(0, 2, 3, 5))


@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (model.loss, {"axis_name": "j"}, ValueError, "unbound"),
        (model.loss, {"microbatches": 2}, ValueError, "3 samples on each rank"),
        (model.loss, {"microbatches": 0}, ValueError, "at least 1"),
        (model.loss, {"microbatches": 1.5}, TypeError, "microbatches"),
        (model.loss, {"wire_dtype": jnp.int8}, TypeError, "wire_dtype"),
        (model.loss, {"wire_dtype": "small"}, TypeError, "wire_dtype"),
        (model.loss, {"weighted": True}, TypeError, r"must return \(loss_sum, count\)"),
        (model.loss, {"has_aux": True}, TypeError, r"must return \(loss, aux\)"),
        (model.errors, {}, TypeError, r"loss is a scalar.*\(3,\)"),
        (lambda p, x: (1.0, 2), {}, TypeError, "a sum and a count, pass weighted=True"),
        (model.loss, {"argnums": 1}, TypeError, "differentiates the first argument"),
    ],
)
def test_misuse_fails_while_tracing(loss, options, error, message):
    with pytest.raises(error, match=message):
        fn = rsdist.value_and_grad(loss, **{"axis_name": "i", **options})
        mapped("simulate", fn).trace(PARAMS, normal(0, 2, 3, 5))


def test_integer_gradients_are_refused():
    with pytest.raises(TypeError, match=r"grads\['steps'\] has dtype int32"):
        rsdist.simulate(lambda x: rsdist.sync_gradients({"steps": x}, "i"), "i")(jnp.arange(2))


def test_samples_beside_the_batch_are_warned_of():
    x, y = np.float32([[1, 2, 3, 4]]), np.float32([[5, 10, 15, 20]])

    def gradient(loss, *args, **kwargs):
        step = rsdist.value_and_grad(loss, "i", microbatches=4)
        return jax.jit(rsdist.simulate(step, "i"))(np.zeros(1, "f"), *args, **kwargs)[1]

    def loss(w, x, y):
        return ((w * x - y) ** 2).mean()

    for args, kwargs in [((x, y), {}), ((x,), {"y": y})]:
        with pytest.warns(UserWarning, match=r"y has 4 rows.*\(x, y\)"):
            gradient(loss, *args, **kwargs)
    assert gradient(lambda w, batch: loss(w, *batch), (x, y)) == -75
