"""Conjugate gradients for charges in a dielectric, grounded along x and periodic along y."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"x": 4, "y": 2}
BOTH, GRID, ITERATIONS, LENGTH = ("x", "y"), P("x", "y"), 5, 6.0


def arguments(normal, rng):
    return normal(12, 10) + normal(12, 1), normal(12, 10, scale=0.5)


def with_halo(u):
    above = rsdist.shift(u[-1:], "x", wrap=False)
    below = rsdist.shift(u[:1], "x", offset=-1, wrap=False)
    tall = jnp.concatenate([above, u, below])
    left = rsdist.shift(tall[:, -1:], "y")
    right = rsdist.shift(tall[:, :1], "y", offset=-1)
    return jnp.concatenate([left, tall, right], 1)


def neighbours(padded):
    return jnp.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])


def smooth(padded):
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return (rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / 16


def dot(a, b):
    return rsdist.all_reduce((a.astype("float32") * b).sum(), BOTH)


def solve(charge, material):
    count = len(charge)
    spacing = LENGTH / (count * rsdist.size("x"))
    rows = rsdist.rank("x") * count + jnp.arange(count)
    heights = ((rows[:, None] + 0.5) * spacing).astype(charge.dtype)
    density = smooth(with_halo(charge))
    density -= rsdist.all_reduce(density.mean(), BOTH, op="mean")
    permittivity = 1 + jnp.exp(material) + 0.3 * heights
    faces = (permittivity + neighbours(with_halo(permittivity))) / (2 * spacing**2)
    diagonal = faces.sum(0)

    def iterate(state, _):
        potential, residual, direction, product = state
        image = diagonal * direction - (faces * neighbours(with_halo(direction))).sum(0)
        alpha = (product / dot(direction, image)).astype(charge.dtype)
        potential, residual = potential + alpha * direction, residual - alpha * image
        new_product = dot(residual, residual / diagonal)
        direction = residual / diagonal + (new_product / product).astype(charge.dtype) * direction
        return (potential, residual, direction, new_product), None

    start = jnp.zeros_like(density), density, density / diagonal, dot(density, density / diagonal)
    (potential, *_), _ = lax.scan(iterate, start, length=ITERATIONS)
    up, down, left, right = neighbours(with_halo(potential))
    field = jnp.stack([up - down, left - right]) / (2 * spacing)
    strongest = rsdist.all_reduce(jnp.sqrt((field**2).sum(0)).max(), BOTH, op="max")
    energy = 0.5 * dot(density, potential) * spacing**2
    per_row = rsdist.all_reduce(density.sum(1), "y") * spacing**2
    earlier = rsdist.scan(per_row.sum(), "x", exclusive=True)
    enclosed = earlier + jnp.cumsum(per_row)
    return potential, field, strongest, energy, enclosed


def build(mesh):
    specs = {"in_specs": (GRID, GRID), "out_specs": (GRID, P(None, "x", "y"), P(), P(), P("x"))}
    return jax.jit(jax.shard_map(solve, mesh=mesh, check_vma=False, **specs))
