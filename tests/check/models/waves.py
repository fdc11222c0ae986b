"""Acoustic leapfrog under a free surface, with a source, receivers and a misfit's gradient."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"z": 2, "x": 2}
DEPTH, LENGTH, TURNS = 8, 12, 14
SOURCE, RECEIVER_ROW = (2, 4), 1


def arguments(normal, rng):
    return normal(DEPTH, LENGTH, scale=0.2), normal(TURNS), normal(TURNS, LENGTH, scale=0.1)


def laplacian(u):
    above = rsdist.shift(u[-1:], "z", wrap=False)
    below = rsdist.shift(u[:1], "z", offset=-1, wrap=False)
    is_top = rsdist.rank("z") == 0
    is_bottom = rsdist.rank("z") == rsdist.size("z") - 1
    above = jnp.where(is_top, -u[:1], above)
    below = jnp.where(is_bottom, u[-1:], below)
    tall = jnp.concatenate([above, u, below])
    left = rsdist.shift(u[:, -1:], "x", wrap=False)
    right = rsdist.shift(u[:, :1], "x", offset=-1, wrap=False)
    wide = jnp.concatenate([left, u, right], 1)
    return tall[:-2] + tall[2:] + wide[:, :-2] + wide[:, 2:] - 4 * u


def misfit(log_speed, wavelet, observed):
    height, width = log_speed.shape
    rows = rsdist.rank("z") * height + jnp.arange(height)
    columns = rsdist.rank("x") * width + jnp.arange(width)
    speed = jnp.exp(log_speed.astype("float32"))
    fastest = rsdist.all_reduce(lax.stop_gradient(speed).max(), ("z", "x"), op="max")
    courant = (0.65 * speed / fastest) ** 2
    to_side = jnp.minimum(columns, LENGTH - 1 - columns)
    sponge = 1 - 0.3 * jnp.exp(-1.0 * to_side)
    source = (rows == SOURCE[0])[:, None] & (columns == SOURCE[1])
    is_receiver = (rows == RECEIVER_ROW)[:, None]

    def advance(fields, amplitude):
        before, now = fields
        after = sponge * (2 * now - before + courant * laplacian(now)) + amplitude * source
        trace = rsdist.all_reduce((after * is_receiver).sum(0), "z")
        return (sponge * now, after), trace

    _, traces = lax.scan(advance, (jnp.zeros_like(speed), jnp.zeros_like(speed)), wavelet)
    residual = traces - observed
    return rsdist.all_reduce((residual**2).sum(), "x") / 2, traces


def step(log_speed, wavelet, observed):
    gradient = jax.value_and_grad(misfit, (0, 1), has_aux=True)
    (value, traces), grads = gradient(log_speed, wavelet, observed)
    return value, traces, grads


def build(mesh):
    in_specs = P("z", "x"), P(), P(None, "x")
    out_specs = P(), P(None, "x"), (P("z", "x"), P())
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=out_specs))
