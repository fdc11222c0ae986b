"""A captioner with a contrastive loss, fully sharded within each replica, with a LARS update."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"replica": 2, "shard": 4}
BATCH, SPECIAL = ("replica", "shard"), 2
SPECS = {"patch": P(None, "shard"), "words": P("shard"), "layers": P(None, "shard"), "gain": P()}


def arguments(normal, rng):
    params = {"patch": normal(7, 12, scale=0.5), "words": normal(20, 12, scale=0.5)}
    params |= {"layers": normal(3, 12, 12), "gain": 1 + normal(12, scale=0.2)}
    captions, lengths = rng.integers(0, 20, (16, 6), "int32"), rng.integers(1, 6, 16, "int32")
    return params, normal(16, 4, 7), captions, lengths


def unshard(piece, axis=0):
    return rsdist.all_gather(piece, "shard", axis=axis, tiled=True, to="varying")


def layer(x, piece):
    weight = unshard(piece)
    scale = weight.shape[0] ** -0.5
    return x + jnp.tanh(x @ weight * scale), None


def contrast(pictures, texts):
    candidates = rsdist.all_gather(texts, BATCH, tiled=True, to="varying")
    log_probs = jax.nn.log_softmax((pictures @ candidates.T).astype("float32"))
    matches = rsdist.rank(BATCH) * len(texts) + jnp.arange(len(texts))
    return -jnp.take_along_axis(log_probs, matches[:, None], 1).sum() / len(candidates)


def loss_fn(params, patches, captions, lengths):
    project = unshard(params["patch"], axis=1)
    words = unshard(params["words"])
    pictures = jnp.tanh(patches @ project).mean(1)
    embedded = words[captions[:, :-1]]
    x, _ = lax.scan(jax.checkpoint(layer), embedded + pictures[:, None], params["layers"])
    log_probs = jax.nn.log_softmax(((x * params["gain"]) @ words.T).astype("float32"))
    losses = -jnp.take_along_axis(log_probs, captions[:, 1:, None], 2)[..., 0]
    is_word = jnp.arange(losses.shape[1]) < lengths[:, None]
    count = rsdist.all_reduce(is_word.sum(), BATCH)
    texts = (embedded * is_word[..., None]).sum(1)
    share = (losses * is_word).sum() / count + contrast(pictures, texts)
    decay = 0.01 * rsdist.all_reduce(jnp.square(params["patch"].astype("float32")).sum(), "shard")
    return rsdist.all_reduce(share, BATCH) + decay


def norm(x, name):
    squares = jnp.square(x.astype("float32")).sum()
    if "shard" in SPECS[name]:
        squares = rsdist.all_reduce(squares, "shard")
    return jnp.sqrt(squares)


def step(params, *batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
    rows = len(params["words"])
    ids = rsdist.rank("shard") * rows + jnp.arange(rows)
    grads["words"] = jnp.where(ids[:, None] < SPECIAL, 0, grads["words"])
    updated = {}
    for name, weight in params.items():
        trust = norm(weight, name) / (norm(grads[name], name) + 1e-6)
        updated[name] = weight - (0.2 * trust).astype(weight.dtype) * grads[name]
    return loss, grads, updated


def build(mesh):
    specs = SPECS, P(BATCH), P(BATCH), P(BATCH)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=(P(), SPECS, SPECS)))
