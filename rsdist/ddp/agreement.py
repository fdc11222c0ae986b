"""Checks that the ranks hold the same model, or the same gradients. All ranks raise together."""

import hashlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rsdist.backends.buffers import BYTE
from rsdist.control.blame import listing, outvoted
from rsdist.engine import Group, objects, operands
from rsdist.errors import MismatchError

Named = Mapping[str, Any]


def check_models(
    group: Group, parameters: Named, buffers: Named, frozen: Collection[str] = ()
) -> None:
    mine = [
        f"{'frozen ' * (name in frozen)}{role} {name}: {_describe(name, array)}"
        for role, arrays in (("parameter", parameters), ("buffer", buffers))
        for name, array in arrays.items()
    ]
    if everyone := disagreement(group, mine):
        raise first_difference(
            dict(zip(group.ranks, everyone, strict=True)),
            "DistributedDataParallel needs the same model on every rank, and they differ:",
            "Build it with the same layers, shapes and dtypes everywhere. Nothing was changed.",
        )


def check_gradients(group: Group, grads: Named | None) -> None:
    """A rank that passes None only takes part."""
    mine = (
        None if grads is None else [f"{name} with digest {digest(grads[name])}" for name in grads]
    )
    everyone = zip(group.ranks, objects.all_gather(group.communicator(), None, mine), strict=True)
    lists = {rank: lines for rank, lines in everyone if lines is not None}
    if len(set(map(tuple, lists.values()))) > 1:
        raise first_difference(
            lists,
            "check_reduction: the ranks ended with different gradients:",
            "Look for a hook that changes gradients, or a parameter that the averaging skipped.",
        )


def disagreement(group: Group, mine: Sequence[str]) -> list[list[str]] | None:
    """Every rank's lines if they are not all the same. While they are, only a digest travels."""
    summary = hashlib.blake2b("\n".join(mine).encode(), digest_size=8).digest()
    if len(set(objects.all_gather(group.communicator(), None, summary))) == 1:
        return None
    return objects.all_gather(group.communicator(), None, list(mine))


def first_difference(lists: Mapping[int, list[str]], problem: str, fix: str) -> MismatchError:
    """`lists` has the lines of each global rank. Without a majority, the first rank is right."""
    rows = itertools.zip_longest(*lists.values(), fillvalue="nothing more")
    lines = dict(zip(lists, next(row for row in rows if len(set(row)) > 1), strict=True))
    return MismatchError(f"{problem}{listing(lines)}\n{fix}", outvoted(lines, next(iter(lines))))


def digest(array: Any) -> str:
    return hashlib.sha256(operands.wrap(array).read(None).view(BYTE)).hexdigest()[:16]


def _describe(name: str, array: Any) -> str:
    try:
        leaf = operands.wrap(array)
    except TypeError as error:
        raise TypeError(f"DistributedDataParallel cannot send {name}: {error}.") from None
    return f"{leaf.dtype.name}{list(leaf.shape)}"
