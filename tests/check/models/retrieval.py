"""Texts are matched with items, by a split table, all-to-all attention and a contrastive loss."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"batch": 2, "context": 3}
HEADS, DEPTH, LENGTH, ITEMS = 6, 4, 12, 20
SPECS = {"qkv": P(), "project": P(), "table": P("batch")}
INPUTS = {"text": P("batch", "context"), "real": P("batch", "context"), "item": P("batch")}


def arguments(normal, rng):
    params = {
        "qkv": normal(3, 10, HEADS, DEPTH, scale=0.35),
        "project": normal(HEADS * DEPTH, 7, scale=0.4),
        "table": normal(ITEMS, 7),
    }
    lengths = rng.integers(5, LENGTH + 1, size=8)
    real = lengths[:, None] > range(LENGTH)
    return params, {"text": normal(8, LENGTH, 10), "real": real, "item": rng.permutation(ITEMS)[:8]}


def look_up(table, items):
    wanted = lax.all_gather(items, "batch", tiled=True)
    rows = wanted - lax.axis_index("batch") * len(table)
    is_here = (rows >= 0) & (rows < len(table))
    found = jnp.where(is_here[:, None], table[rows.clip(0, len(table) - 1)], 0)
    return lax.psum_scatter(found, "batch", tiled=True)


def attend(weights, text, real):
    """Ranks trade a part of the tokens with all heads for all tokens with a part of the heads."""
    qkv = jnp.einsum("btw,nwhd->nbthd", text, weights)
    q, k, v = lax.all_to_all(qkv, "context", 3, 2, tiled=True)
    heads = lax.axis_index("context") * q.shape[2] + jnp.arange(q.shape[2])
    distances = jnp.abs(jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype("float32") / DEPTH**0.5
    scores -= 0.5 ** (heads[:, None, None] + 1) * distances
    visible = lax.all_gather(real, "context", axis=1, tiled=True)
    shares = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e9))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares.astype(v.dtype), v)
    mixed = lax.all_to_all(mixed, "context", 1, 2, tiled=True)
    return mixed.reshape(*real.shape, HEADS * DEPTH)


def pool(tokens, real):
    summed, count = (tokens * real[..., None]).sum(1), real.sum(1, keepdims=True)
    return lax.psum(summed, "context") / lax.psum(count, "context")


def unit(x):
    return x.astype("float32") / jnp.linalg.norm(x.astype("float32"), axis=1, keepdims=True)


def contrast(queries, answers):
    candidates = lax.all_gather(answers, "batch", tiled=True)
    logits = 4 * queries @ candidates.T
    labels = lax.axis_index("batch") * len(queries) + jnp.arange(len(queries))
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def loss_fn(params, batch):
    tokens = jnp.tanh(attend(params["qkv"], batch["text"], batch["real"]))
    texts = unit(pool(tokens, batch["real"]) @ params["project"])
    items = unit(look_up(params["table"], batch["item"]))
    return lax.pmean(contrast(texts, items) + contrast(items, texts), "batch") / 2


def build(mesh):
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=(SPECS, INPUTS), out_specs=P())

    @jax.jit
    def step(params, batch):
        loss, grads = jax.value_and_grad(mapped)(params, batch)
        return loss, jax.tree.map(lambda p, g: p - 0.5 * g, params, grads)

    return step
