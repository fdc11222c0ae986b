"""`dispatch`, `combine` and `cross_entropy` against one device, with their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import rsdist
from rsdist import combine, cross_entropy, dispatch
from rsdist.collectives import ragged_exchange
from tests.collectives import test_processes
from tests.collectives.worlds import long, shard_rows, slow
from tests.training.maps import grid, place, quick_jit

PATTERNS = ["even", "one expert", "empty experts", "some none", "all none"]


@pytest.fixture(params=[1, 2], ids=["one_hop", "two_hops"])
def hops(request, monkeypatch):
    """Takes that many all-to-alls, however few the rows."""
    monkeypatch.setattr(ragged_exchange, "hop_bytes", lambda _: (1.5 - request.param) * np.inf)


def choose(rng, pattern, shape, experts):
    low, high = {
        "even": (0, experts),
        "one expert": (experts - 1, experts),
        "empty experts": (1, 3),
        "some none": (-2, experts + 2),
        "all none": (-1, 0),
    }[pattern]
    return rng.integers(low, high, shape, np.int32)


def slots_of(choices, experts, capacity, per_rank=False):
    """Each choice's slot among those of all experts, or -1. Ranks are the first axis."""
    slots, filled = np.full(choices.shape, -1), np.zeros((len(choices), experts), int)
    for index, expert in np.ndenumerate(choices):
        if not 0 <= expert < experts or filled[:, expert].sum() == capacity:
            continue
        if not (per_rank and filled[index[0], expert] == capacity // len(choices)):
            slots[index] = expert * capacity + filled[:, expert].sum()
            filled[index[0], expert] += 1
    return slots, filled.sum(0)


def expert_layer(axis_name="i", **options):
    def layer(x, gates, weights, choices):
        rows, route = dispatch(x, choices, axis_name, **options)
        used = jnp.arange(options["capacity"]) < route.counts[:, None]
        results = jnp.where(used[..., None], jnp.tanh(rows @ weights), jnp.nan)
        return combine(results, route, jnp.where(route.kept, gates, jnp.nan))

    return layer


def layer_on_one_device(x, gates, weights, choices, kept):
    chosen = weights.reshape(-1, *weights.shape[2:])[jnp.where(kept, choices, 0)]
    results = jnp.tanh(jnp.einsum("rti,rtkio->rtko", x, chosen))
    return jnp.einsum("rtk,rtko->rto", gates * kept, results)


def with_derivatives(function):
    """Its value, gradient, and the derivatives of both along the floats themselves."""

    def derive(floats, *rest):
        def loss(floats):
            y = function(*floats, *rest)
            return jnp.sum(jnp.cos(jnp.arange(y.size)).reshape(y.shape) * (y + y * y)), y

        return jax.jvp(jax.grad(loss, has_aux=True), (floats,), (floats,))

    return derive


def assert_close(actual, expected, tolerance=2e-5):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == wanted.shape and np.isfinite(wanted).all()
        atol = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, atol=atol, equal_nan=False)


