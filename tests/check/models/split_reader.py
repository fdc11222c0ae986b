"""A tensor-parallel reader that picks an answer's word, with grouped queries and ALiBi."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 2, "model": 4}
HEADS, GROUPS, DEPTH, VOCAB = 8, 2, 3, 26
COLUMNS, ROWS = P(None, "model"), P("model")
SPECS = {"embed": ROWS, "q": COLUMNS, "kv": P(), "out": ROWS, "down": ROWS, "bias": P()}
SPECS["up"] = P(None, None, "model")


def arguments(normal, rng):
    shapes = {"embed": (28, 10), "q": (10, HEADS * DEPTH), "kv": (2, 10, GROUPS, DEPTH)}
    shapes |= {"out": (HEADS * DEPTH, 10), "up": (2, 10, 16), "down": (16, 10), "bias": (10,)}
    params = {name: normal(*shape, scale=0.4) for name, shape in shapes.items()}
    return params, rng.integers(0, VOCAB, (6, 7), "int32"), rng.integers(0, VOCAB, 6, "int32")


def look_up(table, tokens):
    rows = tokens - lax.axis_index("model") * len(table)
    is_mine = (rows >= 0) & (rows < len(table))
    found = table[jnp.clip(rows, 0, len(table) - 1)] * is_mine[..., None]
    return lax.psum(found, "model")


def attend(params, x):
    q = x @ params["q"]
    power = lax.pmean(jnp.square(q).mean(-1, keepdims=True), "model")
    q = (q * lax.rsqrt(power + 1e-5)).reshape(*x.shape[:2], -1, DEPTH)
    heads = lax.axis_index("model") * q.shape[2] + jnp.arange(q.shape[2])
    groups = heads // (HEADS // GROUPS)
    k, v = jnp.einsum("btd,cdgh->cbtgh", x, params["kv"])[:, :, :, groups]
    slopes = 2.0 ** (-8 * (heads + 1) / HEADS)
    distance = jnp.abs(jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1]))
    scores = jnp.einsum("bqnh,bknh->bnqk", q, k) / DEPTH**0.5 - slopes[:, None, None] * distance
    mixed = jnp.einsum("bnqk,bknh->bqnh", jax.nn.softmax(scores).astype(x.dtype), v)
    attended = mixed.reshape(*x.shape[:2], -1) @ params["out"]
    return x + lax.psum(attended, "model")


def feed_forward(params, x):
    gate, up = jnp.einsum("btd,cdf->cbtf", x, params["up"])
    partial = (jax.nn.silu(gate) * up) @ params["down"]
    update = lax.psum(partial, "model")
    return x + update + params["bias"]


def cross_entropy(logits, answers):
    width = logits.shape[1]
    words = lax.axis_index("model") * width + jnp.arange(width)
    logits = jnp.where(words < VOCAB, logits, -1e9)
    peak = lax.pmax(lax.stop_gradient(logits).max(1), "model")
    shifted = logits - peak[:, None]
    log_total = jnp.log(lax.psum(jnp.exp(shifted).sum(1), "model"))
    right = lax.psum(jnp.where(words == answers[:, None], shifted, 0).sum(1), "model")
    typical = lax.psum(jnp.where(words < VOCAB, shifted, 0).sum(1), "model") / VOCAB
    return log_total - 0.9 * right - 0.1 * typical


def loss_fn(params, tokens, answers):
    x = look_up(params["embed"], tokens)
    x = feed_forward(params, attend(params, x))
    logits = (x.mean(1) @ params["embed"].T).astype("float32")
    losses = cross_entropy(logits, answers)
    return lax.pmean(losses.mean(), "data")


def build(mesh):
    specs = SPECS, P("data"), P("data")
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return jax.jit(jax.value_and_grad(mapped))
