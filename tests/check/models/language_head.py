"""A padded, split vocabulary with z-loss and smoothing, on packed and split sequences; AdamW."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"seq": 2, "vocab": 2}
WORDS, SMOOTHING = 21, 0.1
SPECS = {"table": P("vocab"), "gain": P(), "head": P(None, "vocab")}


def arguments(normal, rng):
    shapes = {"table": (24, 8), "gain": (8,), "head": (8, 24)}
    params = {name: normal(*shape, scale=0.7) for name, shape in shapes.items()}
    first = {name: normal(*shape, scale=0.02) for name, shape in shapes.items()}
    second = {name: normal(*shape, scale=0.02) ** 2 for name, shape in shapes.items()}
    documents = 1 + (rng.random((4, 12)) < 0.2).cumsum(1)
    documents[::2, -3:] = 0  # Padding.
    return params, first, second, rng.integers(WORDS, size=(4, 12)), documents


def embed(table, tokens):
    rows = tokens - rsdist.rank("vocab") * len(table)
    is_here = (rows >= 0) & (rows < len(table))
    found = table[jnp.clip(rows, 0, len(table) - 1)]
    return rsdist.all_reduce(jnp.where(is_here[..., None], found, 0), "vocab")


def following(x):
    edge = rsdist.shift(x[:, :1], "seq", offset=-1, wrap=False)
    return jnp.concatenate([x[:, 1:], edge], 1)


def loss_fn(params, tokens, documents):
    h = jnp.tanh(embed(params["table"], tokens)) * params["gain"]
    logits = (h @ params["head"]).astype("float32")
    words = rsdist.rank("vocab") * logits.shape[-1] + jnp.arange(logits.shape[-1])
    is_word = words < WORDS
    peak = rsdist.all_reduce(lax.stop_gradient(logits).max(-1), "vocab", op="max")
    exponentials = jnp.exp(logits - peak[..., None]) * is_word
    log_z = peak + jnp.log(rsdist.all_reduce(exponentials.sum(-1), "vocab"))
    targets = following(tokens)
    picked = rsdist.all_reduce((logits * (words == targets[..., None])).sum(-1), "vocab")
    average = rsdist.all_reduce((logits * is_word).sum(-1), "vocab") / WORDS
    losses = log_z - (1 - SMOOTHING) * picked - SMOOTHING * average + 0.01 * log_z**2
    mask = (documents > 0) & (following(documents) == documents)
    count = rsdist.all_reduce(mask.sum(), "seq")
    return rsdist.all_reduce((losses * mask).sum(), "seq") / count


def step(params, first, second, tokens, documents):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens, documents)
    squares = {name: (g.astype("float32") ** 2).sum() for name, g in grads.items()}
    split = rsdist.all_reduce(squares["table"] + squares["head"], "vocab")
    norm = jnp.sqrt(split + squares["gain"])
    clipped = jax.tree.map(lambda g: g * jnp.minimum(1, 0.25 / norm), grads)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, clipped)
    second = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g**2, second, clipped)
    updates = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 1e-2), first, second)
    params = jax.tree.map(lambda p, u: (p - 0.1 * (u + 0.1 * p)).astype(p.dtype), params, updates)
    return loss, norm, grads, params, first, second


def build(mesh):
    in_specs = SPECS, SPECS, SPECS, P(None, "seq"), P(None, "seq")
    out_specs = P(), P(), SPECS, SPECS, SPECS, SPECS
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=out_specs))
