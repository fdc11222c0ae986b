"""A click model as in DLRM: each rank holds some embedding tables and a part of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import rsdist

MESH = {"data": 4}
TABLES, WIDTH, BATCH = 8, 4, 24
BUCKETS = np.array([11, 7, 12, 5, 9, 12, 6, 10])
SPECS = {"tables": P("data"), "dense": P()}


def arguments(normal, rng):
    dense = {"bottom": normal(5, WIDTH), "top": normal(40, 8, scale=0.3), "out": normal(8)}
    batch = {
        "features": normal(BATCH, 5),
        "ids": rng.integers(1, 1000, (BATCH, TABLES, 3)) * (rng.random((BATCH, TABLES, 3)) < 0.7),
        "click": rng.random(BATCH) < 0.4,
        "weight": np.exp(normal(BATCH, scale=0.8)),
    }
    return {"tables": normal(TABLES, 12, WIDTH, scale=0.6), "dense": dense}, batch


def look_up(tables, ids):
    """The mean vector of each bag of ids, of which 0 is padding."""
    ids = rsdist.all_to_all(ids, "data", split_axis=1, concat_axis=0, tiled=True)
    local = jnp.arange(len(tables))
    first = rsdist.rank("data") * len(tables)
    buckets = jnp.asarray(BUCKETS)[first + local]
    vectors = tables[local[:, None], ids % buckets[:, None]]
    present = (ids > 0)[..., None].astype(tables.dtype)
    bags = (vectors * present).sum(2) / jnp.maximum(present.sum(2), 1)
    return rsdist.all_to_all(bags, "data", split_axis=0, concat_axis=1, tiled=True)


def predict(params, batch):
    dense = params["dense"]
    bottom = jnp.tanh(batch["features"] @ dense["bottom"])
    bags = look_up(params["tables"], batch["ids"])
    fields = jnp.concatenate([bottom[:, None], bags], 1)
    left, right = np.triu_indices(TABLES + 1, 1)
    pairs = jnp.einsum("bfd,bgd->bfg", fields, fields)[:, left, right]
    hidden = jnp.tanh(jnp.concatenate([bottom, pairs], 1) @ dense["top"])
    return (hidden @ dense["out"]).astype("float32")


def loss_fn(params, batch):
    logits, weight = predict(params, batch), batch["weight"].astype("float32")
    losses = jax.nn.softplus(logits) - logits * batch["click"]
    total_weight = rsdist.all_reduce(weight.sum(), "data")
    fit = (losses * weight).sum() / total_weight
    decay = 0.01 * squared_norm(params["dense"]) / rsdist.size("data")
    return fit + decay, jax.nn.sigmoid(logits)


def squared_norm(tree):
    return sum((leaf.astype("float32") ** 2).sum() for leaf in jax.tree.leaves(tree))


def step(params, batch):
    (share, chances), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch)
    dense = rsdist.all_reduce(grads["dense"], "data")
    tables = grads["tables"]
    of_tables = rsdist.all_reduce(squared_norm(tables), "data")
    norm = jnp.sqrt(of_tables + squared_norm(dense))
    factor = jnp.minimum(1, 0.5 / norm).astype(tables.dtype)
    grads = jax.tree.map(lambda g: g * factor, {"tables": tables, "dense": dense})
    expected, clicks = rsdist.all_reduce((chances.sum(), batch["click"].sum()), "data")
    calibration = expected / clicks
    return grads, {"loss": rsdist.all_reduce(share, "data"), "calibration": calibration}


def build(mesh):
    specs = {"in_specs": (SPECS, P("data")), "out_specs": (SPECS, P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
