"""A circular pipeline, as in MaxText: each microbatch goes round the ring of stages twice."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "stage": 4}
REPEATS, KEEP = 2, 0.8


def arguments(normal, rng):
    layers = {"up": normal(16, 6, 10, scale=0.4), "down": normal(16, 10, 6, scale=0.15)}
    labels = rng.integers(0, 5, (7, 8))
    labels[rng.random((7, 8)) < [0.1] * 4 + [0.5] * 4] = -1
    return {"layers": layers, "head": normal(6, 5, scale=0.4)}, normal(7, 8, 6), labels


def run_chunk(x, chunk, first_depth, key):
    def layer(x, own):
        weights, depth = own
        hidden = jnp.tanh(x @ weights["up"])
        kept = jax.random.bernoulli(jax.random.fold_in(key, depth), KEEP, hidden.shape[-1:])
        update = jnp.where(kept, hidden / KEEP, 0) @ weights["down"]
        return x + update, jnp.square(update.astype("float32")).mean()

    x, penalties = lax.scan(layer, x, (chunk, first_depth + jnp.arange(len(chunk["up"]))))
    return x, penalties.sum()


def loss_fn(layers, head, inputs, labels):
    stage, stages = lax.axis_index("stage"), lax.axis_size("stage")
    microbatches, per_chunk = len(inputs), layers["up"].shape[2]
    assert microbatches >= stages, "a microbatch must be back before its next round"
    ring = [(i, (i + 1) % stages) for i in range(stages)]

    def tick(carry, t):
        arrived, queue = carry
        work = t - stage
        micro = work % microbatches
        repeat = jnp.clip(work // microbatches, 0, REPEATS - 1)
        chunk = jax.tree.map(lambda w: w[repeat, 0], layers)
        first_depth = (repeat * stages + stage) * per_chunk
        x = jnp.where(stage == 0, queue[micro], arrived)
        y, penalty = run_chunk(x, chunk, first_depth, jax.random.fold_in(jax.random.key(3), micro))
        arrived = lax.ppermute(y, "stage", ring)
        returned = t - (stages - 1)
        stored = queue.at[returned % microbatches].set(arrived)
        queue = jnp.where(returned >= 0, stored, queue)
        is_busy = (work >= 0) & (work < REPEATS * microbatches)
        return (arrived, queue), jnp.where(is_busy, penalty, 0)

    queue = lax.pcast(inputs, "stage", to="varying")
    ticks = jnp.arange(REPEATS * microbatches + stages - 1)
    (_, queue), penalties = lax.scan(tick, (jnp.zeros_like(queue[0]), queue), ticks)
    outputs = lax.psum(jnp.where(stage == 0, queue, 0), "stage")
    log_probs = jax.nn.log_softmax((outputs @ head).astype("float32"))
    total = -(jax.nn.one_hot(labels, head.shape[1]) * log_probs).sum()
    count = lax.psum((labels >= 0).sum(), "data")
    penalty = lax.psum(penalties.sum(), "stage") / microbatches
    return lax.pmean(0.3 * penalty, "data") + lax.psum(total / count, "data")


def build(mesh):
    stages, batch = mesh.shape["stage"], P(None, "data")
    specs = (P(None, "stage"), P(), batch, batch)
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=specs, out_specs=P())

    def deal(w):
        return w.reshape(REPEATS, stages, -1, *w.shape[1:])

    def loss(params, inputs, labels):
        return mapped(jax.tree.map(deal, params["layers"]), params["head"], inputs, labels)

    return jax.jit(jax.value_and_grad(loss))
