"""Denoising with stratified time steps, min-SNR weights, an EMA and metrics, as under pmap."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"data": 4}
STEPS, BINS, HALF_LIFE = 64, 4, 40


def arguments(normal, rng):
    def weights():
        return {"up": normal(6, 16, scale=0.4), "time": normal(16), "out": normal(16, 6, scale=0.3)}

    return weights(), weights(), normal(24, 6, scale=2), rng.integers(2**30, size=())


def corrupt(x, seed):
    total = len(x) * lax.axis_size("data")
    numbers = lax.axis_index("data") * len(x) + jnp.arange(len(x))
    time_key, noise_key = jax.random.split(jax.random.key(seed))
    offset = jax.random.randint(time_key, (), 0, STEPS)
    t = (offset + numbers * STEPS // total) % STEPS
    keys = jax.vmap(jax.random.fold_in, (None, 0))(noise_key, numbers)
    noise = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(keys)
    angle = (t + 0.5) / STEPS * jnp.pi / 2
    noisy = jnp.cos(angle)[:, None] * x + jnp.sin(angle)[:, None] * noise
    return noisy.astype(x.dtype), noise, t, jnp.tan(angle) ** -2


def loss_fn(params, noisy, noise, t, weights):
    h = noisy @ params["up"] + (t / STEPS).astype(noisy.dtype)[:, None] * params["time"]
    errors = ((jax.nn.silu(h) @ params["out"] - noise) ** 2).mean(1)
    return (weights * errors).mean(), errors


def measure(errors, t):
    bins = jax.nn.one_hot(t * BINS // STEPS, BINS)
    counts = lax.psum(bins.sum(0), "data")
    by_time = lax.psum(errors @ bins, "data") / jnp.maximum(counts, 1)
    worst = lax.pmax(errors.max(), "data")
    return {"counts": counts, "by_time": by_time, "worst": worst}


def step(params, ema, x, seed):
    spread = jnp.sqrt(lax.pmean((x**2).mean(), "data"))
    noisy, noise, t, snr = corrupt(x / spread, seed)
    weights = jnp.minimum(snr, 2) / snr
    weights = weights / lax.pmean(weights.mean(), "data")
    gradient = jax.value_and_grad(loss_fn, has_aux=True)
    (loss, errors), grads = gradient(params, noisy, noise, t, weights)
    grads = lax.pmean(grads, "data")
    grads = jax.tree.map(lambda g: jnp.clip(g, -0.15, 0.15), grads)
    params = jax.tree.map(lambda p, g: p - 0.5 * g, params, grads)
    decay = 0.5 ** (len(x) * lax.axis_size("data") / HALF_LIFE)
    ema = jax.tree.map(lambda e, p: decay * e + (1 - decay) * p, ema, params)
    return lax.pmean(loss, "data"), grads, params, ema, measure(errors, t)


def build(mesh):
    specs = {"in_specs": (P(), P(), P("data"), P()), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
