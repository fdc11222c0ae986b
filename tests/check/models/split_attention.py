"""Attention with its heads split as in Megatron, one shared key and value, and linear biases."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "model": 4}
HEADS, DEPTH = 8, 3
SPECS = {"q": P(None, "model"), "kv": P(), "gain": P(), "out": P("model"), "bias": P()}


def arguments(normal, rng):
    params = {"q": normal(10, HEADS * DEPTH, scale=0.5), "kv": normal(10, 2 * DEPTH, scale=0.5)}
    params |= {"gain": 1 + normal(DEPTH, scale=0.2), "bias": normal(10, scale=0.4)}
    params["out"] = normal(HEADS * DEPTH, 10, scale=0.3)
    return params, normal(4, 7, 10), normal(4, 7, 10)


@jax.custom_vjp
def copy_to_heads(x):
    return x


@jax.custom_vjp
def sum_over_heads(x):
    return lax.psum(x, "model")


copy_to_heads.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "model"),))
sum_over_heads.defvjp(lambda x: (lax.psum(x, "model"), None), lambda _, g: (g,))


def attend(q, k, v):
    length, local_heads = q.shape[1:3]
    heads = lax.axis_index("model") * local_heads + jnp.arange(local_heads)
    slopes = 2.0 ** (-8 * (heads + 1) / HEADS)
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    scores = jnp.einsum("bqhd,bkd->bhqk", q, k).astype("float32") * DEPTH**-0.5
    scores = jnp.where(distance >= 0, scores - slopes[:, None, None] * distance, -jnp.inf)
    mixed = jnp.einsum("bhqk,bkd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)
    return mixed.reshape(*q.shape[:2], -1)


def normalize(x):
    """An RMS norm over the features of all heads."""
    squares = (x.astype("float32") ** 2).sum(-1, keepdims=True)
    squares = lax.psum(squares, "model")
    return x * lax.rsqrt(squares / (HEADS * DEPTH) + 1e-6).astype(x.dtype)


def loss_fn(params, x, targets):
    q = copy_to_heads(x) @ params["q"]
    q = q.reshape(*x.shape[:2], -1, DEPTH) * copy_to_heads(params["gain"])
    shared = copy_to_heads(x @ params["kv"])
    mixed = normalize(attend(q, *jnp.split(shared, 2, -1)))
    partial = mixed @ params["out"]
    y = sum_over_heads(partial)
    y = x + y + params["bias"]
    return ((y - targets).astype("float32") ** 2).mean()


def step(params, x, targets):
    loss, (grads, x_grad) = jax.value_and_grad(loss_fn, (0, 1))(params, x, targets)
    grads = lax.pmean(grads, "data")
    x_grad = x_grad / lax.axis_size("data")
    squares = {name: (g.astype("float32") ** 2).sum() for name, g in grads.items()}
    split = lax.psum(squares["q"] + squares["out"], "model")
    norm = jnp.sqrt(split + squares["kv"] + squares["gain"] + squares["bias"])
    return lax.pmean(loss, "data"), grads, x_grad, norm


def build(mesh):
    ins, outs = (SPECS, P("data"), P("data")), (P(), SPECS, P("data"), P())
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False))
