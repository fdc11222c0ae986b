"""What several operations share."""

import functools
from typing import Any

import numpy as np

from rsdist.backends.call import Call
from rsdist.collectives.arguments import check_rank
from rsdist.collectives.buckets import fill_buckets
from rsdist.engine.communicator import Communicator
from rsdist.engine.packed_tree import PackedTree, Signature, byte_sizes, describe

# Joining arrays costs a copy, which only small ones repay.
LARGE_ARRAY = 1 << 18
BUCKET = 1 << 24

_INTEGERS, _LISTS = (int, np.integer), (list, tuple)


@functools.lru_cache(1024)
def call_for(name: str, signature: Signature = (), *settings: str) -> Call:
    return Call(name, settings, describe(signature))


@functools.lru_cache(1024)
def uneven_call_for(name: str, arrays: tuple[str, ...], *settings: str) -> Call:
    """For arrays that `without_shapes` has described."""
    return Call(name, settings, arrays)


@functools.lru_cache(256)
def buckets(signature: Signature, large: int = LARGE_ARRAY, limit: int = BUCKET) -> list[list[int]]:
    """Which arrays travel together: small ones of one dtype, up to `limit` bytes."""
    pairs = zip(signature, byte_sizes(signature), strict=True)
    return fill_buckets(((dtype if n < large else None, n) for (_, dtype, _), n in pairs), limit)


def rank_number(rank: Any, what: str) -> int:
    """`what` names the argument."""
    if not isinstance(rank, _INTEGERS):
        raise TypeError(f"{what} must be a rank, which is an int, not {rank!r}.")
    return int(rank)


def checked_rank(size: int, rank: Any, what: str) -> int:
    """`rank` as one of a group's `size` ranks."""
    if type(rank) is int and 0 <= rank < size:
        return rank
    return check_rank(what, rank_number(rank, what), size)


def one_each(comm: Communicator, trees: Any, what: str) -> list[PackedTree]:
    """A list argument with an entry for each rank."""
    if not isinstance(trees, _LISTS) or len(trees) != comm.size:
        found = f"has {len(trees)}" if isinstance(trees, _LISTS) else f"is {type(trees).__name__}"
        raise ValueError(f"{what} must be a list of {comm.size}, one for each rank, but {found}.")
    return [PackedTree(tree, f"{what}[{rank}]") for rank, tree in enumerate(trees)]


def optional(tree: Any, what: str) -> PackedTree | None:
    return None if tree is None else PackedTree(tree, what)


@functools.lru_cache(1024)
def without_shapes(signature: Signature, keep_from: int | None = None) -> tuple[str, ...]:
    """Describes arrays whose sizes may differ: in every axis, or in those before `keep_from`."""
    return tuple(
        f"{path}{path and ': '}{dtype}{'' if keep_from is None else ['n', *shape[keep_from:]]}"
        for path, dtype, shape in signature
    )


def check_sizes(output: PackedTree, input: PackedTree, ratio: tuple[int, int], what: str) -> None:
    """Each output array must hold `ratio` times the elements of its input, of the same dtype."""
    more, fewer = ratio
    if len(output.leaves) != len(input.leaves) or any(
        out.dtype != leaf.dtype or out.size * fewer != leaf.size * more
        for out, leaf in zip(output.leaves, input.leaves, strict=True)
    ):
        share = f"{more} times" if fewer == 1 else f"1/{fewer} of"
        raise ValueError(
            f"{what}: the output is {describe(output.signature)} and the input "
            f"{describe(input.signature)}. The output needs the input's dtype and {share} "
            "its elements; or pass None."
        )
