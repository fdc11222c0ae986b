"""Predicts the next base of packed contigs with ring attention. The gradient is taken outside."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "seq": 4}
BASES, WINDOW = 5, 15


def arguments(normal, rng):
    shapes = {"embed": (BASES, 10), "codon": (3, 10), "qkv": (3, 10, 2, 8), "out": (2, 8, BASES)}
    params = {name: normal(*shape, scale=0.6) for name, shape in shapes.items()}
    starts = jnp.arange(24) == jnp.array([[3], [8], [14], [21]])
    return params, rng.integers(0, BASES, (4, 24), "int32"), starts


def rotate(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None] * 100.0 ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def ring_attention(q, k, v, contigs, positions):
    rank, size, length = rsdist.rank("seq"), rsdist.size("seq"), len(positions)
    peak = jnp.full_like(q[..., :1], -1e9, "float32")
    total, mixed, key_contigs = jnp.zeros_like(peak), jnp.zeros_like(v, "float32"), contigs
    for hop in range(size):
        source = (rank - hop) % size
        distance = positions[:, None] - (source * length + jnp.arange(length))
        is_near = (distance >= 0) & (distance < WINDOW)
        is_seen = is_near & (contigs[:, None, :, None] == key_contigs[:, None, None, :])
        scores = jnp.where(is_seen, (q @ k.mT).astype("float32") * q.shape[-1] ** -0.5, -1e9)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        mixed = mixed * decay + weights @ v
        peak = new_peak
        k, v = rsdist.shift((k, v), "seq")
        key_contigs = rsdist.shift(key_contigs, "seq")
    return (mixed / total).astype(q.dtype)


def loss_fn(params, bases, starts):
    length = bases.shape[1]
    positions = rsdist.rank("seq") * length + jnp.arange(length)
    earlier = rsdist.scan(starts.sum(1, keepdims=True), "seq", exclusive=True)
    contigs = earlier + starts.cumsum(1)
    x = params["embed"][bases]
    before = rsdist.shift(x[:, -2:], "seq", wrap=False)
    padded = jnp.concatenate([before, x], 1)
    x += sum(padded[:, i : i + length] * tap for i, tap in enumerate(params["codon"]))
    q, k, v = jnp.einsum("btd,cdhe->cbhte", jnp.tanh(x), params["qkv"])
    mixed = ring_attention(rotate(q, positions), rotate(k, positions), v, contigs, positions)
    logits = jnp.einsum("bhte,hec->btc", mixed, params["out"]).astype("float32")

    def following(x):
        ahead = rsdist.shift(x[:, :1], "seq", offset=-1, wrap=False)
        return jnp.concatenate([x[:, 1:], ahead], 1)

    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(following(bases), BASES)).sum(-1)
    is_last = positions == length * rsdist.size("seq") - 1
    is_scored = ~following(starts) & ~is_last
    counts = rsdist.all_reduce(is_scored.sum(1), "seq")
    per_row = rsdist.all_reduce((losses * is_scored).sum(1), "seq") / counts
    return rsdist.all_reduce(per_row.mean(), "data", op="mean")


def build(mesh):
    specs = P(), P("data", "seq"), P("data", "seq")
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=specs, out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