@pytest.mark.parametrize(
    ("mode", "n", "k", "capacity", "per_rank"),
    [
        ("checked", 3, (2,), 5, False),
        long("pmap", 3, (), 7, True),
        long("vmap", 5, (8,), 12, False),
        slow("unchecked", 8, (8,), 200, False),
        slow("checked", 1, (2,), 3, False),
        slow("vmap", 16, (), 2, False),
        slow("unchecked", 2, (1,), 4, True),
    ],
)
def test_rows_arrive_bit_for_bit_and_come_back(worlds, rng, hops, mode, n, k, capacity, per_rank):
    tokens, experts = 7, 2 * n + 2 * (n == 1)
    options = {"experts": experts, "capacity": capacity, "per_rank": per_rank}
    x = {
        "bits": rng.integers(0x7F00, 0x8100, (n, tokens, 2, 3), np.uint16).view(jnp.bfloat16),
        "ids": 1 + np.arange(n * tokens, dtype=np.int32).reshape(n, tokens),
    }
    # The patterns share a compilation, and show that vmap can batch the choices.
    choices = np.stack([choose(rng, each, (n, tokens, *k), experts) for each in PATTERNS * 3], 1)

    def on_rank(x, choices):
        rows, route = jax.vmap(lambda each: dispatch(x, each, "i", **options))(choices)
        return rows, route.counts, route.kept, jax.vmap(combine)(rows["ids"], route)

    rows, counts, kept, back = worlds.run(mode, n, on_rank, x, choices, quick=True)
    for case in range(choices.shape[1]):
        slots, filled = slots_of(choices[:, case], **options)
        np.testing.assert_array_equal(counts[:, case].ravel(), filled)
        np.testing.assert_array_equal(kept[:, case], slots >= 0)
        taken = (slots >= 0).reshape(n, tokens, -1).sum(2)
        np.testing.assert_array_equal(back[:, case], x["ids"] * taken)
        for name, values in x.items():
            expected = np.zeros((experts * capacity, *values.shape[2:]), values.dtype)
            expected[slots[slots >= 0]] = values[np.nonzero(slots >= 0)[:2]]
            assert rows[name].shape[2:] == (experts // n, capacity, *values.shape[2:])
            assert rows[name][:, case].tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("mode", "n", "k", "per_rank"),
    [
        long("checked", 3, 2, False),
        slow("pmap", 3, 8, True),
        slow("vmap", 4, 1, False),
        slow("unchecked", 2, 8, False),
        slow("checked", 1, 2, True),
    ],
)
def test_a_layer_and_its_derivatives_ignore_nans_in_unused_slots(
    worlds, rng, hops, mode, n, k, per_rank
):
    options = {"experts": 3 * n, "capacity": 2 * k + n, "per_rank": per_rank}
    floats = [rng.standard_normal(s, "f") for s in [(n, 6, 4), (n, 6, k), (n, 3, 4, 5)]]
    choices = np.stack([choose(rng, each, (n, 6, k), 3 * n) for each in PATTERNS])
    kept = np.stack([slots_of(each, **options)[0] >= 0 for each in choices])

    def for_each_pattern(function, *rest):
        def derive(floats, *rest):
            return jax.lax.map(lambda each: with_derivatives(function)(floats, *each), rest)

        return worlds.call(derive, floats, *rest, quick=True)

    actual = for_each_pattern(worlds.map(mode, n, expert_layer(**options)), choices)
    assert_close(actual, for_each_pattern(layer_on_one_device, choices, kept))


@pytest.mark.long
def test_a_tuple_of_axes_beside_one_that_splits_each_expert(cpu_worlds, rng):
    options, axes = {"experts": 8, "capacity": 4}, ("c", "a")
    x, gates, weights = (rng.standard_normal(s, "f") for s in [(4, 6, 4), (4, 6, 2), (4, 2, 4, 6)])
    choices = choose(rng, "even", (4, 6, 2), 8)
    specs = P(axes), P(axes), P(axes, None, None, "b"), P(axes)

    @jax.shard_map(
        mesh=cpu_worlds.mesh(a=2, b=2, c=2), in_specs=specs, out_specs=P(axes, None, "b")
    )
    def layer(*blocks):
        return jax.checkpoint(expert_layer(axes, **options))(*(x[0] for x in blocks))[None]

    args, kept = ([x, gates, weights], choices), slots_of(choices, **options)[0] >= 0
    expected = cpu_worlds.call(with_derivatives(layer_on_one_device), *args, kept, quick=True)
    assert_close(cpu_worlds.call(with_derivatives(layer), *args, quick=True), expected)


@pytest.mark.long
def test_rows_that_stay_sharded_over_an_explicit_axis(rng):
    def layer(x, choices):
        return combine(*dispatch(x, choices, "data", experts=4, capacity=3))

    x, choices = rng.standard_normal((8, 4), "f"), choose(rng, "even", (8, 2), 4)
    mesh, specs = grid(2, 2, "explicit"), {"in_specs": P("data"), "out_specs": P("data")}
    mapped = jax.shard_map(layer, mesh=mesh, axis_names={"data"}, **specs)
    with jax.set_mesh(mesh):
        args = place((x, choices), mesh, (P("data", "model"), P("data")))
        gradient = quick_jit(jax.grad(lambda *args: (mapped(*args) ** 2).sum()))(*args)
    taken = (slots_of(choices[None], 4, 3)[0] >= 0).sum(2).T
    np.testing.assert_allclose(gradient, 2 * taken**2 * x, rtol=1e-6)


def test_narrow_results_are_rounded_once_and_keep_their_dtype():
    def layer(x, gates):
        rows, route = dispatch(x, np.uint8([[0, 1, 255]]), "i", experts=256, capacity=2)
        return combine(rows, route, gates)

    x, gates = jnp.ones((2, 1), jnp.bfloat16), jnp.float32([[[256, 1, 1]]] * 2)
    result = jax.jit(rsdist.simulate(layer, "i"))(x, gates)
    assert result.dtype == jnp.bfloat16 and result.tolist() == [[258]] * 2


