"""EM for a mixture of diagonal Gaussians, with points and components split over an axis each."""

import jax
import jax.numpy as jnp
from jax import P, lax

import rsdist

MESH = {"points": 2, "components": 2}
POINTS, REAL, COMPONENTS, FEATURES, TURNS = 40, 35, 6, 3, 3
PRIOR = 2.0


def arguments(normal, rng):
    means = normal(COMPONENTS, FEATURES)
    variances = 1 + normal(COMPONENTS, FEATURES, scale=0.5) ** 2
    return (means, variances, normal(COMPONENTS, scale=0.3)), normal(POINTS, FEATURES, scale=1.5)


def expect(state, x):
    means, variances, log_weights = state
    distances = (x[:, None] - means) ** 2 / variances
    joint = log_weights - 0.5 * (distances + jnp.log(variances)).sum(-1)
    peak = rsdist.all_reduce(joint.max(1), "components", op="max")
    scaled = jnp.exp(joint - peak[:, None])
    total = rsdist.all_reduce(scaled.sum(1), "components")
    return scaled / total[:, None], peak + jnp.log(total)


def maximize(shares, x, spread):
    counts = rsdist.all_reduce(shares.sum(0), "points") + PRIOR
    means = rsdist.all_reduce(shares.T @ x, "points") / counts[:, None]
    deviations = x[:, None] - means
    scatter = jnp.einsum("nk,nkf->kf", shares, deviations**2)
    variances = (rsdist.all_reduce(scatter, "points") + PRIOR * spread) / counts[:, None]
    weights = counts / rsdist.all_reduce(counts.sum(), "components")
    return means, variances, jnp.log(weights)


def fit(state, x):
    state, x = jax.tree.map(lambda a: a.astype("float32"), (state, x))
    index = rsdist.rank("points") * len(x) + jnp.arange(len(x))
    real = (index < REAL)[:, None]
    center = rsdist.all_reduce((x * real).sum(0), "points") / REAL
    spread = rsdist.all_reduce(((x - center) ** 2 * real).sum(0), "points") / (REAL - 1)

    def turn(state, _):
        shares, evidence = expect(state, x)
        likelihood = rsdist.all_reduce(evidence @ real[:, 0], "points") / REAL
        return maximize(shares * real, x, spread), likelihood

    state, likelihoods = lax.scan(turn, state, length=TURNS)
    free = state[0].size * rsdist.size("components") * 2 + COMPONENTS - 1
    criterion = free * jnp.log(REAL) - 2 * REAL * likelihoods[-1]
    return state, likelihoods, criterion


def build(mesh):
    in_specs = P("components"), P("points")
    out_specs = P("components"), P(), P()
    mapped = jax.shard_map(fit, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return jax.jit(mapped)
