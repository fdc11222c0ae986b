"""Shallow water in a windy channel on a beta plane: periodic along x, with walls along y."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"x": 4, "y": 2}
GRID = ("x", "y")
LENGTH, GRAVITY, DEPTH = 10.0, 2.0, 1.5


def arguments(normal, rng):
    return normal(20, 12, scale=0.2), normal(20, 12, scale=0.4), normal(20, 12, scale=0.4)


def extend(field):
    field = rsdist.halo_exchange(field, "x", axis=0)
    return rsdist.halo_exchange(field, "y", axis=1, wrap=False, mode="edge")


def along_x(field, dx):
    return (field[2:, 1:-1] - field[:-2, 1:-1]) / (2 * dx)


def along_y(field, dx):
    return (field[1:-1, 2:] - field[1:-1, :-2]) / (2 * dx)


def smooth(field):
    rows = 0.6 * field[1:-1] + 0.2 * (field[2:] + field[:-2])
    return 0.6 * rows[:, 1:-1] + 0.2 * (rows[:, 2:] + rows[:, :-2])


def simulate(height, u, v):
    nx, ny = height.shape
    dx = LENGTH / (nx * rsdist.size("x"))
    width = ny * rsdist.size("y")
    column = rsdist.rank("y") * ny + jnp.arange(ny)
    latitude = ((column + 0.5) / width).astype(u.dtype)
    coriolis, wind = 0.5 + 1.5 * latitude, 0.3 * jnp.sin(jnp.pi * latitude)
    is_wall = (column == 0) | (column == width - 1)

    def step(state, _):
        height, u, v = state
        speed = jnp.hypot(u, v) + jnp.sqrt(GRAVITY * jnp.abs(DEPTH + height))
        fastest = rsdist.all_reduce(speed.max(), GRID, op="max")
        dt = 0.5 * dx / fastest
        surface = extend(height)
        jet = rsdist.all_reduce(u.mean(0), "x", op="mean")
        du = coriolis * v - GRAVITY * along_x(surface, dx) + wind - 0.8 * jet
        dv = -coriolis * u - GRAVITY * along_y(surface, dx)
        u, v = u + dt * du, jnp.where(is_wall, 0, v + dt * dv)
        wide_u, wide_v = extend(u), extend(v)
        flux_x, flux_y = (DEPTH + surface) * wide_u, (DEPTH + surface) * wide_v
        height = smooth(surface) - dt * (along_x(flux_x, dx) + along_y(flux_y, dx))
        return (height, smooth(wide_u), smooth(wide_v)), dt

    (height, u, v), steps = lax.scan(step, (height, u, v), length=4)
    density = (DEPTH + height) * (u**2 + v**2) + GRAVITY * height**2
    energy = rsdist.all_reduce(density.astype("float32").sum(), GRID) * dx**2 / 2
    transport = ((DEPTH + height) * u).astype("float32") * dx
    below = rsdist.scan(transport.sum(1, keepdims=True), "y", exclusive=True)
    stream = below + transport.cumsum(1)
    return (height, u, v, stream), (energy, steps.sum())


def build(mesh):
    specs = {"in_specs": P(*GRID), "out_specs": (P(*GRID), P())}
    return jax.jit(jax.shard_map(simulate, mesh=mesh, check_vma=False, **specs))
