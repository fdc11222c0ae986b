"""Misuse, empty arrays, masks and the types of indices."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import rsdist
from rsdist import arrays
from rsdist.arrays import quantiles

X = np.ones((2, 4, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: arrays.cumsum(x, "j"), ValueError, "unbound axis name"),
        (lambda x: arrays.sort({"a": x}, "i"), TypeError, "a dict.*jax.tree.map"),
        (lambda x: arrays.argsort(x, "i", axis=2), ValueError, "axis=2.*Use -2 to 1"),
        (lambda x: arrays.cumsum(x[0, 0], "i"), ValueError, "A scalar has no axis"),
        (lambda x: arrays.top_k(x, 7, "i"), ValueError, "k=7.*Use 0 to 6"),
        (lambda x: arrays.top_k(x, "i", 2), TypeError, "k='i' is not an integer"),
        (lambda x: arrays.quantile(x, 50, "i"), ValueError, "q=50.*percents"),
        (lambda x: arrays.quantile(x, [[0.5]], "i"), ValueError, r"shape \(1, 1\)"),
        (lambda x: arrays.quantile(x, "median", "i"), TypeError, "0.5 for the median"),
        (lambda x: arrays.quantile(x * 1j, 0.5, "i"), TypeError, "complex64"),
        (lambda x: arrays.quantile(x[:0], 0.5, "i"), ValueError, "at least one entry"),
        (lambda x: arrays.quantile(x, 0.5, "i", where=x), TypeError, "Pass booleans"),
        (lambda x: arrays.quantile(x, 0.5, "i", where=x[0] > 0), ValueError, r"or \(4,\)"),
        (lambda x: arrays.take(x, x, "i"), TypeError, "float32. Pass integers"),
        (lambda x: arrays.take(x[:0], 0, "i"), ValueError, "at least one entry"),
        (lambda x: arrays.fftn(x, "i", axes=(0, -2)), ValueError, "repeats an axis"),
        (lambda x: arrays.ifftn(x, "i", axes=0), TypeError, r"Write axes=\(0,\)"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(rsdist.simulate(call, "i"), X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: arrays.sort(x, "i"),
        lambda x: arrays.argsort(x, "i"),
        lambda x: arrays.quantile(x, 0.5, "i"),
        lambda x: arrays.take(x, jnp.zeros(3, int), "i"),
        lambda x: arrays.top_k(x, 3, "i"),
    ],
)
def test_indices_that_would_overflow_are_refused(call):
    with pytest.raises(ValueError, match="4294967296 rows, too many for int32"):
        jax.eval_shape(rsdist.simulate(call, "i"), jax.ShapeDtypeStruct((4, 2**30), "float32"))


def on_devices(function, *args, out=P("i")):  # noqa: B008
    mesh = jax.sharding.Mesh(jax.devices()[:3], ("i",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=out))(*args)


@pytest.mark.parametrize("shape", [(0, 2), (6, 0)])
def test_empty_arrays(shape):
    def blocks(x):
        functions = arrays.cumsum, arrays.sort, arrays.argsort
        return [function(x, "i") for function in functions], arrays.take(x, np.int32([]), "i")

    def shared(x):
        return arrays.top_k(x, 0, "i", axis=0), arrays.quantile(x, [], "i", axis=int(not len(x)))

    x = jnp.zeros(shape)
    results, taken = on_devices(blocks, x)
    assert [result.shape for result in results] == [shape] * 3 and taken.shape == (0, shape[1])
    assert not any(result.size for result in jax.tree.leaves(on_devices(shared, x, out=P())))


def test_a_running_sum_of_narrow_floats_is_rounded_once():
    # The first block's total, 257, is no bfloat16. All the later sums are.
    x = jnp.bfloat16([256, 1, -256, 1, 1, 1])
    sums = on_devices(lambda x: arrays.cumsum(x, "i"), x)
    assert sums.dtype == x.dtype and sums.tolist() == [256, 256, 1, 2, 3, 4]


@pytest.mark.parametrize("columns", [2, pytest.param(6, marks=pytest.mark.long)])
def test_a_mask_for_each_entry_and_a_derivative_by_q(columns):
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(12, columns)).astype("f"), rng.random((12, columns)) < 0.6
    x[~mask], mask[:, 0] = np.nan, False

    def ours(q):
        return on_devices(lambda x, m: arrays.quantile(x, q, "i", where=m), x, mask, out=P())

    value, slope = jax.jvp(ours, (0.3,), (1.0,))
    assert np.isnan(value[0])
    below, at, above = np.nanquantile(x[:, 1:].astype(float), [0.299, 0.3, 0.301], 0)
    np.testing.assert_allclose(value[1:], at, 1e-5)
    np.testing.assert_allclose(slope[1:], (above - below) / 0.002, 1e-4)


@pytest.mark.long
def test_ranks_that_ask_for_different_quantiles_get_nan():
    def ask(x, q):
        return arrays.quantile(x, q[0], "i")[None]

    result = on_devices(ask, np.arange(9.0), np.float32([[0.5, 0], [0.5, 0.5], [0.5, 1]]))
    np.testing.assert_array_equal(result, [[4, np.nan]] * 3)


def test_take_with_keys_and_with_narrow_unsigned_and_scalar_indices():
    keys, x = jax.random.split(jax.random.key(0), 300), np.arange(300)
    wanted = [np.int8([-128, 127, -1]), np.uint8([255, 0, 100]), np.uint32([299, 300, 2**32 - 1])]

    def blocks(x, keys, wanted):
        rows = [arrays.take(x, each[0], "i")[None] for each in wanted]
        return rows, [arrays.take(keys, wanted[1].repeat(count), "i") for count in (1, 100)]

    rows, taken = on_devices(blocks, x, keys, wanted)
    assert np.array(rows).tolist() == [[172, 127, 299], [255, 0, 100], [299, -(2**31), -(2**31)]]
    assert (taken[0] == keys[np.int32([255, 0, 100])]).all() and (taken[1][::100] == taken[0]).all()


@pytest.mark.long
def test_a_quantile_beside_infinities_is_exact_and_raises_no_false_alarm():
    x = np.float32([-np.inf] * 6 + [1, 2, np.inf, np.inf, np.inf, 5]).reshape(3, 4)
    counted = x != 5

    def on_rank(x, counted):
        return arrays.quantile(x, [0, 0.5, 0.55, 0.6, 0.7, 0.75, 1], "i", where=counted)

    with jax.debug_nans():
        found = jax.vmap(on_rank, axis_name="i")(x, counted)
    assert found[0].tolist() == [-np.inf, -np.inf, -np.inf, 1, 2, np.inf, np.inf]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_place_of_a_quantile_is_exact_at_any_length(dtype):
    rng = np.random.default_rng(0)
    q, last = np.append(rng.random(98), [0, 1]).astype(dtype), rng.integers(2**31, size=100)
    given = q if dtype == "float64" else jnp.asarray(q)
    whole, fraction = quantiles._place(given, jnp.asarray(last, "int32"))
    for each in zip(q.tolist(), last.tolist(), whole.tolist(), fraction.tolist(), strict=True):
        assert abs(Fraction(each[0]) * each[1] - each[2] - each[3]) < 1e-6


@pytest.mark.long
def test_a_traced_fraction_passes_strict_promotion_and_has_a_slope():
    def on_rank(x, q):
        return jax.value_and_grad(lambda q: arrays.quantile(x, q, "i"))(q)

    with jax.numpy_dtype_promotion("strict"):
        value, slope = jax.vmap(on_rank, (0, None), axis_name="i")(
            np.float32([[0, 2], [6, 7]]), 0.5
        )
    assert (value[0], slope[0]) == (4, 12)
