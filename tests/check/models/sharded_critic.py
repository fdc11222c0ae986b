"""A fully sharded critic learns from a slow copy of itself, with a LARS step on each shard."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"replica": 2, "shard": 4}
AXES = ("replica", "shard")
SPECS = {"first": P("shard"), "second": P("shard"), "head": P()}


def arguments(normal, rng):
    def network():
        matrices = {"first": normal(8, 12, scale=0.4), "second": normal(12, 5, scale=0.4)}
        return {**matrices, "head": normal(5)}

    is_done = rng.random(24) < 0.25
    return network(), network(), (normal(24, 8), normal(24), normal(24, 8), is_done, normal(24))


@jax.custom_vjp
def unshard(piece):
    return lax.all_gather(piece, "shard", tiled=True)


def unshard_backward(_, whole):
    summed = lax.psum_scatter(whole.astype("float32"), "shard", tiled=True)
    return (summed.astype(whole.dtype),)


unshard.defvjp(lambda piece: (unshard(piece), None), unshard_backward)


def value(params, states):
    for name in ("first", "second"):
        states = jnp.tanh(states @ unshard(params[name]))
    return (states @ params["head"]).astype("float32")


def squared_norm(name, x):
    squares = jnp.square(x.astype("float32")).sum()
    return squares if name == "head" else lax.psum(squares, "shard")


def step(params, slow, batch):
    states, rewards, next_states, is_done, log_priorities = batch
    returns = rewards + 0.9 * jnp.where(is_done, 0, value(slow, next_states))
    weights = jnp.exp(-0.5 * log_priorities.astype("float32"))
    weights = weights / lax.pmax(weights.max(), AXES)
    examples = len(states) * lax.axis_size(AXES)

    def loss_fn(params):
        errors = value(params, states) - returns
        return (weights * errors**2).sum() / examples, jnp.abs(errors)

    (share, priorities), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
    grads["head"] = lax.psum(grads["head"], "shard")
    grads = lax.psum(grads, "replica")
    updated = {}
    for name, weight in params.items():
        trust = jnp.sqrt(squared_norm(name, weight) / squared_norm(name, grads[name]))
        updated[name] = weight - (0.2 * trust).astype(weight.dtype) * grads[name]
    slow = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, slow, updated)
    return lax.psum(share, AXES), grads, updated, slow, priorities


def build(mesh):
    ins = SPECS, SPECS, P(AXES)
    outs = P(), SPECS, SPECS, SPECS, P(AXES)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False))
