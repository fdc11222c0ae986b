"""Clicks are predicted from bags of ids, with tables split by rows and row-wise Adagrad."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"chips": 4}
ROWS = {"item": 28, "topic": 12}
BATCH, BAG, WIDTH = 16, 5, 6


def arguments(normal, rng):
    tables = {name: normal(rows, WIDTH) for name, rows in ROWS.items()}
    history = {name: 0.001 + normal(rows, scale=0.03) ** 2 for name, rows in ROWS.items()}
    tower = {"hidden": normal(2 * WIDTH, 10, scale=0.5), "out": normal(10, scale=0.7)}
    ids = {name: rng.integers(rows, size=(BATCH, BAG)) for name, rows in ROWS.items()}
    for bags in ids.values():
        bags[rng.integers(1, BAG + 1, size=(BATCH, 1)) <= range(BAG)] = -1
    return tables, history, tower, ids, rng.random(BATCH) < 0.4, 0.1 + normal(BATCH) ** 2


def embed(table, ids):
    """The mean of each bag's rows. Bags are padded with -1."""
    wanted = lax.all_gather(ids, "chips", tiled=True)
    rows = wanted - lax.axis_index("chips") * len(table)
    owned = (rows >= 0) & (rows < len(table))
    found = jnp.where(owned[..., None], table[rows.clip(0, len(table) - 1)], 0)
    bags = lax.psum_scatter(found.sum(1), "chips", tiled=True)
    return bags / (ids >= 0).sum(1, keepdims=True)


def loss_share(tables, tower, ids, clicked, weight):
    features = jnp.concatenate([embed(tables[name], ids[name]) for name in ROWS], axis=1)
    centered = features - lax.pmean(features.mean(0), "chips")
    logits = (jnp.tanh(centered @ tower["hidden"]) @ tower["out"]).astype("float32")
    losses = jax.nn.softplus(logits) - clicked * logits
    total_weight = lax.psum(weight.sum(), "chips")
    penalty = 0.02 * (tower["hidden"] ** 2).sum() / lax.axis_size("chips")
    return (weight * losses).sum() / total_weight + penalty


def step(tables, history, tower, *batch):
    share, (sparse, dense) = jax.value_and_grad(loss_share, (0, 1))(tables, tower, *batch)
    dense = lax.psum(dense, "chips")
    sparse_squares = sum((g**2).sum() for g in sparse.values())
    dense_squares = sum((g**2).sum() for g in dense.values())
    norm = jnp.sqrt(lax.psum(sparse_squares, "chips") + dense_squares)
    updates, new_history = {}, {}
    for name in ROWS:
        gradient = sparse[name] / jnp.maximum(norm, 0.1)
        new_history[name] = history[name] + (gradient**2).mean(1)
        updates[name] = -0.1 * gradient * lax.rsqrt(new_history[name])[:, None]
    tables = jax.tree.map(jnp.add, tables, updates)
    tower = jax.tree.map(lambda p, g: p - 0.5 * g, tower, dense)
    loss = lax.psum(share, "chips")
    return tables, new_history, tower, loss


def build(mesh):
    split = P("chips")
    in_specs, out_specs = (split, split, P(), split, split, split), (split, split, P(), P())
    mapped = jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return jax.jit(mapped)
