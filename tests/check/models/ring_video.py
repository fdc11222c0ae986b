"""A video denoiser whose patches attend to a caption and, round a ring, to recent frames."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "time": 4}
PATCHES, HEADS, WINDOW = 3, 2, 6
CLIPS = P("data", "time")


def arguments(normal, rng):
    shapes = {"embed": (5, 14), "qkv": (14, 48), "text": (7, 32), "out": (16, 5), "gate": (14, 5)}
    params = {name: normal(*shape, scale=0.3) for name, shape in shapes.items()}
    is_real = jnp.arange(36) < PATCHES * jnp.array([[12], [10], [5], [8]])
    return params, normal(4, 36, 5), normal(4, 36, 5), is_real, normal(4, 6, 7)


def rotate(x, frames):
    angles = frames[:, None, None] * 0.4 ** jnp.arange(x.shape[-1] // 2)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def split_heads(x, parts):
    return jnp.split(x.reshape(*x.shape[:2], HEADS, -1), parts, -1)


def score(q, k):
    return jnp.einsum("bqhd,bkhd->bqhk", q, k).astype("float32") * q.shape[-1] ** -0.5


def attend(q, k, v, is_real, text_k, text_v):
    rank, size, count = rsdist.rank("time"), rsdist.size("time"), q.shape[1] // PATCHES
    own = jnp.arange(q.shape[1]) // PATCHES
    frames = rank * count + own
    q, k = rotate(q, frames), rotate(k, frames)
    text_scores = score(q, text_k)
    top = text_scores.max(-1, keepdims=True)
    weights = jnp.exp(text_scores - top)
    total, mixed = weights.sum(-1, keepdims=True), jnp.einsum("bqhk,bkhd->bqhd", weights, text_v)
    for hop in range(size):
        source = (rank - hop) % size
        ages = frames[:, None] - (source * count + own)
        is_recent = (ages >= 0) & (ages < WINDOW)
        scores = jnp.where(is_recent[:, None] & is_real[:, None, None], score(q, k), -1e9)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = total * decay + weights.sum(-1, keepdims=True)
        mixed = mixed * decay + jnp.einsum("bqhk,bkhd->bqhd", weights, v)
        top = new_top
        if hop < size - 1:
            k, v, is_real = rsdist.shift((k, v, is_real), "time")
    return (mixed / total).astype(q.dtype)


def loss_fn(params, video, noise, is_real, caption):
    x = (0.8 * video + 0.6 * noise) @ params["embed"]
    mean_square = rsdist.all_reduce((x * x).mean(1, keepdims=True), "time", op="mean")
    x *= lax.rsqrt(mean_square + 1e-5)
    first_frame = rsdist.broadcast(x[:, :PATCHES], "time", root=0)
    gate = jax.nn.sigmoid(first_frame.mean(1, keepdims=True) @ params["gate"])
    before = rsdist.shift(x[:, -PATCHES:], "time", wrap=False)
    x += 0.5 * jnp.concatenate([before, x[:, :-PATCHES]], 1)
    text = split_heads(caption @ params["text"], 2)
    mixed = attend(*split_heads(x @ params["qkv"], 3), is_real, *text)
    predicted = gate * (mixed.reshape(*x.shape[:2], -1) @ params["out"])
    errors = ((predicted - noise).astype("float32") ** 2).mean(-1) * is_real
    sums, counts = rsdist.all_reduce((errors.sum(1), is_real.sum(1)), "time")
    return rsdist.all_reduce((sums / jnp.maximum(counts, 1)).mean(), "data", op="mean")


def build(mesh):
    specs = P(), CLIPS, CLIPS, CLIPS, P("data")
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=specs, out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
