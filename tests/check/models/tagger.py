"""A token tagger with batch norm and class weights, whose sentences are split over two axes."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"host": 2, "chip": 3}
AXES = ("host", "chip")
WORDS, TAGS, KEEP, DECAY, CLIP = 23, 5, 0.8, 0.01, 0.5


def arguments(normal, rng):
    params = {"embed": normal(WORDS, 10), "window": normal(20, 14, scale=0.3)}
    params["out"] = normal(14, TAGS, scale=0.4)
    words, tags = rng.integers(0, WORDS, (12, 7)), rng.integers(0, TAGS, (12, 7))
    return params, 1 + normal(14, scale=0.1), words, tags, rng.integers(2, 8, 12)


def batch_norm(x, mask, tokens):
    mean = lax.psum((x * mask[..., None]).sum((0, 1)), AXES) / tokens
    squares = ((x - mean) ** 2 * mask[..., None]).sum((0, 1))
    variance = lax.psum(squares, AXES) / tokens
    unbiased = variance * tokens / (tokens - 1)
    return (x - mean) * lax.rsqrt(variance + 1e-5), unbiased


def dropout(x):
    sentences = lax.axis_index(AXES) * len(x) + jnp.arange(len(x))
    keys = jax.vmap(lambda i: jax.random.fold_in(jax.random.key(3), i))(sentences)
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, KEEP, x.shape[1:]))(keys)
    return jnp.where(kept, x / KEEP, 0)


def loss_share(params, words, tags, mask):
    tokens = lax.psum(mask.sum(), AXES)
    x = dropout(params["embed"][words])
    previous = jnp.pad(x[:, :-1], [(0, 0), (1, 0), (0, 0)])
    x = jnp.concatenate([previous, x], -1) @ params["window"]
    normed, variance = batch_norm(x.astype("float32"), mask, tokens)
    logits = (jax.nn.gelu(normed).astype(x.dtype) @ params["out"]).astype("float32")
    targets = jax.nn.one_hot(tags, TAGS) * mask[..., None]
    frequency = lax.psum(targets.sum((0, 1)), AXES)
    weighted = targets * lax.rsqrt(1 + frequency)
    total_weight = lax.psum(weighted.sum(), AXES)
    share = -(weighted * jax.nn.log_softmax(logits)).sum() / total_weight
    penalty = DECAY * (params["out"].astype("float32") ** 2).sum()
    return share + penalty / lax.axis_size(AXES), variance


def clip(grads):
    norm = jnp.sqrt(sum((g.astype("float32") ** 2).sum() for g in jax.tree.leaves(grads)))
    return jax.tree.map(lambda g: g * jnp.minimum(1, CLIP / norm).astype(g.dtype), grads)


def step(params, running, words, tags, lengths):
    mask = (jnp.arange(words.shape[1]) < lengths[:, None]).astype("float32")
    (share, variance), grads = jax.value_and_grad(loss_share, has_aux=True)(
        params, words, tags, mask
    )
    loss = lax.psum(share, AXES)
    grads = lax.psum(grads, AXES)
    grads = clip(grads)
    # Only the rows of words that occur in the batch decay.
    seen = jnp.zeros(WORDS).at[words].max(mask)
    seen = lax.pmax(seen, AXES)
    embed = params["embed"] * (1 - 0.05 * seen[:, None]).astype(running.dtype)
    running = 0.7 * running + 0.3 * variance.astype(running.dtype)
    return loss, grads, embed - 0.1 * grads["embed"], running


def build(mesh):
    specs = P(), P(), P(AXES), P(AXES), P(AXES)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
