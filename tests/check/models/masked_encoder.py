"""A BERT encoder on data x model, with a split vocabulary and a smoothed masked-token loss."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"data": 2, "model": 4}
SPECS = {"embed": P("model"), "places": P(), "qkv": P(None, None, "model"), "out": P("model")}
SMOOTHING, MASK_ID = 0.2, 1


def arguments(normal, rng):
    params = {"embed": normal(20, 12, scale=0.5), "places": normal(7, 12, scale=0.3)}
    params |= {"qkv": normal(3, 12, 8, 5, scale=0.4), "out": normal(8, 5, 12, scale=0.1)}
    draws = rng.random((6, 7))
    chosen = draws < rng.uniform(0.2, 0.9, (6, 1))
    return params, rng.integers(2, 20, (6, 7)), chosen, chosen & (draws < 0.25)


def encode(params, tokens, start):
    rows = len(params["embed"])
    local = tokens - start
    is_own = (local >= 0) & (local < rows)
    found = params["embed"][jnp.clip(local, 0, rows - 1)]
    found = jnp.where(is_own[..., None], found, 0)
    x = rsdist.all_reduce(found, "model") + params["places"]
    q, k, v = jnp.einsum("bsd,cdhe->cbhse", x, params["qkv"])
    scores = q @ k.mT * q.shape[-1] ** -0.5
    mixed = jnp.einsum("bhse,hed->bsd", jax.nn.softmax(scores) @ v, params["out"])
    x = x + rsdist.all_reduce(mixed, "model")
    return jax.nn.standardize(x)


def loss_fn(params, tokens, chosen, hidden):
    rows = len(params["embed"])
    vocabulary = rows * rsdist.size("model")
    start = rsdist.rank("model") * rows
    x = encode(params, jnp.where(hidden, MASK_ID, tokens), start)
    logits = (x @ params["embed"].T).astype("float32")
    ids = start + jnp.arange(rows)
    best = lax.stop_gradient(logits).max(-1)
    peak = rsdist.all_reduce(best, "model", op="max")
    shifted = logits - peak[..., None]
    log_z = jnp.log(rsdist.all_reduce(jnp.exp(shifted).sum(-1), "model"))
    logp = shifted - log_z[..., None]
    target = rsdist.all_reduce(jnp.where(ids == tokens[..., None], logp, 0).sum(-1), "model")
    uniform = rsdist.all_reduce(logp.sum(-1), "model") / vocabulary
    losses = -(1 - SMOOTHING) * target - SMOOTHING * uniform
    winner = start + logits.argmax(-1)
    guess = rsdist.all_reduce(jnp.where(best == peak, winner, vocabulary), "model", op="min")
    hits = rsdist.all_reduce((chosen & (guess == tokens)).sum(), "data")
    count = rsdist.all_reduce(chosen.sum(), "data")
    loss = rsdist.all_reduce((losses * chosen).sum(), "data") / count
    return loss, hits / count


def step(params, tokens, chosen, hidden):
    (loss, accuracy), grads = jax.value_and_grad(loss_fn, has_aux=True)(
        params, tokens, chosen, hidden
    )
    return loss, accuracy, grads


def build(mesh):
    in_specs = SPECS, P("data"), P("data"), P("data")
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=(P(), P(), SPECS)))
