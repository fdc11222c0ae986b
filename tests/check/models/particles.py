"""Softened gravity by blocks passed round a ring, with leapfrog and a Berendsen thermostat."""

import jax
import jax.numpy as jnp
from jax import P, lax

MESH = {"ring": 4}
COUNT, STEPS, DT, SOFTENING, TARGET = 20, 2, 0.15, 0.4, 0.5


def arguments(normal, rng):
    return normal(COUNT, 3), normal(COUNT, 3), 0.3 + normal(COUNT, scale=0.7) ** 2


def interact(x, mass):
    """The acceleration of this rank's particles, and the energy of all pairs."""
    rank, size = lax.axis_index("ring"), lax.axis_size("ring")
    pairs = [(i, (i + 1) % size) for i in range(size)]
    mine = rank * len(x) + jnp.arange(len(x))

    def visit(carry, hop):
        other, other_mass, pull, potential = carry
        theirs = (rank - hop) % size * len(x) + jnp.arange(len(x))
        apart = other - x[:, None]
        inverse = lax.rsqrt((apart**2).sum(-1) + SOFTENING)
        inverse = jnp.where(mine[:, None] == theirs, 0, inverse)
        pull = pull + jnp.einsum("ij,ijd->id", other_mass * inverse**3, apart)
        potential = potential - inverse @ other_mass
        other = lax.ppermute(other, "ring", pairs)
        other_mass = lax.ppermute(other_mass, "ring", pairs)
        return (other, other_mass, pull, potential), None

    start = x, mass, jnp.zeros_like(x), jnp.zeros_like(mass)
    (_, _, pull, potential), _ = lax.scan(visit, start, jnp.arange(size))
    return pull, lax.psum(mass @ potential, "ring") / 2


def thermostat(v, mass):
    drift = lax.psum(mass @ v, "ring") / lax.psum(mass.sum(), "ring")
    v = v - drift
    kinetic = lax.psum(mass @ (v**2).sum(1), "ring") / 2
    freedom = 3 * len(v) * lax.axis_size("ring") - 3
    temperature = 2 * kinetic / freedom
    return v * jnp.sqrt(1 + 0.5 * (TARGET / temperature - 1)), kinetic


def simulate(x, v, mass):
    x, v, mass = (a.astype("float32") for a in (x, v, mass))

    def advance(state, _):
        x, v = state
        x = x + DT / 2 * v
        pull, potential = interact(x, mass)
        v, kinetic = thermostat(v + DT * pull, mass)
        return (x + DT / 2 * v, v), (kinetic, potential)

    (x, v), energies = lax.scan(advance, (x, v), length=STEPS)
    fastest = lax.pmax(jnp.linalg.norm(v, axis=1).max(), "ring")
    return x, v, energies, 0.1 / fastest


def build(mesh):
    out_specs = P("ring"), P("ring"), P(), P()
    return jax.jit(jax.shard_map(simulate, mesh=mesh, in_specs=P("ring"), out_specs=out_specs))
