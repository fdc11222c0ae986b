"""Preconditioned conjugate gradients on a matrix in 2-D blocks. `check_vma` is off.

Vectors are split over "row", and copied over "column".
"""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"row": 2, "column": 2}
SIZE, TURNS = 24, 4


def arguments(normal, rng):
    root = normal(SIZE, SIZE, scale=0.25)
    return (root @ root.T).astype(root.dtype), normal(SIZE)


def dot(u, v):
    return rsdist.all_reduce(u @ v, "row")


def multiply(block, v):
    whole = rsdist.all_gather(v, "row", tiled=True)
    width = block.shape[1]
    piece = lax.dynamic_slice_in_dim(whole, rsdist.rank("column") * width, width)
    partial = block @ piece
    return rsdist.all_reduce(partial, "column")


def identity(block):
    height, width = block.shape
    rows = rsdist.rank("row") * height + jnp.arange(height)
    columns = rsdist.rank("column") * width + jnp.arange(width)
    return (rows[:, None] == columns).astype(block.dtype)


def solve(block, b):
    eye = identity(block)
    row_sums = rsdist.all_reduce(jnp.abs(block).sum(1), "column")
    shift = 0.05 * rsdist.all_reduce(row_sums.max(), "row", op="max")
    block = block + shift * eye
    diagonal = rsdist.all_reduce((block * eye).sum(1), "column")
    b = b / jnp.sqrt(dot(b, b))

    def turn(state):
        x, r, p, rz, count = state
        q = multiply(block, p)
        alpha = rz / dot(p, q)
        x, r = x + alpha * p, r - alpha * q
        z = r / diagonal
        new_rz = dot(r, z)
        p = z + new_rz / rz * p
        return x, r, p, new_rz, count + 1

    def goes_on(state):
        *_, rz, count = state
        return (count < TURNS) & (rz > 1e-8)

    first = b / diagonal
    start = jnp.zeros_like(b), b, first, dot(b, first), 0
    x, *_ = lax.while_loop(goes_on, turn, start)
    residual = b - multiply(block, x)
    error = jnp.sqrt(dot(residual, residual))
    return x, error


def build(mesh):
    specs = {"in_specs": (P("row", "column"), P("row")), "out_specs": (P("row"), P())}
    return jax.jit(jax.shard_map(solve, mesh=mesh, check_vma=False, **specs))
