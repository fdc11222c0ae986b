"""Particles attract each other in a periodic box, by a potential from a transposed FFT."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"slab": 4}
ROWS, COLUMNS, PARTICLES = 12, 16, 40


def arguments(normal, rng):
    return normal(PARTICLES, 2, scale=1.5), normal(PARTICLES, 2, scale=0.3), normal(PARTICLES)


def cloud(angles, cells):
    """Each particle's share in the cells along one side of the box."""
    centres = 2 * jnp.pi * jnp.arange(cells) / cells
    return jax.nn.softmax(12 * jnp.cos(angles[:, None].astype("float32") - centres))


def potential(density):
    """Ranks hold rows of the grid, and columns of its spectrum."""
    half = jnp.fft.fft(density, axis=1)
    half = rsdist.all_to_all(half, "slab", split_axis=1, concat_axis=0, tiled=True)
    spectrum = jnp.fft.fft(half, axis=0)
    width = spectrum.shape[1]
    columns = rsdist.rank("slab") * width + jnp.arange(width)
    across = jnp.where(columns < COLUMNS // 2, columns, columns - COLUMNS)
    squares = jnp.fft.fftfreq(ROWS, 1 / ROWS)[:, None] ** 2 + across**2
    green = jnp.where(squares == 0, 0, -1 / jnp.maximum(squares, 1))
    half = jnp.fft.ifft(spectrum * green, axis=0)
    half = rsdist.all_to_all(half, "slab", split_axis=0, concat_axis=1, tiled=True)
    return jnp.fft.ifft(half, axis=1).real


def pull(positions, masses):
    down, along = cloud(positions[:, 0], ROWS), cloud(positions[:, 1], COLUMNS)
    deposit = jnp.einsum("p,pr,pc->rc", 8 * masses, down, along)
    density = rsdist.reduce_scatter(deposit, "slab", tiled=True)
    phi = potential(density)
    padded = rsdist.halo_exchange(phi, "slab")
    vertical = padded[:-2] - padded[2:]
    horizontal = jnp.roll(phi, 1, 1) - jnp.roll(phi, -1, 1)
    field = rsdist.all_gather(jnp.stack([vertical, horizontal], -1), "slab", tiled=True)
    energy = rsdist.all_reduce((density * phi).sum(), "slab") / 2
    return jnp.einsum("pr,pc,rcd->pd", down, along, field), energy


def advance(positions, velocities, sizes):
    masses = jax.nn.softplus(sizes.astype("float32"))

    def leap(state, _):
        positions, velocities = state
        accelerations, energy = pull(positions, masses)
        strongest = rsdist.all_reduce(jnp.abs(accelerations).max(), "slab", op="max")
        interval = 0.3 * lax.rsqrt(strongest)
        velocities = velocities + (interval * accelerations).astype(velocities.dtype)
        positions = positions + (interval * velocities).astype(positions.dtype)
        return (positions, velocities), energy

    (positions, velocities), energies = lax.scan(leap, (positions, velocities), length=3)
    momentum = rsdist.all_reduce(masses @ velocities, "slab")
    drift = momentum / rsdist.all_reduce(masses.sum(), "slab")
    return positions, velocities - drift.astype(velocities.dtype), energies


def build(mesh):
    specs = {"in_specs": P("slab"), "out_specs": (P("slab"), P("slab"), P())}
    return jax.jit(jax.shard_map(advance, mesh=mesh, **specs))
