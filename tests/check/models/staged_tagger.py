"""Tags padded sentences with a pipeline of gated layers. The gradient is taken inside the map."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "stage": 4}
SPECS = {"words": P(), "tags": P(), "layers": P("stage")}
BATCH = P(None, "data")


def arguments(normal, rng):
    layers = {"mix": normal(8, 10, 10, scale=0.3), "gate": normal(8, 10, 10, scale=0.3)}
    params = {"words": normal(17, 10), "tags": normal(10, 3, scale=0.3), "layers": layers}
    lengths = rng.integers(2, 5, (5, 4)) + jnp.array([3, 3, 0, 0])
    return params, rng.integers(0, 17, (5, 4, 7)), rng.integers(0, 3, (5, 4, 7)), lengths


def run_stage(layers, x, is_word):
    count = len(layers["mix"])
    depths = lax.axis_index("stage") * count + jnp.arange(count)
    mask, penalty = is_word[..., None].astype(x.dtype), 0.0
    for index in range(count):
        context = (x * mask).sum(1, keepdims=True) / jnp.maximum(mask.sum(1, keepdims=True), 1)
        gate = jax.nn.sigmoid(context @ layers["gate"][index])
        scale = lax.rsqrt(1.0 + depths[index]).astype(x.dtype)
        x += scale * gate * jnp.tanh(x @ layers["mix"][index])
        penalty += gate.astype("float32").mean(-1).sum()
    return x, penalty


def loss_fn(params, words, tags, lengths):
    stage, stages, batches = lax.axis_index("stage"), lax.axis_size("stage"), len(words)
    is_word = jnp.arange(words.shape[-1]) < lengths[..., None]
    embedded = params["words"][words]

    def tick(arrived, time):
        batch = time - stage
        is_busy = (batch >= 0) & (batch < batches)
        batch = jnp.clip(batch, 0, batches - 1)
        x = jnp.where(stage == 0, embedded[batch], arrived)
        y, penalty = run_stage(params["layers"], x, is_word[batch])
        penalty = jnp.where(is_busy, penalty, 0)
        sent = lax.ppermute(y, "stage", [(i, (i + 1) % stages) for i in range(stages)])
        return sent, (y, penalty)

    empty = lax.pcast(jnp.zeros_like(embedded[0]), "stage", to="varying")
    _, (outputs, penalties) = lax.scan(tick, empty, jnp.arange(batches + stages - 1))
    finished = outputs[stages - 1 :]
    log_probs = jax.nn.log_softmax((finished @ params["tags"]).astype("float32"))
    losses = -jnp.take_along_axis(log_probs, tags[..., None], -1)[..., 0] * is_word
    total = lax.psum(jnp.where(stage == stages - 1, losses.sum(), 0), ("data", "stage"))
    tagging = total / lax.psum(is_word.sum(), "data")
    gating = lax.psum(penalties.sum(), "stage") / lengths.size
    return tagging + 0.2 * lax.pmean(gating, "data")


def step(params, words, tags, lengths):
    loss, grads = jax.value_and_grad(loss_fn)(params, words, tags, lengths)
    squares = jax.tree.map(lambda g: (g.astype("float32") ** 2).sum(), grads)
    in_layers = lax.psum(sum(squares["layers"].values()), "stage")
    norm = jnp.sqrt(in_layers + squares["words"] + squares["tags"])
    rate = 0.1 / jnp.maximum(norm, 0.25)
    return loss, grads, jax.tree.map(lambda p, g: p - rate.astype(p.dtype) * g, params, grads)


def build(mesh):
    specs = {"in_specs": (SPECS, BATCH, BATCH, BATCH), "out_specs": (P(), SPECS, SPECS)}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))