@pytest.mark.long
@pytest.mark.parametrize("shape", [(0,), (0, 2), (3, 0)])
def test_without_tokens_or_choices(cpu_worlds, shape):
    def loss(x):
        rows, route = dispatch(x, np.zeros(shape, int), "i", experts=2, capacity=3)
        return rows.sum() + combine(rows + 1, route).sum()

    x = np.ones((2, shape[0], 4), "f")
    value, gradient = cpu_worlds.run("checked", 2, jax.value_and_grad(loss), x, quick=True)
    assert not value.any() and not gradient.any() and gradient.shape == x.shape


@pytest.mark.long
@pytest.mark.parametrize(("per_rank", "exchanges", "most"), [(False, 2, 2.1), (True, 1, 1.2)])
def test_what_dispatch_sends_and_holds(cpu_worlds, per_rank, exchanges, most):
    tokens, width = 2048, 64
    options = {"experts": 64, "capacity": 8 * tokens * 2 * 5 // (4 * 64), "per_rank": per_rank}
    step = shard_rows(lambda x, i: dispatch(x, i, "i", **options)[0], cpu_worlds.mesh(i=8), "i")
    types = [jax.ShapeDtypeStruct((8, tokens, n), dtype) for n, dtype in [(width, "f"), (2, "i")]]
    table, chosen_bytes = rsdist.explain(step, *types), tokens * 2 * width * 4
    assert [row.operation for row in table] == ["all_gather"] + ["all_to_all"] * exchanges
    assert table.link_bytes < most * chosen_bytes and table.memory_bytes < 7 * chosen_bytes


def split_words(logits, n):
    return np.stack(np.split(logits, n, -1))


@pytest.mark.parametrize(
    ("mode", "n"), [("checked", 3), long("pmap", 3), long("vmap", 4), slow("unchecked", 2)]
)
def test_cross_entropy_and_its_derivatives_for_every_label(worlds, rng, mode, n):
    labels = np.arange(-5 * n, 5 * n, dtype=np.int8).reshape(2, -1)
    logits = 3 * rng.standard_normal((*labels.shape, 5 * n), "f")
    mapped = worlds.map(mode, n, lambda block: cross_entropy(block, labels, "i"))

    def on_one_device(blocks):
        whole = jnp.concatenate(blocks, -1)
        return jnp.stack([optax.softmax_cross_entropy_with_integer_labels(whole, labels)] * n)

    args = [split_words(logits, n)]
    assert_close(
        *(worlds.call(with_derivatives(f), args, quick=True) for f in (mapped, on_one_device))
    )


@pytest.mark.parametrize("dtype", ["float32", long("bfloat16"), long("float16")])
def test_cross_entropy_of_huge_and_masked_logits(cpu_worlds, dtype):
    huge, inf = float(jnp.finfo(dtype).max) / 4, np.inf
    rows = [[huge, -huge, 0, huge], [-huge] * 4, [1, 2, -inf, -inf], [1024, 1024, 1032, 1016]]
    logits = np.repeat(np.array(rows, jnp.dtype(dtype)), 2, 0)
    labels = np.int32([0, 1, 1, 2, 0, 1, 2, 3])

    def loss(block):
        losses = cross_entropy(block, labels, "i")
        return losses.sum(), losses

    specs = {"in_specs": P(None, "i"), "out_specs": (P(None, "i"), P())}
    step = jax.shard_map(jax.grad(loss, has_aux=True), mesh=cpu_worlds.mesh(i=2), **specs)
    gradient, losses = cpu_worlds.call(step, logits, quick=True)
    shifted = logits.astype(float) - logits.astype(float).max(1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    assert (losses.dtype, gradient.dtype) == (np.float32, logits.dtype)
    np.testing.assert_allclose(losses, -logs[np.arange(8), labels], rtol=1e-6, atol=1e-7)
    expected = np.exp(logs) - np.eye(4)[labels]
    np.testing.assert_allclose(gradient.astype(float), expected, atol=float(jnp.finfo(dtype).eps))


def test_cross_entropy_rounds_the_logits_of_a_narrow_matmul_alike_for_all_terms(cpu_worlds, rng):
    h, w = (rng.normal(0, 6, shape).astype(jnp.bfloat16) for shape in [(64, 16), (2, 16, 32)])
    labels = (h.astype("f") @ np.concatenate(w, 1).astype("f")).argmax(1)
    losses = cpu_worlds.run("checked", 2, lambda w: cross_entropy(h @ w, labels, "i"), w)
    assert losses.min() == 0 and np.median(losses) < 1e-6


def test_labels_that_are_out_of_range_or_differ_between_ranks_give_nan():
    loss = jax.jit(rsdist.simulate(lambda *args: cross_entropy(*args, "i"), "i"))
    losses = loss(np.zeros((2, 4, 3), "f"), np.int32([[5, 6, -7, 1], [5, 6, -7, 2]]))
    np.testing.assert_allclose(losses, [[np.log(6), np.nan, np.nan, np.nan]] * 2, rtol=1e-6)


def test_cross_entropy_keeps_no_wide_logits_for_the_backward_pass(cpu_worlds):
    labels, logits = np.zeros(8, int), jax.ShapeDtypeStruct((8, 1000), jnp.bfloat16)
    specs = {"mesh": cpu_worlds.mesh(i=4), "in_specs": P(None, "i"), "out_specs": P()}
    loss = jax.shard_map(lambda x: cross_entropy(x, labels, "i"), **specs)
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(loss, x)[1], logits))
    assert [x.dtype for x in kept if x.size >= 1000] == [jnp.bfloat16]


