"""A causal language model with rotary positions; a scan keeps the ring's running max and sum."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "context": 4}


def arguments(normal, rng):
    params = {"embed": normal(11, 10), "qkv": normal(3, 10, 2, 8, scale=0.4)}
    params |= {"out": normal(2, 8, 10, scale=0.4), "head": normal(10, 11, scale=0.4)}
    return params, rng.integers(0, 11, (6, 20)), rng.integers(0, 11, (6, 20))


def rotate(x, positions):
    angles = positions[:, None] * 100.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, left * sin + right * cos], axis=-1)


def ring_attention(q, k, v):
    size, rank, length = lax.axis_size("context"), lax.axis_index("context"), q.shape[2]
    ring = [(i, (i + 1) % size) for i in range(size)]
    rows = rank * length + jnp.arange(length)

    def step(carry, hop):
        acc, top, total, k, v = carry
        source = (rank - hop) % size
        columns = source * length + jnp.arange(length)
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k).astype("float32") * q.shape[-1] ** -0.5
        scores = jnp.where(rows[:, None] >= columns, scores, -1e30)
        new_top = jnp.maximum(top, scores.max(-1))
        decay = jnp.exp(top - new_top)
        weights = jnp.exp(scores - new_top[..., None])
        total = total * decay + weights.sum(-1)
        acc = acc * decay[..., None] + jnp.einsum("bhqk,bhkd->bhqd", weights, v)
        k = lax.ppermute(k, "context", ring)
        v = lax.ppermute(v, "context", ring)
        return (acc, new_top, total, k, v), None

    acc = jnp.zeros_like(q, "float32")
    start = acc, jnp.full_like(acc[..., 0], -1e30), jnp.zeros_like(acc[..., 0]), k, v
    (acc, _, total, _, _), _ = lax.scan(step, start, jnp.arange(size))
    return (acc / total[..., None]).astype(q.dtype)


def loss_fn(params, tokens, labels):
    positions = lax.axis_index("context") * tokens.shape[1] + jnp.arange(tokens.shape[1])
    x = params["embed"][tokens]
    q, k, v = jnp.einsum("bsm,cmhd->cbhsd", x, params["qkv"])
    mixed = ring_attention(rotate(q, positions), rotate(k, positions), v)
    x = x + jnp.einsum("bhsd,hdm->bsm", mixed, params["out"])
    log_probs = jax.nn.log_softmax((x @ params["head"]).astype("float32"))
    losses = -jnp.take_along_axis(log_probs, labels[..., None], axis=-1)
    return lax.pmean(losses.mean(), ("data", "context"))


def build(mesh):
    split = P("data", "context")
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=(P(), split, split), out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
