"""A pipeline for weighted regression, whose backward schedule is written out by hand."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "stage": 3}
SPECS = {"stem": P(), "blocks": P("stage"), "head": P()}
BATCH = P(None, "data")


def arguments(normal, rng):
    blocks = {"w": normal(6, 10, 10, scale=0.25), "b": normal(6, 10, scale=0.2)}
    params = {"stem": normal(7, 10, scale=0.4), "blocks": blocks, "head": normal(10, 3, scale=0.3)}
    return params, normal(5, 8, 7), normal(5, 8, 3), rng.exponential(size=(5, 8)).astype("float32")


def run_blocks(blocks, x):
    return lax.scan(lambda x, own: (x + jnp.tanh(x @ own["w"] + own["b"]), None), x, blocks)[0]


def head_loss(head, hidden, targets, shares):
    errors = (hidden @ head - targets).astype("float32")
    return (shares * jnp.log1p(errors**2).sum(-1)).sum()


def step(params, features, targets, weights):
    stage, last = lax.axis_index("stage"), lax.axis_size("stage") - 1
    onward = [(i, i + 1) for i in range(last)]
    back = [(i + 1, i) for i in range(last)]
    count, blocks = len(features), params["blocks"]
    ticks = jnp.arange(count + last)
    embedded = features @ params["stem"]
    empty = jnp.zeros_like(embedded[0])

    def forward(arrived, tick):
        x = jnp.where(stage == 0, embedded[jnp.minimum(tick, count - 1)], arrived)
        y = run_blocks(blocks, x)
        return lax.ppermute(y, "stage", onward), (x, y)

    _, (inputs, outputs) = lax.scan(forward, empty, ticks)
    stash = lax.dynamic_slice_in_dim(inputs, stage, count)
    hidden = outputs[last:]
    shares = weights / lax.psum(weights.sum(), "data")
    score = jax.value_and_grad(head_loss, (0, 1))
    loss, (d_head, d_hidden) = score(params["head"], hidden, targets, shares)

    def backward(carry, tick):
        returned, total = carry
        index = tick - (last - stage)
        is_busy = (index >= 0) & (index < count)
        slot = jnp.clip(index, 0, count - 1)
        dy = jnp.where(stage == last, d_hidden[slot], returned)
        d_own, dx = jax.vjp(run_blocks, blocks, stash[slot])[1](dy)
        total = jax.tree.map(lambda t, d: t + jnp.where(is_busy, d, 0), total, d_own)
        return (lax.ppermute(dx, "stage", back), total), dx

    zeros = jax.tree.map(jnp.zeros_like, blocks)
    (_, d_blocks), d_inputs = lax.scan(backward, (empty, zeros), ticks)
    d_stem = jnp.einsum("mbf,mbh->fh", features, d_inputs[last:])
    d_stem = lax.psum(jnp.where(stage == 0, d_stem, 0), ("data", "stage"))
    d_head = lax.psum(jnp.where(stage == last, d_head, 0), ("data", "stage"))
    d_blocks = lax.psum(d_blocks, "data")
    loss = lax.psum(jnp.where(stage == last, loss, 0), ("data", "stage"))
    return loss, {"stem": d_stem, "blocks": d_blocks, "head": d_head}


def build(mesh):
    specs = {"in_specs": (SPECS, BATCH, BATCH, BATCH), "out_specs": (P(), SPECS)}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
