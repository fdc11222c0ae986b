"""Right models. Each has `MESH`, `build(mesh)` and `arguments(normal, rng)`."""

import importlib

import numpy as np

NAMES = [
    "data_parallel",
    "fully_sharded",
    "tensor_parallel",
    "ring_attention",
    "pipeline",
    "stencil",
    "experts",
    "state_space",
    "monte_carlo",
    "retrieval",
    "policy",
    "particle_mesh",
]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")


def arguments(model, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return model.arguments(lambda *shape, scale=1: rng.normal(0, scale, shape).astype(dtype), rng)
