"""Tunes a chat model on its replies, with heads, hidden units and vocabulary split by hand."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "model": 4}
COLUMNS, ROWS, WIDTH = P(None, "model"), P("model"), 6
SPECS = {"table": ROWS, "q": COLUMNS, "kv": COLUMNS, "out": ROWS, "up": COLUMNS, "down": ROWS}
SPECS |= {"gain": P(), "bias": P()}


def arguments(normal, rng):
    shapes = {"table": (20, 10), "q": (10, 48), "kv": (10, 48), "out": (48, 10), "up": (10, 56)}
    shapes |= {"down": (28, 10), "gain": (WIDTH,), "bias": (10,)}
    params = {name: normal(*shape, scale=0.4) for name, shape in shapes.items()}
    is_reply = jnp.arange(7) >= jnp.array([[1], [2], [5], [4]])
    return params, rng.integers(0, 20, (4, 8)), is_reply


enter = jax.custom_vjp(lambda x: x)
enter.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "model"),))
leave = jax.custom_vjp(lambda x: lax.psum(x, "model"))
leave.defvjp(lambda x: (lax.psum(x, "model"), None), lambda _, g: (g,))


def normalize(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def attend(params, x):
    q = (x @ params["q"]).reshape(*x.shape[:2], -1, WIDTH)
    q = normalize(q) * (1 + enter(params["gain"]))
    k, v = jnp.split((x @ params["kv"]).reshape(*x.shape[:2], -1, 2 * WIDTH), 2, -1)
    count, steps = q.shape[2], jnp.arange(x.shape[1])
    heads = lax.axis_index("model") * count + jnp.arange(count)
    slopes = 2.0 ** (-4 * (heads + 1) / (count * lax.axis_size("model")))
    alibi = slopes[None, :, None, None] * (steps - steps[:, None])
    mixed = jax.nn.dot_product_attention(q, k, v, alibi, is_causal=True)
    return leave(mixed.reshape(*x.shape[:2], -1) @ params["out"])


def loss_fn(params, tokens, weights):
    rows = len(params["table"])
    local = tokens - lax.axis_index("model") * rows
    is_mine = (local >= 0) & (local < rows)
    ids = jnp.clip(local, 0, rows - 1)
    x = leave(jnp.where(is_mine[:, :-1, None], params["table"][ids[:, :-1]], 0))
    x += attend(params, enter(normalize(x)))
    both = enter(normalize(x)) @ params["up"]
    gate, up = both[..., 0::2], both[..., 1::2]
    x += leave((jax.nn.silu(gate) * up) @ params["down"]) + params["bias"]
    logits = (enter(normalize(x)) @ params["table"].T).astype("float32")
    logits -= lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")
    picked = jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0]
    target = leave(jnp.where(is_mine[:, 1:], picked, 0))
    log_total = jnp.log(leave(jnp.exp(logits).sum(-1)))
    return ((log_total - target) * weights).sum()


def step(params, tokens, is_reply):
    replies = lax.psum(is_reply.sum(), "data")
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens, is_reply / replies)
    loss, grads = lax.psum((loss, grads), "data")
    squares = {name: (g.astype("float32") ** 2).sum() for name, g in grads.items()}
    split = sum(squares[name] for name in squares if SPECS[name] != P())
    shared = squares["gain"] + squares["bias"]
    norm = jnp.sqrt(lax.psum(split, "model") + shared)
    return loss, jax.tree.map(lambda g: g * jnp.minimum(1, 0.5 / norm).astype(g.dtype), grads), norm


def build(mesh):
    specs = {"in_specs": (SPECS, P("data"), P("data")), "out_specs": (P(), SPECS, P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
