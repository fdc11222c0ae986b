"""A policy gradient with whitened advantages, and LARS on a flat, split state, as in ZeRO-1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.flatten_util import ravel_pytree

MESH = {"data": 4}
SHAPES = {"hidden": (5, 9), "policy": (9, 3), "value": (9,)}
STEPS, COUNT, PADDED = 6, 81, 84
TENSORS = np.repeat(range(4), [45, 27, 9, PADDED - COUNT])


def arguments(normal, rng):
    params = {name: normal(*shape, scale=0.5) for name, shape in SHAPES.items()}
    batch = {
        "seen": normal(STEPS, 16, 5),
        "action": rng.integers(3, size=(STEPS, 16)),
        "reward": normal(STEPS, 16),
        "live": np.arange(STEPS)[:, None] < rng.integers(2, STEPS + 1, size=16),
    }
    return params, normal(PADDED, scale=0.03), batch


def estimate(rewards, values, live):
    def back(later, now):
        (value_after, advantage_after), (reward, value, is_live) = later, now
        advantage = (reward + 0.9 * value_after - value + 0.8 * advantage_after) * is_live
        return (value * is_live, advantage), advantage

    zeros = jnp.zeros_like(values[0])
    return lax.scan(back, (zeros, zeros), (rewards, values, live), reverse=True)[1]


def whiten(x, live, count):
    mean = lax.psum((x * live).sum(), "data") / count
    squares = (x - mean) ** 2 * live
    variance = lax.psum(squares.sum(), "data") / count
    return (x - mean) * lax.rsqrt(variance + 1e-6)


def share_of_loss(params, batch):
    h, live = jnp.tanh(batch["seen"] @ params["hidden"]), batch["live"]
    values = (h @ params["value"]).astype("float32")
    log_odds = jax.nn.log_softmax((h @ params["policy"]).astype("float32"))
    taken = jnp.take_along_axis(log_odds, batch["action"][..., None], -1)[..., 0]
    advantages = estimate(batch["reward"], lax.stop_gradient(values), live)
    returns = lax.stop_gradient(values) + advantages
    count = lax.psum(live.sum(), "data")
    losses = 0.5 * (values - returns) ** 2 - taken * whiten(advantages, live, count)
    return (losses * live).sum() / count


def own(flat):
    length = PADDED // lax.axis_size("data")
    return lax.dynamic_slice_in_dim(flat, lax.axis_index("data") * length, length)


def tensor_norms(piece, tensors):
    squares = jax.ops.segment_sum(piece.astype("float32") ** 2, tensors, 4)
    return jnp.sqrt(lax.psum(squares, "data") + 1e-12)


def step(params, momentum, batch):
    share, grads = jax.value_and_grad(share_of_loss)(params, batch)
    flat, unravel = ravel_pytree(params)
    weights, tensors = own(jnp.pad(flat, (0, PADDED - COUNT))), own(TENSORS)
    gradient = jnp.pad(ravel_pytree(grads)[0], (0, PADDED - COUNT))
    gradient = lax.psum_scatter(gradient, "data", tiled=True)
    momentum = 0.9 * momentum + gradient
    trust = tensor_norms(weights, tensors) / tensor_norms(momentum, tensors)
    weights = weights - 0.2 * trust[tensors].astype(flat.dtype) * momentum
    flat = lax.all_gather(weights, "data", tiled=True)
    return unravel(flat[:COUNT]), momentum, lax.psum(share, "data")


def build(mesh):
    specs = {"in_specs": (P(), P("data"), P(None, "data")), "out_specs": (P(), P("data"), P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
