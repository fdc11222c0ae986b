"""Right models. Each has `MESH`, `build(mesh)` and `arguments(normal, rng)`."""

import importlib
import pkgutil

import numpy as np

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")


def arguments(model, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return model.arguments(lambda *shape, scale=1: rng.normal(0, scale, shape).astype(dtype), rng)
