"""Finds the expression of the user's code that an operation comes from."""

import dataclasses
import itertools
import linecache
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from rsdist.hlo.schedule import LIBRARIES

_FRAMEWORKS = [f"{path}{os.sep}" for path in (Path(__file__).parents[2], *jax.__path__)]


@dataclasses.dataclass(frozen=True)
class Site:
    """The operations of its derivative count as `backward`. `callers` go from the inside out."""

    filename: str | None = None
    lineno: int | None = None
    columns: tuple[int, ...] = (0, 0)
    backward: bool = False
    callers: tuple["Site", ...] = dataclasses.field(default=(), compare=False)

    @property
    def line(self) -> tuple[str | None, int | None]:
        return self.filename, self.lineno

    @property
    def forward(self) -> "Site":
        return dataclasses.replace(self, backward=False)


def equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def site_of(eqn: Any, outer: Site, build: Any) -> Site:
    """JAX's traceback ends at the surrounding jaxpr, so a library's has the caller's site."""
    backward = outer.backward or "transpose(" in str(eqn.source_info.name_stack)
    traceback, found = eqn.source_info.traceback, dataclasses.replace(outer, backward=backward)
    for code, offset in [*zip(*traceback.raw_frames() if traceback else (), strict=True)][::-1]:
        if _is_users(code.co_filename, build):
            first, last, *columns = next(itertools.islice(code.co_positions(), offset // 2, None))
            span = tuple(columns) if first == last and None not in columns else (0, 0)
            found = Site(code.co_filename, first, span, backward, (found, *found.callers))
    if eqn.primitive.name == "shard_map" and not found.filename:
        # Only `jit` calls it, so it has the line of its specs, or else the mapped function's first.
        mapped, own = eqn.params["jaxpr"].debug_info, getattr(build, "__code__", None)
        lines = {(own.co_filename, n) for *_, n in own.co_lines() if n} if own else set()
        specs = [x for x in lines if "out_specs" in linecache.getline(*x)]
        name, line = specs[0] if len(specs) == 1 else (mapped.func_filename, mapped.func_lineno)
        if _is_users(name or "<frozen", build):
            return Site(name, line, backward=backward)
    return found


def _is_users(filename: str, build: Any) -> bool:
    """The package that `build` comes from counts, even if it is installed."""
    if not filename.startswith((*LIBRARIES, *_FRAMEWORKS, "<frozen")):
        return True
    package = str(getattr(build, "func", build).__module__).split(".")[0]
    return package in filename.removesuffix(".py").rpartition("-packages")[2].split(os.sep)[1:2]
