"""A decoder of packed documents, with rotary positions and keys that go round a ring."""

import jax
import jax.numpy as jnp
from jax import P

import rsdist

MESH = {"data": 2, "context": 4}
AXES = ("data", "context")


def arguments(normal, rng):
    shapes = {"embed": (17, 10), "q": (10, 3, 8), "k": (10, 8), "v": (10, 8), "out": (3, 8, 10)}
    params = {name: normal(*shape, scale=0.5) for name, shape in shapes.items()}
    return params, rng.integers(0, 17, (4, 20)), rng.random((4, 20)) < 0.12


def rotate(x, positions, length):
    base = 10.0 * max(1.0, length / 8)  # Stretched for sequences of more than 8 tokens.
    angles = positions[:, None] * base ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def attend(q, k, v, documents, positions):
    rank, ranks, block = rsdist.rank("context"), rsdist.size("context"), k.shape[1]
    peak, total, mixed = jnp.full((*q.shape[:-1], 1), -1e9), 0.0, 0.0
    key_documents = documents
    for hop in range(ranks):
        origin = (rank - hop) % ranks
        is_past = origin * block + jnp.arange(block) <= positions[:, None]
        is_seen = is_past & (documents[:, :, None] == key_documents[:, None])
        scores = jnp.einsum("bhqd,bkd->bhqk", q, k).astype("float32") * q.shape[-1] ** -0.5
        scores = jnp.where(is_seen[:, None], scores, -1e9)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        mixed = mixed * decay + jnp.einsum("bhqk,bkd->bhqd", weights, v)
        peak = new_peak
        k, v, key_documents = rsdist.shift((k, v, key_documents), "context")
    return (mixed / total).astype(q.dtype)


def loss_fn(params, tokens, is_end):
    block = tokens.shape[1]
    length = block * rsdist.size("context")
    positions = rsdist.rank("context") * block + jnp.arange(block)
    earlier = rsdist.scan(is_end.sum(1, keepdims=True), "context", exclusive=True)
    documents = earlier + is_end.cumsum(1) - is_end
    x = params["embed"][tokens]
    q = rotate(jnp.einsum("btm,mhd->bhtd", x, params["q"]), positions, length)
    k = rotate(x @ params["k"], positions, length)
    heads = attend(q, k, x @ params["v"], documents, positions)
    x += jnp.einsum("bhtd,hdm->btm", heads, params["out"])
    logits = (jax.nn.standardize(x) @ params["embed"].T).astype("float32")
    following = rsdist.shift(tokens[:, :1], "context", offset=-1)
    labels = jnp.concatenate([tokens[:, 1:], following], 1)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    has_label = ~is_end & (positions < length - 1)
    return rsdist.weighted_mean(losses, has_label.astype("float32"), AXES)


def build(mesh):
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=(P(), P(*AXES), P(*AXES)), out_specs=P())
    return jax.jit(jax.value_and_grad(mapped))
