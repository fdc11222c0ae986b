"""A GPipe classifier with weighted microbatches. The gradient is taken outside the map."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "stage": 4}
SPECS = {"stem": P(), "head": P(), "layers": P("stage")}
PENALTY = 0.1


def arguments(normal, rng):
    layers = {"w": normal(8, 10, 10, scale=0.4), "b": normal(8, 10, scale=0.3)}
    params = {"stem": normal(7, 10, scale=0.4), "head": normal(10, 3, scale=0.5), "layers": layers}
    weights = rng.uniform(0.2, 2.0, 5).astype("float32")
    return params, normal(5, 6, 7), rng.integers(0, 3, (5, 6)), weights


def run_stage(x, layers, stage):
    count = len(layers["w"])
    first = stage * count
    activity = 0.0
    for i in range(count):
        update = jnp.tanh(x @ layers["w"][i] + layers["b"][i])
        x = x + update * (0.85 ** (first + i)).astype(x.dtype)
        activity += jnp.mean(update.astype("float32") ** 2)
    return x, activity


def classify(x, head, labels):
    logp = jax.nn.log_softmax((x @ head).astype("float32"))
    return -jnp.take_along_axis(logp, labels[:, None], -1).mean()


def loss_fn(params, inputs, labels, weights):
    stage, stages = lax.axis_index("stage"), lax.axis_size("stage")
    microbatches = len(inputs)
    ticks = microbatches + stages - 1
    route = [(i, (i + 1) % stages) for i in range(stages)]
    embedded = inputs @ params["stem"]
    weights = weights / weights.sum()

    def tick(arrived, t):
        index = t - stage
        is_busy = (index >= 0) & (index < microbatches)
        index = jnp.clip(index, 0, microbatches - 1)
        x = jnp.where(stage == 0, embedded[index], arrived)
        y, activity = run_stage(x, params["layers"], stage)
        weight = jnp.where(is_busy, weights[index], 0.0)
        error = classify(y, params["head"], labels[index])
        error = jnp.where(stage == stages - 1, error, 0.0)
        sent = lax.ppermute(y, "stage", route)
        return sent, (weight * error, weight * activity)

    empty = lax.pcast(jnp.zeros_like(embedded[0]), "stage", to="varying")
    _, (errors, activities) = lax.scan(tick, empty, jnp.arange(ticks))
    error = lax.psum(errors.sum(), "stage")
    activity = lax.psum(activities.sum(), "stage")
    loss = lax.pmean(error + PENALTY * activity, "data")
    return loss, lax.pmean(activity, "data")


def build(mesh):
    in_specs = SPECS, P(None, "data"), P(None, "data"), P()
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=in_specs, out_specs=P())
    return jax.jit(jax.value_and_grad(mapped, has_aux=True))
