import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsdist
from tests.training.maps import assert_on_every_rank, by_default, mapped
from tests.training.model import normal


def test_padding_does_not_count_towards_accuracy():
    correct = np.array([True, False, False, False, False])
    samplers = [rsdist.DistributedSampler(5, 2, rank, shuffle=False) for rank in range(2)]
    indices, mask = map(np.stack, zip(*(next(s.batches(3)) for s in samplers), strict=True))
    assert correct[indices].sum() == 2
    accuracy = jax.pmap(lambda x, mask: rsdist.weighted_mean(x, mask, "i"), "i")
    assert_on_every_rank(accuracy(correct[indices], mask), 1 / 5)


@by_default("simulate")
def test_weighted_means_equal_numpys(mode):
    x, weight = normal(0, 3, 4, 2), np.abs(normal(1, 3, 4))
    weight[2] = weight[0, 1] = 0

    def means(_, own):
        x, weight = own
        return (
            rsdist.weighted_mean({"rows": x, "first": x[:, 0]}, weight, "i"),
            rsdist.weighted_mean(x, weight[:, None], "i"),
            rsdist.weighted_mean(x[0], weight[0], "i"),
            rsdist.weighted_mean(x, weight * 0, "i"),
        )

    rows = np.average(x.reshape(12, 2), 0, weight.ravel())
    expected = {"rows": rows, "first": rows[0]}, rows.mean(), np.average(x[:, 0], 0, weight[:, 0])
    x[weight == 0] = np.nan
    assert_on_every_rank(mapped(mode, means)(0, (x, weight)), (*expected, np.zeros(2)))


@by_default("checked")
def test_moments_equal_numpys_when_a_rank_holds_only_padding(mode):
    x, mask = normal(2, 3, 4, 5, 2), np.arange(4) < np.array([[4], [1], [0]])

    def moments(_, own):
        x, padded, mask = own
        return (
            rsdist.moments(x, "i"),
            rsdist.moments(padded, "i", axes=(0, -2), mask=mask),
            rsdist.moments({"far": padded + 1000}, "i", (0, 1, 2), mask)[1]["far"],
            rsdist.moments(padded, "i", (0, 1, 2), mask & False),
        )

    padded = np.where(mask[..., None, None], x, np.inf)
    whole, real, far, nothing = mapped(mode, moments)(0, (x, padded, mask))
    assert_on_every_rank(whole, (x.mean((0, 1)), x.var((0, 1))))
    assert_on_every_rank(real, (x[mask].mean((0, 1)), x[mask].var((0, 1))))
    assert_on_every_rank(far, x[mask].var(), rtol=1e-4)
    assert_on_every_rank(nothing, (0.0, 0.0))


@by_default("pmap")
def test_batch_norm_has_the_gradient_of_one_device(mode):
    x, mask, w = normal(3, 3, 4, 2), np.arange(4) < np.array([[4], [2], [0]]), normal(4, 2, 2)

    def losses(hidden, mean, variance):
        return jnp.sin((hidden - mean) * jax.lax.rsqrt(variance + 1e-5)).sum(-1)

    def loss(w, batch):
        hidden, mask = batch[0] @ w, batch[1]
        return losses(hidden, *rsdist.moments(hidden, "i", mask=mask)) @ mask, mask.sum()

    def whole(w):
        hidden = x[mask] @ w
        return losses(hidden, hidden.mean(0), hidden.var(0)).mean()

    result = mapped(mode, rsdist.value_and_grad(loss, "i", weighted=True))(w, (x, mask))
    assert_on_every_rank(result, jax.jit(jax.value_and_grad(whole))(w))


def test_what_the_mask_hides_reaches_no_gradient_of_moments():
    x, mask = normal(5, 2, 3), np.arange(3) < np.array([[3], [1]])

    def variance(x):
        return rsdist.simulate(lambda x, mask: rsdist.moments(x, "i", mask=mask), "i")(x, mask)[1][
            0
        ]

    expected = np.where(mask, 2 * (x - x[mask].mean()) / mask.sum(), 0)
    for hidden in (np.nan, np.inf, 3e38):
        gradient = jax.jit(jax.grad(variance))(np.where(mask, x, np.float32(hidden)))
        np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_sixteen_bit_input_is_summed_in_float32():
    x = np.float16([[30000, 30016] * 2, [30032, 30048] * 2])
    mean, variance = mapped("simulate", lambda _, x: rsdist.moments(x, "i"))(0, x)
    assert mean.dtype == variance.dtype == jnp.float32
    assert_on_every_rank((mean, variance), (30024.0, 320.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rsdist.weighted_mean({"a": x}, x[0], "i"), r"\(3,\).*\(4, 3\).*x\['a'\]"),
        (lambda x: rsdist.moments(x[0], "i", mask=x), "mask has shape"),
        (lambda x: rsdist.moments(x, "i", axes=2), "moments: x: axis 2"),
        (lambda x: rsdist.moments(x, "j"), "unbound"),
    ],
)
def test_misuse_fails_while_tracing(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(rsdist.simulate(call, "i"), normal(0, 2, 4, 3))
