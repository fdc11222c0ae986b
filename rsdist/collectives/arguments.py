"""Checks of the callers' arguments, whose errors name the leaf, the bad value and the fix."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp

from rsdist.collectives.axes import PyTree
from rsdist.leaves import read, refuse_overflow

Groups: TypeAlias = Sequence[Sequence[int]] | None
Pairs: TypeAlias = Sequence[tuple[int, int]]

# These give a rank some rank's whole tree, so that a sparse array arrives as it left.
_MOVING_WHOLE = "barrier", "broadcast", "permute", "shift"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of the caller's tree, with the words that point to it in an error."""

    array: jax.Array
    where: str

    def axis(self, name: str, value: int, *, new: bool = False) -> int:
        """`value` as an axis of the array counted from 0, or as the place for a `new` one."""
        value, count = static_int(name, value), self.array.ndim + new
        if not -count <= value < count:
            fix = f"Use {-count} to {count - 1}." if count else "Give it one, as with x[None]."
            raise ValueError(
                f"{self.where} has shape {self.array.shape}, so {name}={value} is out of range. "
                + (fix if count else f"A scalar has no axis. {fix}")
            )
        return value % count

    def split_axis(self, name: str, value: int, pieces: int, *, tiled: bool) -> int:
        """`value` as an axis that gives one piece to each of `pieces` ranks."""
        axis = self.axis(name, value)
        length = self.array.shape[axis]
        problem = f"{self.where} has shape {self.array.shape}, and {name}={value} has {length}"
        if length % pieces:
            raise ValueError(
                f"{problem} entries, which {pieces} ranks cannot divide evenly. "
                + (f"Pad it to {length + -length % pieces}." if tiled else f"Give it {pieces}.")
            )
        if not tiled:
            chex.assert_axis_dimension(
                self.array,
                axis,
                pieces,
                **as_value_error(
                    f"{problem} entries, not one for each of {pieces} ranks. "
                    f"Pass tiled=True to give each rank {length // pieces}."
                ),
            )
        return axis


def as_value_error(message: str) -> dict[str, Any]:
    """The keywords with which a chex assertion raises `ValueError(message)`."""
    return {
        "custom_message": message,
        "include_default_message": False,
        "exception_type": ValueError,
    }


def flatten(function: str, x: PyTree) -> tuple[list[Leaf], jax.tree_util.PyTreeDef]:
    """The leaves of the tree that was passed to `function`, and its structure."""
    found = read(x, root := f"{function}: x", whole=function in _MOVING_WHOLE)
    return [*map(_leaf, found.values, found.names(root))], found.structure


def map_leaves(function: str, apply: Callable[[Leaf], jax.Array], x: PyTree) -> PyTree:
    """Replaces each leaf of the tree that was passed to `function`."""
    leaves, structure = flatten(function, x)
    return structure.unflatten(map(apply, leaves))


def _leaf(value: Any, where: str) -> Leaf:
    refuse_overflow(value, where)
    try:
        return Leaf(value if isinstance(value, jax.Array) else jnp.asarray(value), where)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{where} is a {type(value).__name__} that JAX cannot hold in an array: {value!r:.80}. "
            "Pass only numeric arrays and numbers, and keep the rest outside the tree."
        ) from error


def static_int(name: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python int."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name}={value!r} is not an integer that is known while tracing. Pass a Python int; "
            "if it is an argument of a jitted or mapped function, make that argument static."
        ) from None
    if least is not None and number < least:
        raise ValueError(f"{name}={value} must be at least {least}.")
    return number


def check_rank(name: str, value: int, size: int) -> int:
    """`value` as one of `size` ranks."""
    value = static_int(name, value)
    if not 0 <= value < size:
        raise ValueError(
            f"{name}={value} is out of range for {size} ranks. Use 0 to {size - 1}; "
            "in a group, ranks count within it."
        )
    return value


def check_groups(groups: Iterable[Iterable[int]], size: int) -> tuple[tuple[int, ...], ...]:
    """`groups` as a partition of `size` ranks into equal parts."""
    try:
        parts = tuple(tuple(map(operator.index, group)) for group in groups)
    except TypeError:
        raise TypeError(
            f"groups={groups!r} is not a list of lists of Python ints. "
            "Write it like groups=[[0, 2], [1, 3]]."
        ) from None
    listed = collections.Counter(rank for part in parts for rank in part)
    faults = {
        "ranks out of range": sorted(listed.keys() - range(size)),
        "ranks listed twice": _repeated(listed.elements()),
        "ranks left out": sorted(range(size) - listed.keys()),
        "unequal sizes": [*map(len, parts)] if len({*map(len, parts)}) > 1 else [],
    }
    if found := "; ".join(f"{fault}: {values}" for fault, values in faults.items() if values):
        raise ValueError(
            f"groups={groups!r} is not a partition of {size} ranks into equal parts ({found}). "
            f"List each of 0 to {size - 1} once, in groups of one size."
        )
    return parts


def check_pairs(pairs: Iterable[tuple[int, int]], size: int) -> Pairs:
    """`pairs` as (source, destination) among `size` ranks, each sending and receiving once."""
    try:
        listed = [(source, destination) for source, destination in pairs]
    except (TypeError, ValueError):
        raise TypeError(
            f"pairs={pairs!r} is not a list of (source, destination). "
            "Write it like pairs=[(0, 1), (1, 0)]."
        ) from None
    sources = [check_rank("pairs: source", source, size) for source, _ in listed]
    destinations = [check_rank("pairs: destination", target, size) for _, target in listed]
    for role, ranks in [("sources", sources), ("destinations", destinations)]:
        if repeated := _repeated(ranks):
            raise ValueError(
                f"pairs={listed!r} repeats the {role} {repeated}. Let each rank send at most once "
                "and receive at most once; broadcast sends to many, and gather receives from many."
            )
    return list(zip(sources, destinations, strict=True))


def _repeated(ranks: Iterable[int]) -> list[int]:
    return sorted(rank for rank, count in collections.Counter(ranks).items() if count > 1)
