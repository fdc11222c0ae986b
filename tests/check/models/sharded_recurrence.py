"""A gated recurrent network, sharded within each replica and updated with trust ratios."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"replica": 2, "shard": 4}
BATCH = ("replica", "shard")
SPECS = {"input": P(None, "shard"), "state": P("shard"), "bias": P("shard"), "head": P("shard")}
HIDDEN, FROZEN = 12, 2


def arguments(normal, rng):
    params = {"input": normal(5, 2 * HIDDEN, scale=0.5), "bias": normal(2 * HIDDEN, scale=0.3)}
    params |= {"state": normal(HIDDEN, 2 * HIDDEN, scale=0.3), "head": normal(HIDDEN, 3, scale=0.5)}
    return params, normal(16, HIDDEN, scale=0.5), normal(6, 16, 5), normal(6, 16, 3)


def gather(shard, axis=0):
    return rsdist.all_gather(shard, "shard", axis=axis, tiled=True, to="varying")


def loss_fn(weights, hidden, inputs, targets):
    def cell(h, x):
        gate, candidate = jnp.split(x + h @ weights["state"], 2, -1)
        h = h + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - h)
        return h, h

    hidden, states = lax.scan(cell, hidden, inputs @ weights["input"] + weights["bias"])
    errors = (states @ weights["head"] - targets).astype("float32")
    return (errors**2).mean(), hidden


def norm(shard):
    squares = (shard.astype("float32") ** 2).sum()
    return jnp.sqrt(rsdist.all_reduce(squares, "shard"))


def update(shard, grad):
    peak = rsdist.all_reduce(jnp.abs(grad).max(), "shard", op="max")
    direction = jnp.clip(grad, -0.5 * peak, 0.5 * peak)
    trust = norm(shard) / norm(direction)
    return shard - (0.3 * trust).astype(shard.dtype) * direction


def step(params, hidden, inputs, targets):
    weights = {"input": gather(params["input"], 1), "bias": gather(params["bias"])}
    weights["head"] = gather(params["head"])
    # The columns of the recurrent matrix have unit length in the forward pass.
    lengths = jnp.sqrt(rsdist.all_reduce((params["state"] ** 2).sum(0), "shard"))
    unit = params["state"] / lengths
    weights["state"] = gather(unit)
    weights = lax.pcast(weights, "replica", to="varying")
    (loss, hidden), whole = jax.value_and_grad(loss_fn, has_aux=True)(
        weights, hidden, inputs, targets
    )
    grads = {}
    for name, grad in whole.items():
        axis = tuple(SPECS[name]).index("shard")
        piece = rsdist.reduce_scatter(grad, "shard", op="mean", axis=axis, tiled=True)
        grads[name] = rsdist.all_reduce(piece, "replica", op="mean")
    radial = rsdist.all_reduce((grads["state"] * unit).sum(0), "shard")
    grads["state"] = (grads["state"] - radial * unit) / lengths
    rows = rsdist.rank("shard") * len(params["head"]) + jnp.arange(len(params["head"]))
    grads["head"] = jnp.where(rows[:, None] < FROZEN, 0, grads["head"])
    loss = rsdist.all_reduce(loss, BATCH, op="mean")
    return loss, grads, jax.tree.map(update, params, grads), hidden


def build(mesh):
    in_specs = SPECS, P(BATCH), P(None, BATCH), P(None, BATCH)
    out_specs = P(), SPECS, SPECS, P(BATCH)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=out_specs))
