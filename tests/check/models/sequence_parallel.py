"""A sequence-parallel block with grouped queries, microbatches and Adam. `check_vma` is off."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "model": 2}
WIDTH, HEAD, GROUP, LENGTH, MICROBATCHES = 12, 4, 2, 8, 2
SHAPES = {"q": (WIDTH, 32), "kv": (WIDTH, 32), "out": (32, WIDTH)}
SHAPES |= {"up": (WIDTH, 40), "down": (20, WIDTH), "gain": (WIDTH,)}
COLUMNS, ROWS, TOKENS = P(None, "model"), P("model"), P(None, "data", "model")
SPECS = {"q": COLUMNS, "kv": COLUMNS, "out": ROWS, "up": COLUMNS, "down": ROWS, "gain": P()}


def arguments(normal, rng):
    params = {name: normal(*shape, scale=0.3) for name, shape in SHAPES.items()}
    mean = {name: normal(*shape, scale=0.01) for name, shape in SHAPES.items()}
    square = {name: abs(normal(*shape, scale=0.03)) for name, shape in SHAPES.items()}
    x, y = normal(2, MICROBATCHES, 4, LENGTH, WIDTH)
    return params, mean, square, (x, y, rng.random(x.shape[:3]) < 0.7)


def gather_normed(x, gain):
    x = x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5) * (1 + gain)
    return lax.all_gather(x, "model", axis=1, tiled=True)


def scatter(x):
    return lax.psum_scatter(x, "model", scatter_dimension=1, tiled=True)


def rotate(x):
    angles = jnp.arange(LENGTH)[:, None, None] * 0.1 ** jnp.arange(HEAD // 2)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def squared_error(params, x, y, mask):
    h = gather_normed(x, params["gain"])
    q = (h @ params["q"]).reshape(len(h), LENGTH, -1, HEAD)
    k, v = jnp.split((h @ params["kv"]).reshape(len(h), LENGTH, -1, 2 * HEAD), 2, -1)
    k, v = jnp.repeat(rotate(k), GROUP, 2), jnp.repeat(v, GROUP, 2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q), k) / HEAD**0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
    heads = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(len(h), LENGTH, -1)
    x = x + scatter(heads @ params["out"])
    pairs = (gather_normed(x, params["gain"]) @ params["up"]).reshape(len(h), LENGTH, -1, 2)
    x = x + scatter((jax.nn.silu(pairs[..., 0]) * pairs[..., 1]) @ params["down"])
    return (((x - y).astype("float32") ** 2).mean(-1) * mask).sum()


def step(params, mean, square, batch):
    def accumulate(totals, microbatch):
        new = jax.value_and_grad(squared_error)(params, *microbatch)
        return jax.tree.map(jnp.add, totals, new), None

    zeros = jax.tree.map(lambda p: jnp.zeros(p.shape), params)
    (loss, grads), _ = lax.scan(accumulate, (jnp.zeros(()), zeros), batch)
    count = lax.psum(batch[2].sum(), ("data", "model"))
    loss = lax.psum(loss, ("data", "model")) / count
    grads = {name: lax.psum(g, "data") / count for name, g in grads.items()}
    grads["gain"] = lax.psum(grads["gain"], "model")
    split = sum((g**2).sum() for name, g in grads.items() if name != "gain")
    norm = jnp.sqrt(lax.psum(split, "model") + (grads["gain"] ** 2).sum())
    grads = {name: g / jnp.maximum(norm, 1) for name, g in grads.items()}
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, square, grads)
    updates = jax.tree.map(lambda m, s: -0.1 * m / (jnp.sqrt(s) + 1e-3), mean, square)
    params = jax.tree.map(lambda p, u: p + u.astype(p.dtype), params, updates)
    return loss, grads, params, mean, square


def build(mesh):
    specs = {"in_specs": (SPECS, SPECS, SPECS, TOKENS), "out_specs": (P(), *[SPECS] * 4)}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
