"""A data-parallel PPO step on padded answers, with group baselines and an adaptive KL penalty."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 4}
SAMPLES, HORIZON, TARGET_KL, MAX_NORM = 2, 40, 0.05, 0.05


def arguments(normal, rng):
    params = {"embed": normal(11, 6), "hidden": normal(6, 10, scale=0.4)}
    params["head"] = normal(10, 11, scale=0.3)
    batch = {"tokens": rng.integers(0, 11, (16, 8)), "scores": normal(16, scale=2)}
    batch["mask"] = rng.random((16, 7)).cumsum(1) < rng.uniform(1, 4, (16, 1))
    batch["old"], batch["reference"] = -2 - abs(normal(2, 16, 7, scale=0.5))
    return params, abs(normal(1)) + 1, batch


def masked_mean(x, mask):
    total, count = lax.psum(((x * mask).sum(), mask.sum()), "data")
    return total / count


def whiten(x, mask):
    count = lax.psum(mask.sum(), "data")
    centred = x - masked_mean(x, mask)
    variance = masked_mean(centred**2, mask)
    unbiased = variance * count / (count - 1)
    return centred * lax.rsqrt(unbiased + 1e-8)


def relative_scores(scores):
    # The batch holds every prompt's first answer, then every prompt's second.
    everyone = lax.all_gather(scores, "data", tiled=True)
    groups = everyone.reshape(SAMPLES, -1)
    relative = (groups - groups.mean(0)).ravel()
    start = lax.axis_index("data") * len(scores)
    own = lax.dynamic_slice_in_dim(relative, start, len(scores))
    largest = lax.pmax(abs(own).max(), "data")
    return 4 * own / largest


def loss_fn(params, batch, advantages, mask, tokens):
    hidden = jnp.tanh(params["embed"][batch["tokens"][:, :-1]] @ params["hidden"])
    logp = jax.nn.log_softmax((hidden @ params["head"]).astype("float32"))
    chosen = jnp.take_along_axis(logp, batch["tokens"][:, 1:, None], -1)[..., 0]
    ratio = jnp.exp(chosen - batch["old"])
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    entropy = -(jnp.exp(logp) * logp).sum(-1)
    return -((gain + 0.01 * entropy) * mask).sum() / tokens


def clip(grads):
    norm = jnp.sqrt(sum((g.astype("float32") ** 2).sum() for g in grads.values()))
    return {k: (g * jnp.minimum(1, MAX_NORM / norm)).astype(g.dtype) for k, g in grads.items()}


def step(params, beta, batch):
    mask = batch["mask"].astype("float32")
    drift = (batch["old"] - batch["reference"]) * mask
    penalties = lax.cumsum(beta * drift, 1, reverse=True)
    returns = relative_scores(batch["scores"].astype("float32"))[:, None] - penalties
    advantages = whiten(returns, mask)
    tokens = lax.psum(mask.sum(), "data")
    loss, grads = jax.value_and_grad(loss_fn)(params, batch, advantages, mask, tokens)
    grads = lax.psum(grads, "data")
    grads = clip(grads)
    kl = masked_mean(0.5 * drift**2, mask)
    answers = len(mask) * lax.axis_size("data")
    beta = beta * (1 + jnp.clip(kl / TARGET_KL - 1, -0.2, 0.2) * answers / HORIZON)
    return lax.psum(loss, "data"), grads, beta, kl


def build(mesh):
    specs = P(), P(), P("data")
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
