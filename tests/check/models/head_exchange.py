"""Ulysses attention with grouped keys, ALiBi and per-tensor scaling, in plain lax."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"seq": 4}
HEADS, KEY_HEADS, WIDTH = 16, 8, 4


def arguments(normal, rng):
    params = {
        "query": normal(8, HEADS, WIDTH, scale=0.4),
        "key": normal(8, KEY_HEADS, WIDTH, scale=0.4),
        "value": normal(8, KEY_HEADS, WIDTH, scale=0.4),
        "out": normal(HEADS, WIDTH, 8, scale=0.3),
    }
    return params, normal(12, 8), normal(12, 8, scale=0.3)


def saturate(x):
    """Stands in for a scaled cast to FP8, with its limited range and without its steps."""
    amax = lax.pmax(jnp.abs(lax.stop_gradient(x)).max(), "seq")
    scale = 1.5 / amax
    return jnp.tanh(x * scale), 1 / scale


def to_heads(x):
    return lax.all_to_all(x, "seq", 1, 0, tiled=True)


def attend(q, k, v):
    length, heads, _ = q.shape
    k, v = (jnp.repeat(x, HEADS // KEY_HEADS, 1) for x in (k, v))
    numbers = lax.axis_index("seq") * heads + jnp.arange(heads)
    slopes = 2 ** (-8 * (numbers + 1) / HEADS)
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    scores = jnp.einsum("qhd,khd->hqk", q, k).astype("float32") / WIDTH**0.5
    scores = scores - slopes[:, None, None] * distance
    weights = jax.nn.softmax(jnp.where(distance >= 0, scores, -1e9))
    return jnp.einsum("hqk,khd->qhd", weights.astype(v.dtype), v)


def loss_fn(params, x, target):
    q, q_unit = saturate(jnp.einsum("tm,mhd->thd", x, params["query"]))
    k, k_unit = saturate(jnp.einsum("tm,mhd->thd", x, params["key"]))
    v = jnp.einsum("tm,mhd->thd", x, params["value"])
    q = to_heads(q) * q_unit
    k = to_heads(k) * k_unit
    v = to_heads(v)
    mixed = attend(q, k, v)
    mixed = lax.all_to_all(mixed, "seq", 0, 1, tiled=True)
    y = jnp.einsum("thd,hdm->tm", mixed, params["out"])
    errors = (y - target).astype("float32") ** 2
    return lax.pmean(errors.mean(), "seq"), jnp.stack([q_unit, k_unit])


def step(params, x, target):
    (loss, units), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, x, target)
    return loss, units, grads


def build(mesh):
    specs = {"in_specs": (P(), P("seq"), P("seq")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))
