"""A decoder layer attends to the source, with heads, units and vocabulary split as in Megatron."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"model": 4}
COLUMNS, ROWS = P(None, "model"), P("model")
SPECS = {"embed": ROWS, "q": COLUMNS, "kv": COLUMNS, "out": ROWS}
SPECS |= {"up": COLUMNS, "down": ROWS, "gain": P(), "bias": P()}


def arguments(normal, rng):
    shapes = {"embed": (20, 10), "q": (10, 8, 3), "kv": (10, 8, 2, 3), "out": (8, 3, 10)}
    shapes |= {"up": (10, 32), "down": (16, 10), "gain": (3,), "bias": (10,)}
    params = {name: normal(*shape, scale=0.4) for name, shape in shapes.items()}
    return params, normal(2, 7, 10), rng.integers(0, 20, (2, 6))


@jax.custom_vjp
def enter(x):
    return x


@jax.custom_vjp
def leave(x):
    return lax.psum(x, "model")


enter.defvjp(lambda x: (x, None), lambda _, grad: (lax.psum(grad, "model"),))
leave.defvjp(lambda x: (lax.psum(x, "model"), None), lambda _, grad: (grad,))


def attend(params, x, source):
    q = jnp.einsum("btd,dhe->bthe", enter(x), params["q"])
    q = q * (1 + enter(params["gain"]))
    k, v = jnp.einsum("bsd,dhce->cbshe", source, params["kv"])
    heads = lax.axis_index("model") * q.shape[2] + jnp.arange(q.shape[2])
    distance = jnp.abs(jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1]))
    scores = jnp.einsum("bthe,bshe->bhts", q, k).astype("float32") * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores - 0.5 ** heads[:, None, None] * distance).astype(x.dtype)
    return leave(jnp.einsum("bhts,bshe,hed->btd", weights, v, params["out"]))


def feed_forward(params, x):
    both = enter(x) @ params["up"]
    gate, value = both[..., 0::2], both[..., 1::2]
    hidden = (jax.nn.silu(gate) * value).astype("float32")
    width = hidden.shape[-1] * lax.axis_size("model")
    power = enter(leave((hidden**2).sum(-1, keepdims=True))) / width
    hidden = (hidden * lax.rsqrt(power + 1e-3)).astype(x.dtype)
    return leave(hidden @ params["down"]) + params["bias"]


def loss_fn(params, source, tokens):
    rows = len(params["embed"])
    ids = tokens - lax.axis_index("model") * rows
    is_mine, ids = (ids >= 0) & (ids < rows), ids.clip(0, rows - 1)
    x = leave(params["embed"][ids[:, :-1]] * is_mine[:, :-1, None])
    x = x + attend(params, x, source)
    x = x + feed_forward(params, x)
    logits = (enter(x) @ params["embed"].T).astype("float32")
    top = lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")
    logits = logits - top
    log_total = jnp.log(leave(jnp.exp(logits).sum(-1)))
    picked = jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0]
    picked = leave(picked * is_mine[:, 1:])
    average = leave(logits.sum(-1)) / (rows * lax.axis_size("model"))
    return (log_total - 0.9 * picked - 0.1 * average).mean()


def build(mesh):
    specs = {"in_specs": (SPECS, P(), P()), "out_specs": (P(), SPECS)}
    return jax.jit(jax.shard_map(jax.value_and_grad(loss_fn), mesh=mesh, check_vma=False, **specs))
