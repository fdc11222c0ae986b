"""The water table of an unconfined aquifer with wells, rain and a river along its east edge."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"north": 2, "east": 4}
AXES = ("north", "east")
GRID = P(*AXES)
LENGTH, STORAGE, RAIN, STEPS = 20.0, 0.2, 12.0, 5


def arguments(normal, rng):
    wells = rng.permutation(6 * 20)[:9].astype("int32")
    return normal(6, 20, scale=0.6), normal(6, 20, scale=0.7), wells, normal(9, scale=2)


def with_halo(field):
    """Closed edges: a ghost cell repeats its neighbour, so that nothing flows through."""
    return rsdist.halo_exchange(field, AXES, axis=(0, 1), wrap=False, mode="edge")


def neighbours(padded):
    return jnp.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])


def simulate(head, log_conductivity, wells, rates):
    height, width = head.shape
    all_columns = width * rsdist.size("east")
    spacing = LENGTH / all_columns
    rows = rsdist.rank("north") * height + jnp.arange(height)
    columns = rsdist.rank("east") * width + jnp.arange(width)
    cells = rows[:, None] * all_columns + columns
    pumping = jnp.where(cells[..., None] == wells, jnp.abs(rates), 0).sum(-1)
    is_river = columns == all_columns - 1
    conductivity = jnp.exp(log_conductivity)
    soil = rsdist.all_reduce(conductivity.sum(), AXES)
    recharge = RAIN * conductivity / soil

    def advance(head, _):
        own = conductivity * jax.nn.softplus(head + 2)
        other = neighbours(with_halo(own))
        faces = 2 * own * other / (own + other)
        stiffest = rsdist.all_reduce(faces.sum(0).max(), AXES, op="max")
        dt = 0.9 * STORAGE * spacing**2 / stiffest
        around = neighbours(with_halo(head))
        inflow = (faces * (around - head)).sum(0)
        leakage = jnp.where(is_river, 1.5 * (head + 1), 0)
        change = dt * (inflow + recharge - pumping - leakage) / (STORAGE * spacing**2)
        discharge = rsdist.all_reduce((dt * leakage).sum(), AXES)
        return head + change, discharge

    final, discharges = lax.scan(advance, head, length=STEPS)
    drawdown = (head - final).astype("float32")
    profile = rsdist.all_reduce(drawdown.mean(0), "north", op="mean")
    spread = jnp.sqrt(rsdist.all_reduce(jnp.square(drawdown).mean(), AXES, op="mean"))
    return final, discharges, profile, spread


def build(mesh):
    in_specs, out_specs = (GRID, GRID, P(), P()), (GRID, P(), P("east"), P())
    return jax.jit(jax.shard_map(simulate, mesh=mesh, in_specs=in_specs, out_specs=out_specs))
