"""The meshes on which a step is checked."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import AxisType, Mesh

from rsdist import _jax_private
from rsdist.collectives.arguments import static_int


def read_mesh(given: Any) -> Mesh:
    if isinstance(given, Mesh):
        if given.is_multi_process:
            raise ValueError(f"check runs in one process. Pass mesh={dict(given.shape)}.")
        return given
    if not isinstance(given, Mapping):
        raise TypeError(f'check: mesh needs a Mesh or a dict such as {{"data": 4}}, not {given!r}.')
    sizes = [static_int(f"mesh[{name!r}]", size) for name, size in given.items()]
    if min(sizes, default=0) < 1 or math.prod(sizes) > 256:
        raise ValueError(f"check: mesh={given} needs sizes from 1, and 256 devices at most.")
    return Mesh(np.reshape(_cpus(math.prod(sizes)), sizes), tuple(given))


def along(mesh: Mesh, axes: Sequence[Hashable]) -> Mesh:
    """The mesh with a size of 1 on all other axes."""
    index = tuple(slice(None if name in axes else 1) for name in mesh.axis_names)
    return Mesh(mesh.devices[index], mesh.axis_names, mesh.axis_types)


def retyped(mesh: Mesh) -> Mesh:
    kind = AxisType.Auto if mesh.explicit_axes else AxisType.Explicit
    return Mesh(mesh.devices, mesh.axis_names, (kind,) * len(mesh.axis_names))


def split_axes(mesh: Mesh) -> tuple[Hashable, ...]:
    return tuple(name for name, size in mesh.shape.items() if size > 1)


def smaller(mesh: Mesh) -> Iterator[Mesh]:
    """The meshes that keep some of its axes, the fewest first."""
    axes = split_axes(mesh)
    for count in range(1, len(axes)):
        yield from (along(mesh, kept) for kept in itertools.combinations(axes, count))


@functools.cache
def _cpus(count: int) -> list[Any]:
    return _jax_private.separate_cpu_client(None, None, 0, 1, count).devices()
