"""The 2-D Euler equations in a heated box: Rusanov fluxes, reflecting walls and a CFL time step."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"x": 4, "y": 2}
AXES, GAMMA, CFL = ("x", "y"), 1.4, 0.4


def arguments(normal, rng):
    density, energy = jnp.exp(normal(24, 10, scale=0.3)), 2.5 * jnp.exp(normal(24, 10, scale=0.3))
    return (jnp.stack([density, *normal(2, 24, 10, scale=0.2), energy]),)


def pressure(u):
    return (GAMMA - 1) * jnp.maximum(u[3] - (u[1] ** 2 + u[2] ** 2) / (2 * u[0]), 1e-3)


def wave_speed(u, dim):
    return jnp.abs(u[dim] / u[0]) + jnp.sqrt(GAMMA * pressure(u) / u[0])


def with_ghosts(u, dim, axis):
    rank, size = lax.axis_index(axis), lax.axis_size(axis)
    upward = [(i, (i + 1) % size) for i in range(size)]
    downward = [(i, (i - 1) % size) for i in range(size)]
    below = lax.ppermute(u[:, -1:], axis, upward)
    above = lax.ppermute(u[:, :1], axis, downward)
    below = jnp.where(rank == 0, u[:, :1].at[dim].multiply(-1), below)
    above = jnp.where(rank == size - 1, u[:, -1:].at[dim].multiply(-1), above)
    return jnp.concatenate([below, u, above], axis=1)


def net_flux(u, dim):
    u = with_ghosts(u.swapaxes(1, dim), dim, AXES[dim - 1])
    velocity, p, speed = u[dim] / u[0], pressure(u), wave_speed(u, dim)
    flux = (u * velocity).at[dim].add(p).at[3].add(p * velocity)
    damping = jnp.maximum(speed[:-1], speed[1:]) * jnp.diff(u, axis=1)
    faces = (flux[:, :-1] + flux[:, 1:] - damping) / 2
    return jnp.diff(faces, axis=1).swapaxes(1, dim)


def simulate(u):
    _, nx, ny = u.shape
    dx = 2 / (nx * lax.axis_size("x"))
    dy = 1 / (ny * lax.axis_size("y"))
    centres = (lax.axis_index("x") * nx + jnp.arange(nx) + 0.5) * dx
    heater = jnp.exp(-8 * (centres - 0.7) ** 2)[:, None] * jnp.ones(ny)
    heater = 3 * heater / (lax.psum(heater.sum(), AXES) * dx * dy)

    def step(u, _):
        rate = (wave_speed(u, 1) / dx + wave_speed(u, 2) / dy).max()
        dt = CFL / lax.pmax(rate, AXES)
        u = u - dt * (net_flux(u, 1) / dx + net_flux(u, 2) / dy)
        u = u.at[3].add(dt * heater.astype(u.dtype))
        kinetic = ((u[1] ** 2 + u[2] ** 2) / (2 * u[0])).astype("float32")
        return u, (dt, lax.psum(kinetic.sum(), AXES) * dx * dy)

    u, (steps, kinetic) = lax.scan(step, u, length=5)
    on_wall = jnp.where(lax.axis_index("x") == 0, pressure(u)[0], 0)
    force = lax.psum(on_wall.sum(), AXES) * dy
    return u, steps.sum(), kinetic, force


def build(mesh):
    grid = P(None, "x", "y")
    specs = {"in_specs": grid, "out_specs": (grid, P(), P(), P())}
    return jax.jit(jax.shard_map(simulate, mesh=mesh, check_vma=False, **specs))
