"""A classifier of padded sequences, with ring attention. The gradient is taken outside."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "ring": 4}
REACH = 9


def arguments(normal, rng):
    params = {"taps": normal(3, 10, scale=0.5), "qkv": normal(10, 18, scale=0.4)}
    params |= {"relative": normal(2 * REACH + 1), "head": normal(12, 3)}
    return params, normal(4, 20, 10), rng.integers(8, 21, 4), rng.integers(0, 3, 4)


def convolve(x, taps):
    before = rsdist.shift(x[:, -1:], "ring", wrap=False)
    after = rsdist.shift(x[:, :1], "ring", offset=-1, wrap=False)
    padded = jnp.concatenate([before, x, after], 1)
    return x + sum(tap * padded[:, i : i + x.shape[1]] for i, tap in enumerate(taps))


def attend(q, k, v, positions, is_real, relative):
    rank, size, block = rsdist.rank("ring"), rsdist.size("ring"), q.shape[1]
    peak = jnp.full((*q.shape[:2], 1), -1e9, "float32")
    total, mixed = jnp.zeros_like(peak), jnp.zeros(q.shape, "float32")
    for hop in range(size):
        source = (rank - hop) % size
        distance = positions[:, None] - (source * block + jnp.arange(block))
        scores = jnp.einsum("bqd,bkd->bqk", q, k).astype("float32") * q.shape[-1] ** -0.5
        scores += relative[jnp.clip(distance, -REACH, REACH) + REACH]
        scores = jnp.where(is_real[:, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, lax.stop_gradient(scores).max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * rescale + weights.sum(-1, keepdims=True)
        mixed = mixed * rescale + weights @ v.astype("float32")
        peak = new_peak
        if hop < size - 1:
            k, v = rsdist.shift((k, v), "ring")
            is_real = rsdist.shift(is_real, "ring")
    return (mixed / total).astype(q.dtype)


def loss_fn(params, x, lengths, labels):
    positions = rsdist.rank("ring") * x.shape[1] + jnp.arange(x.shape[1])
    is_real = positions < lengths[:, None]
    x = convolve(x * is_real[..., None], params["taps"])
    q, k, v = jnp.split(x @ params["qkv"], 3, -1)
    encoded = v + attend(q, k, v, positions, is_real, params["relative"])
    first = rsdist.broadcast(encoded[:, 0], "ring")
    summed = rsdist.all_reduce((encoded * is_real[..., None]).sum(1), "ring")
    pooled = summed / lengths[:, None].astype(x.dtype)
    logits = (jnp.concatenate([first, pooled], -1) @ params["head"]).astype("float32")
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
    return lax.pmean(losses.mean(), "data")


def build(mesh):
    specs = P(), P("data", "ring"), P("data"), P("data")
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=specs, out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
