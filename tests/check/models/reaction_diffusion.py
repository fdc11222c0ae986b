"""Fits the rates of a Gray-Scott system on a cylinder to a picture. The gradient is outside."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"ring": 4, "length": 2}
AXES = ("ring", "length")
GRID = P("ring", "length")


def arguments(normal, rng):
    rates = {"spread": normal(2, scale=0.3), "feed": normal(3, scale=0.3)}
    return rates, abs(normal(12, 10, 2, scale=0.6)), abs(normal(12, 10, scale=0.4))


def laplacian(field):
    """Nine points. The ring is periodic, and nothing flows through the cylinder's ends."""
    tall = rsdist.halo_exchange(field, "ring", axis=0)
    wide = rsdist.halo_exchange(tall, "length", axis=1, wrap=False, mode="edge")
    sides = wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]
    corners = wide[:-2, :-2] + wide[:-2, 2:] + wide[2:, :-2] + wide[2:, 2:]
    return (4 * sides + corners - 20 * field) / 6


def feed_profile(coefficients, rows, columns):
    row = rsdist.rank("ring") * rows + jnp.arange(rows)
    angle = 2 * jnp.pi * row / (rows * rsdist.size("ring"))
    column = rsdist.rank("length") * columns + jnp.arange(columns)
    height = (column + 0.5) / (columns * rsdist.size("length"))
    exponent = coefficients[0] + (1 + coefficients[1]) * jnp.sin(angle)[:, None]
    exponent = exponent + (1 + coefficients[2]) * height
    return 0.1 * jnp.exp(exponent).astype(coefficients.dtype)


def loss_fn(rates, start, picture):
    feed = feed_profile(rates["feed"], *picture.shape)
    spread = 0.15 * jnp.exp(rates["spread"])

    def slope(field):
        u, v = field[..., 0], field[..., 1]
        crowding = rsdist.all_reduce(v.mean(), AXES, op="mean")
        reaction = u * v * v
        change = jnp.stack([feed * (1 - u) - reaction, reaction - (feed + crowding) * v], -1)
        return spread * laplacian(field) + change

    def advance(field, _):
        first = slope(field)
        fastest = rsdist.all_reduce(abs(lax.stop_gradient(first)).max(), AXES, op="max")
        dt = 0.5 / (0.5 + fastest)
        middle = field + 0.5 * dt * first
        return field + dt * slope(middle), None

    final, _ = lax.scan(advance, start, length=3)
    seen = final[..., 1].astype("float32")
    # The camera looks along the cylinder, so each cell is dimmed by those before it.
    before = rsdist.scan(seen.sum(1, keepdims=True), "length", exclusive=True)
    depth = before + jnp.cumsum(seen, 1) - seen
    errors = seen * jnp.exp(-0.3 * depth) - picture
    squares = rsdist.all_reduce((errors**2).mean(), AXES, op="mean")
    return jnp.sqrt(squares), final


def build(mesh):
    mapped = jax.shard_map(loss_fn, mesh=mesh, in_specs=(P(), GRID, GRID), out_specs=(P(), GRID))
    return jax.jit(jax.value_and_grad(mapped, has_aux=True))
