"""Variational Monte Carlo on an Ising ring, with a natural gradient by conjugate gradients."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"chains": 4}
SITES, HIDDEN, MOVES, SHIFT = 6, 8, 5, 0.5


def arguments(normal, rng):
    spins = rng.choice([-1, 1], size=(40, SITES))
    return normal(SITES * HIDDEN, scale=0.25), spins, rng.integers(2**30, size=1)


def log_amplitude(theta, spins):
    fields = spins @ theta.reshape(SITES, HIDDEN)
    return jnp.logaddexp(fields, -fields).sum(-1)


def walk(theta, spins, key):
    def move(spins, draws):
        flipped = jnp.where(jnp.arange(SITES) == (draws[0] * SITES).astype(int), -spins, spins)
        odds = jnp.exp(2 * (log_amplitude(theta, flipped) - log_amplitude(theta, spins)))
        return jnp.where(draws[1] < odds, flipped, spins), None

    return lax.scan(move, spins, jax.random.uniform(key, (MOVES, 2)))[0]


def local_energy(theta, spins):
    neighbours = spins * (1 - 2 * jnp.eye(SITES, dtype=int))
    ratios = jnp.exp(log_amplitude(theta, neighbours) - log_amplitude(theta, spins))
    return -(spins * jnp.roll(spins, 1)).sum() - ratios.sum()


def solve(product, force):
    """Each rank holds a piece of every vector."""

    def iterate(_, state):
        x, residual, direction = state
        image = product(direction)
        before = rsdist.all_reduce(residual @ residual, "chains")
        length = before / rsdist.all_reduce(direction @ image, "chains")
        residual = residual - length * image
        after = rsdist.all_reduce(residual @ residual, "chains")
        return x + length * direction, residual, residual + after / before * direction

    return lax.fori_loop(0, 4, iterate, (jnp.zeros_like(force), force, force))[0]


def step(piece, spins, seed):
    theta = rsdist.all_gather(piece.astype("float32"), "chains", tiled=True, to="varying")
    count = len(spins) * rsdist.size("chains")
    numbers = rsdist.rank("chains") * len(spins) + jnp.arange(len(spins))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed[0]), numbers)
    spins = jax.vmap(walk, (None, 0, 0))(theta, spins, keys)
    energies = jax.vmap(local_energy, (None, 0))(theta, spins)
    energy = rsdist.all_reduce(energies.sum(), "chains") / count
    variance = rsdist.all_reduce(((energies - energy) ** 2).sum(), "chains") / count
    error = jnp.sqrt(variance / count)
    slopes = jax.vmap(jax.grad(log_amplitude), (None, 0))(theta, spins)
    slopes = slopes - rsdist.all_reduce(slopes.mean(0), "chains", op="mean")
    force = rsdist.reduce_scatter(energies @ slopes / count, "chains", tiled=True)

    def product(v):
        whole = rsdist.all_gather(v, "chains", tiled=True)
        own = slopes @ whole @ slopes / count
        return rsdist.reduce_scatter(own, "chains", tiled=True) + SHIFT * v

    change = solve(product, force).astype(piece.dtype)
    return piece - 0.2 * change, spins, {"energy": energy, "error": error}


def build(mesh):
    specs = P("chains"), P("chains"), P()
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs))
