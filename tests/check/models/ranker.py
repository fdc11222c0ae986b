"""A listwise ranker of padded result lists, trained on replicas that shard their momentum."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"host": 2, "chip": 3}
REPLICAS = ("host", "chip")
ROWS = P(REPLICAS)


def arguments(normal, rng):
    params = {"hidden": normal(6, 12, scale=0.4), "score": normal(12, scale=0.5)}
    momentum = {"hidden": normal(6, 12, scale=0.02), "score": normal(12, scale=0.02)}
    documents = normal(18, 5, 6) + normal(18, 1, 6)
    grades, lengths = rng.integers(0, 4, (18, 5)), rng.integers(2, 6, 18)
    return params, momentum, documents, grades.astype("int32"), lengths.astype("int32")


def standardize(documents, is_real):
    x, mask = documents.astype("float32"), is_real[..., None]
    count = lax.psum(is_real.sum(), REPLICAS)
    mean = lax.psum((x * mask).sum((0, 1)), REPLICAS) / count
    squares = ((x - mean) ** 2 * mask).sum((0, 1))
    variance = lax.psum(squares, REPLICAS) / count
    return ((x - mean) * lax.rsqrt(variance + 1e-5)).astype(documents.dtype)


def dropout_mask(queries, shape):
    ids = rsdist.rank(REPLICAS) * queries + jnp.arange(queries)
    keys = jax.vmap(lambda i: jax.random.fold_in(jax.random.key(3), i))(ids)
    return jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, shape))(keys)


def list_loss(params, x, gains, is_real):
    hidden = jax.nn.gelu(x @ params["hidden"])
    hidden = hidden * dropout_mask(len(x), hidden.shape[1:]) / 0.8
    scores = jnp.where(is_real, (hidden @ params["score"]).astype("float32"), -1e9)
    return -(gains * jax.nn.log_softmax(scores)).sum()


def step(params, momentum, documents, grades, lengths):
    is_real = jnp.arange(grades.shape[1]) < lengths[:, None]
    x = standardize(documents, is_real)
    gains = jnp.where(is_real, 2.0**grades - 1, 0)
    gains = gains / lax.psum(gains.sum(), REPLICAS)
    own = lax.pcast(params, REPLICAS, to="varying")
    loss, grads = jax.value_and_grad(list_loss)(own, x, gains, is_real)
    shards = rsdist.reduce_scatter(grads, REPLICAS, tiled=True)
    energy = sum((g.astype("float32") ** 2).sum() for g in jax.tree.leaves(shards))
    norm = jnp.sqrt(lax.psum(energy, REPLICAS))
    scale = jnp.minimum(1, 0.25 / norm).astype(x.dtype)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + scale * g, momentum, shards)
    updates = rsdist.all_gather(momentum, REPLICAS, tiled=True)
    params = jax.tree.map(lambda p, u: p - 0.5 * u, params, updates)
    return lax.psum(loss, REPLICAS), shards, params, momentum


def build(mesh):
    specs = {"in_specs": (P(), ROWS, ROWS, ROWS, ROWS), "out_specs": (P(), ROWS, P(), ROWS)}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))
