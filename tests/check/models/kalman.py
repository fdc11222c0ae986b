"""An ensemble Kalman filter for Lorenz-96, split by members and by sites on the circle."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import rsdist

MESH = {"member": 2, "site": 2}
MEMBERS, SITES, NOISE = 10, 16, 0.5
STATIONS = np.array([1, 4, 7, 8, 11, 14])


def arguments(normal, rng):
    keys = rng.integers(2**31, size=(MEMBERS, 2)).astype("uint32")
    return normal(MEMBERS, SITES, scale=1.5), normal(SITES), normal(len(STATIONS)), keys


def tendency(x, forcing):
    ranks = rsdist.size("site")
    up = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    before = lax.ppermute(x[:, -2:], "site", up)
    after = lax.ppermute(x[:, :1], "site", [(to, source) for source, to in up])
    padded = jnp.concatenate([before, x, after], 1)
    return (padded[:, 3:] - padded[:, :-3]) * padded[:, 1:-2] - x + forcing


def forecast(x, forcing):
    fastest = rsdist.all_reduce(jnp.abs(x).max(), ("member", "site"), op="max")
    dt = 0.4 / fastest

    def midpoint(_, x):
        half = x + 0.5 * dt * tendency(x, forcing)
        return x + dt * tendency(half, forcing)

    return lax.fori_loop(0, 3, midpoint, x)


def centre(x):
    mean = rsdist.all_reduce(x.mean(0), "member", op="mean")
    return mean, x - mean


def covariance(a, b):
    return rsdist.all_reduce(a.T @ b, "member") / (MEMBERS - 1)


def taper(sites):
    apart = jnp.abs(sites[:, None] - STATIONS)
    return jnp.exp(-((jnp.minimum(apart, SITES - apart) / 3) ** 2))


def observe(x, start):
    index = STATIONS - start
    is_here = (index >= 0) & (index < x.shape[1])
    values = jnp.where(is_here, x[:, jnp.clip(index, 0, x.shape[1] - 1)], 0)
    return rsdist.all_reduce(values, "site")


def step(ensemble, forcing, readings, keys):
    mean, anomalies = centre(forecast(ensemble, forcing).astype("float32"))
    x = mean + 1.1 * anomalies
    start = rsdist.rank("site") * x.shape[1]
    seen = observe(x, start)
    _, departures = centre(seen)
    cross = covariance(1.1 * anomalies, departures) * taper(start + jnp.arange(x.shape[1]))
    among = covariance(departures, departures) * taper(STATIONS)
    among = among + NOISE**2 * jnp.eye(len(STATIONS))
    errors = jax.vmap(lambda key: jax.random.normal(key, readings.shape))(keys)
    innovations = readings + NOISE * centre(errors)[1] - seen
    x = x + (cross @ jnp.linalg.solve(among, innovations.T)).T
    squares = rsdist.all_reduce((centre(x)[1] ** 2).sum(), ("member", "site"))
    return x.astype(ensemble.dtype), jnp.sqrt(squares / (SITES * (MEMBERS - 1)))


def build(mesh):
    state = P("member", "site")
    specs = {"in_specs": (state, P("site"), P(), P("member")), "out_specs": (state, P())}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
