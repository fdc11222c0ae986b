"""LoRA on a column- and row-parallel MLP, distilled from a teacher and updated by Adafactor."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "model": 2}
BATCH, WIDTH, HIDDEN, RANK, CLASSES, HEAT = 10, 6, 16, 4, 14, 2.0
FROZEN = {"up": P(None, "model"), "down": P("model"), "head": P(None, "model")}
LORA = {"up_a": P(), "up_b": P(None, "model"), "down_a": P("model"), "down_b": P()}


def arguments(normal, rng):
    def draw(**shapes):
        return {name: normal(*shape, scale=0.5) for name, shape in shapes.items()}

    frozen = draw(up=(WIDTH, HIDDEN), down=(HIDDEN, WIDTH), head=(WIDTH, CLASSES))
    lora = draw(up_a=(WIDTH, RANK), up_b=(RANK, HIDDEN))
    lora |= draw(down_a=(HIDDEN, RANK), down_b=(RANK, WIDTH))
    keep = rng.permutation(BATCH) < 7
    return lora, frozen, normal(BATCH, WIDTH), normal(BATCH, CLASSES, scale=2), keep


def log_softmax(logits):
    logits = logits.astype("float32") / HEAT
    peak = rsdist.all_reduce(lax.stop_gradient(logits).max(1, keepdims=True), "model", op="max")
    total = rsdist.all_reduce(jnp.exp(logits - peak).sum(1, keepdims=True), "model")
    return logits - peak - jnp.log(total)


def loss_fn(lora, frozen, x, teacher, keep):
    hidden = jax.nn.gelu(x @ frozen["up"] + x @ lora["up_a"] @ lora["up_b"] / RANK**0.5)
    base = rsdist.all_reduce(hidden @ frozen["down"], "model")
    low = rsdist.all_reduce(hidden @ lora["down_a"], "model")
    y = x + base + low @ lora["down_b"] / RANK**0.5
    student = log_softmax(y @ frozen["head"])
    target = log_softmax(teacher)
    divergence = rsdist.all_reduce((jnp.exp(target) * (target - student)).sum(1), "model")
    count = rsdist.all_reduce(keep.sum(), "data")
    return HEAT**2 * rsdist.all_reduce((divergence * keep).sum(), "data") / count


def mean(x, axes):
    return rsdist.all_reduce(x, axes, op="mean") if axes else x


def adafactor(gradient, weight, spec):
    row_axis, column_axis = (*spec, None, None)[:2]
    squares = gradient.astype("float32") ** 2 + 1e-6
    rows = mean(squares.mean(1), column_axis)
    columns = mean(squares.mean(0), row_axis)
    update = gradient * lax.rsqrt(jnp.outer(rows / mean(rows.mean(), row_axis), columns))
    size = jnp.sqrt(mean((weight**2).mean(), row_axis or column_axis))
    return -0.1 * size * update


def step(lora, *rest):
    loss, grads = jax.value_and_grad(loss_fn)(lora, *rest)
    updates = {name: adafactor(grads[name], lora[name], LORA[name]) for name in lora}
    return loss, grads, updates


def build(mesh):
    in_specs = LORA, FROZEN, P("data"), P("data", "model"), P("data")
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=(P(), LORA, LORA)))
