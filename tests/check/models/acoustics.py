"""Waveform inversion: sound crosses a tiled medium, whose speeds are fitted to recorded traces."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"z": 2, "x": 4}
AXES = ("z", "x")
SOURCE = (4, 7)
RECEIVERS = ((2, 5), (2, 11), (7, 3), (8, 9), (5, 13))
STEPS = 18


def arguments(normal, rng):
    return normal(12, 16, scale=0.3), normal(12, 16, scale=0.3), normal(STEPS, 5, scale=0.05)


def divergence(pressure, buoyancy):
    """Of buoyancy times the slope of pressure. `buoyancy` comes with its halo."""
    wide = rsdist.halo_exchange(pressure, AXES, axis=(0, 1), wrap=False)
    down = jnp.diff(wide[:, 1:-1], axis=0) * (buoyancy[1:, 1:-1] + buoyancy[:-1, 1:-1]) / 2
    across = jnp.diff(wide[1:-1], axis=1) * (buoyancy[1:-1, 1:] + buoyancy[1:-1, :-1]) / 2
    return jnp.diff(down, axis=0) + jnp.diff(across, axis=1)


def loss_fn(log_speed, log_density, recorded):
    speed, density = jnp.exp(log_speed), jnp.exp(log_density)
    height, width = speed.shape
    top, left = rsdist.rank("z") * height, rsdist.rank("x") * width
    rows, columns = top + jnp.arange(height)[:, None], left + jnp.arange(width)
    spacing = 8 / (width * rsdist.size("x"))
    fastest = rsdist.all_reduce(lax.stop_gradient(speed).max(), AXES, op="max")
    dt = 0.6 * spacing / fastest
    stiffness = density * (speed * dt / spacing) ** 2
    buoyancy = rsdist.halo_exchange(1 / density, AXES, axis=(0, 1), wrap=False, mode="edge")
    above_floor = height * rsdist.size("z") - 1 - rows
    sponge = (1 - 0.3 * jnp.exp(-above_floor / 2)).astype(speed.dtype)
    is_source = (rows == SOURCE[0]) & (columns == SOURCE[1])
    z, x = (jnp.array(RECEIVERS) - jnp.stack([top, left])).T
    is_here = (z >= 0) & (z < height) & (x >= 0) & (x < width)

    def advance(state, time):
        before, now = state
        pulse = jnp.exp(-(((time * dt - 0.5) / 0.3) ** 2)).astype(now.dtype)
        after = 2 * now - before + stiffness * divergence(now, buoyancy) + is_source * pulse
        return (sponge * now, sponge * after), jnp.where(is_here, after[z, x], 0)

    silence = jnp.zeros_like(speed)
    _, traces = lax.scan(advance, (silence, silence), jnp.arange(STEPS))
    traces = rsdist.all_reduce(traces, AXES)
    misfit = ((traces - recorded).astype("float32") ** 2).sum()
    padded = rsdist.halo_exchange(log_speed, "x", axis=1, wrap=False, mode="edge")
    jumps = jnp.diff(padded[:, 1:], axis=1).astype("float32")
    roughness = rsdist.all_reduce((jumps**2).sum(), AXES)
    return misfit + 0.1 * roughness


def build(mesh):
    in_specs = P(*AXES), P(*AXES), P()
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=in_specs, out_specs=P(), check_vma=False)
    return jax.jit(jax.value_and_grad(mapped, argnums=(0, 1)))