X, CHOICES = np.ones((3, 4), "f"), np.zeros((3, 2), int)


def sending(x=X, choices=CHOICES, **options):
    return dispatch(x, choices, "i", **{"experts": 4, "capacity": 5} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sending(experts=3), ValueError, "2 ranks cannot share experts=3"),
        (lambda: sending(capacity=2.5), TypeError, "capacity=2.5 is not an integer"),
        (lambda: sending(capacity=0), ValueError, "Pass at least 1"),
        (lambda: sending(capacity=1, per_rank=True), ValueError, "from each rank. Pass at least 2"),
        (lambda: sending(choices=X), TypeError, "float32. Pass integers"),
        (lambda: sending(choices=CHOICES[:2]), ValueError, r"\(3,\) or \(3, k\)"),
        (lambda: sending(choices=CHOICES[..., None]), ValueError, "flatten a batch"),
        (lambda: sending(choices=CHOICES + 4), ValueError, "holds 4. Use 0 to 3"),
        (lambda: sending(x=[X, X[:2]]), ValueError, r"x\[1\] has 2 rows"),
        (lambda: combine(*sending()[::-1]), TypeError, "the second result of dispatch"),
        (lambda: combine({"y": X}, sending()[1]), ValueError, r"rows\['y'\] has .* with \(2, 5\)"),
        (lambda: combine(*sending(), X), ValueError, r"one for each choice: \(3, 2\)"),
        (lambda: cross_entropy(X, X[:, 0], "i"), TypeError, "an integer for each label"),
        (lambda: cross_entropy(CHOICES, CHOICES[:, 0], "i"), TypeError, "Pass floats"),
        (lambda: cross_entropy(X, CHOICES, "i"), ValueError, "the shape of labels"),
        (lambda: cross_entropy(X, CHOICES[:, 0], "j"), ValueError, "unbound axis name"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(rsdist.simulate(lambda _: call(), "i"), np.ones(2))


@pytest.mark.slow
@pytest.mark.ci
def test_with_a_process_for_each_rank():
    keywords = "bit_for_bit or a_layer or every_label or whatever_the_skew"
    suites = [f"tests/collectives/test_{name}.py" for name in ("experts", "ragged")]
    test_processes.assert_suites_pass(3, "not gpu and not slow", keywords, suites)


@pytest.mark.parametrize(("experts", "is_scanned"), [(4, True), (2, True), (2, False)])
def test_experts_that_were_gathered_for_want_of_keep_are_told_so(experts, is_scanned):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.P(None, "i", None, None)

    def layer(x, weights):
        rows, route = rsdist.dispatch(x, np.zeros(2, int), "i", experts=experts, capacity=2)
        return rsdist.combine(rows @ weights["up"], route), None

    def model(keep, stack, x):
        if is_scanned:
            return rsdist.scan_layers(layer, x, {"up": stack}, spec, "i", keep=keep)[0]
        return layer(x, {"up": rsdist.unshard(stack, spec, "i", keep=keep)[0]})[0]

    def trace(keep):
        specs = {"in_specs": (spec, jax.P("i")), "out_specs": jax.P("i")}
        step = jax.shard_map(lambda *args: model(keep, *args), mesh=mesh, **specs)
        return jax.eval_shape(step, np.ones((3, experts, 5, 5), "f"), np.ones((4, 5), "f"))

    assert trace(spec).shape == (4, 5)
    with pytest.raises((TypeError, ValueError), match=r"shards\['up'\].* keep=|unshard.* keep="):
        trace(None)
