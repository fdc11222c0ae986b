"""A streaming speech encoder with ring attention over time learns to predict the next frame."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "time": 4}
CHUNK, TAPS = 4, 3


def arguments(normal, rng):
    params = {"taps": normal(TAPS, 5, 8, scale=0.3), "qkv": normal(3, 8, 2, 6, scale=0.5)}
    params |= {"out": normal(2, 6, 8, scale=0.4), "head": normal(8, 5, scale=0.4)}
    return params, normal(6, 28, 5) + normal(6, 1, 5), rng.integers(9, 29, 6, "int32")


def convolve(frames, taps):
    past = rsdist.shift(frames[:, 1 - TAPS :], "time", wrap=False)
    padded = jnp.concatenate([past, frames], 1)
    return sum(padded[:, i : i + frames.shape[1]] @ taps[i] for i in range(TAPS))


def rotate(x, times):
    angles = times[:, None, None] * 0.3 ** jnp.arange(x.shape[-1] // 2)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def ring_attention(q, k, v, times, is_real):
    rank, size, count = rsdist.rank("time"), rsdist.size("time"), q.shape[1]

    def visit(carry, hop):
        (k, v, is_real), peak, total, mixed = carry
        source = (rank - hop) % size
        key_times = source * count + jnp.arange(count)
        is_heard = key_times // CHUNK <= times[:, None] // CHUNK
        scores = jnp.einsum("bqnh,bknh->bqnk", q, k).astype("float32") * q.shape[-1] ** -0.5
        scores = jnp.where(is_heard[:, None] & is_real[:, None, None], scores, -1e9)
        new_peak = jnp.maximum(peak, lax.stop_gradient(scores).max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * fade + weights.sum(-1, keepdims=True)
        mixed = mixed * fade + jnp.einsum("bqnk,bknh->bqnh", weights, v)
        block = rsdist.shift((k, v, is_real), "time")
        return (block, new_peak, total, mixed), None

    zeros = jnp.zeros_like(q, "float32")
    start = (k, v, is_real), zeros[..., :1] - 1e9, zeros[..., :1], zeros
    (_, _, total, mixed), _ = lax.scan(visit, start, jnp.arange(size))
    return (mixed / total).astype(q.dtype)


def loss_fn(params, frames, lengths):
    count = frames.shape[1]
    times = rsdist.rank("time") * count + jnp.arange(count)
    is_real = times < lengths[:, None]
    sums = rsdist.all_reduce((frames * is_real[..., None]).sum(1), "time")
    frames = frames - (sums / lengths[:, None].astype(sums.dtype))[:, None]
    x = jax.nn.silu(convolve(frames, params["taps"]))
    q, k, v = jnp.einsum("btd,cdnh->cbtnh", x, params["qkv"])
    q, k = rotate(q, times), rotate(k, times)
    x = x + jnp.einsum("btnh,nhd->btd", ring_attention(q, k, v, times, is_real), params["out"])
    coming = rsdist.shift(frames[:, :1], "time", offset=-1, wrap=False)
    targets = jnp.concatenate([frames[:, 1:], coming], 1)
    errors = jnp.square((x @ params["head"] - targets).astype("float32")).mean(-1)
    has_next = times + 1 < lengths[:, None]
    total = rsdist.all_reduce((errors * has_next).sum(), ("data", "time"))
    return total / rsdist.all_reduce((lengths - 1).sum(), "data")


def build(mesh):
    specs = P(), P("data", "time"), P("data")
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=specs, out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
