"""One turn of batched decoding, with the cache split along its length and a split vocabulary."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"shard": 4}
BATCH, LENGTH, WIDTH, VOCABULARY, PADDED, WINDOW, TOP = 6, 20, 8, 25, 28, 9, 3


def arguments(normal, rng):
    params = normal(3, WIDTH, WIDTH, scale=0.4), normal(PADDED, WIDTH, scale=0.4)
    position = rng.permutation([2, 5, 9, 12, 15, 18])
    # Wide gaps between the requests' biases keep rounding from changing the choice.
    bias = normal(BATCH, PADDED, scale=0.1)
    for row in bias:
        row[rng.permutation(VOCABULARY)[:TOP]] += [24, 16, 8]
    return params, normal(2, BATCH, LENGTH, WIDTH), normal(BATCH, WIDTH), position, bias


def write(cache, new, position):
    length = cache.shape[2]
    slot = position - lax.axis_index("shard") * length
    slot = jnp.where(slot >= 0, slot, length)
    return cache.at[:, jnp.arange(BATCH), slot].set(new, mode="drop")


def attend(query, keys, values, position):
    places = lax.axis_index("shard") * keys.shape[1] + jnp.arange(keys.shape[1])
    age = position[:, None] - places
    visible = (age >= 0) & (age < WINDOW)
    scores = jnp.einsum("bw,blw->bl", query, keys).astype("float32") / WIDTH**0.5
    scores = jnp.where(visible, scores - 0.1 * age, -1e9)
    partial = jnp.einsum("bl,blw->bw", jax.nn.softmax(scores), values)
    lse = jax.nn.logsumexp(scores, axis=1, keepdims=True)
    weight = jnp.exp(lse - lax.pmax(lse, "shard"))
    return lax.psum(weight * partial, "shard") / lax.psum(weight, "shard")


def choose(hidden, head, bias):
    ids = lax.axis_index("shard") * len(head) + jnp.arange(len(head))
    logits = jnp.where(ids < VOCABULARY, jnp.tanh(hidden @ head.T) + bias, -1e9) / 8
    normalizer = jnp.log(lax.psum(jnp.exp(logits).sum(1, keepdims=True), "shard"))
    best, where = lax.top_k(logits, TOP)
    candidates = lax.all_gather(best, "shard", axis=1, tiled=True)
    names = lax.all_gather(ids[where], "shard", axis=1, tiled=True)
    best, where = lax.top_k(candidates, TOP)
    return jnp.take_along_axis(names, where, 1), best - normalizer


def step(params, cache, x, position, bias):
    qkv, head = params
    projected = jnp.einsum("bw,nwd->nbd", x, qkv)
    cache = write(cache, projected[1:], position)
    hidden = x + attend(projected[0], *cache, position)
    tokens, log_probabilities = choose(hidden, head, bias)
    return cache, hidden, tokens, log_probabilities


def build(mesh):
    cache = P(None, None, "shard")
    in_specs = (P(), P("shard")), cache, P(), P(), P(None, "shard")
    out_specs = cache, P(), P(), P()
    mapped = jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return jax.jit(mapped)
