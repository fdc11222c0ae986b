"""Fixed-size collectives: barrier, broadcast, and those that cut or join one array."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import BYTE, Buffer, Out, empty, join, recast, split
from rsdist.backends.call import call_for, mismatch
from rsdist.engine.communicator import Communicator
from rsdist.engine.operations.common import (
    apart,
    buckets,
    by_bucket,
    check_sizes,
    checked_rank,
    to_gather,
)
from rsdist.engine.packed_tree import PackedTree, byte_sizes, describe, optional, summarize


def barrier(comm: Communicator, async_op: bool, timeout: float | None = None) -> Any:
    if not (async_op or timeout) and comm.repeat("barrier", None, None, None):
        return None

    def task(backend: BaseBackend) -> None:
        backend.handshake()

    repeatable = None if timeout else (None, None, None)
    return comm.run(call_for("barrier", timeout=timeout or None), task, async_op, (), repeatable)


def broadcast(
    comm: Communicator, tensor: Any, root: Any, async_op: bool, bucket_bytes: int | None = None
) -> Any:
    if not (async_op or bucket_bytes) and comm.repeat("broadcast", root, tensor, tensor):
        return tensor
    root = checked_rank(comm.size, root, "broadcast: root")
    arrays = PackedTree(tensor, "broadcast: tensor")
    settings = [f"root={comm.peers.members[root]}"]
    if bucket_bytes is None:
        groups = buckets(arrays.signature)
    else:
        groups = buckets(arrays.signature, bucket_bytes, bucket_bytes)
        settings.append(f"buffer_size={bucket_bytes}")
    call = call_for("broadcast", describe(arrays.signature), *settings)

    def step(backend: BaseBackend, bucket: list[int]) -> list[Any]:
        leaves = [arrays.leaves[index] for index in bucket]
        sizes, dtype = [leaf.size for leaf in leaves], leaves[0].dtype
        length = sum(sizes) * dtype.itemsize
        if root == comm.rank:
            source = join([recast(leaf.read(backend.platform), BYTE) for leaf in leaves])
            backend.broadcast(source, length, root, None)
        elif len(leaves) == 1 and (storage := leaves[0].storage) is not None:
            backend.broadcast(None, length, root, storage.view(BYTE))
        else:
            flats = split(recast(backend.broadcast(None, length, root, None), dtype), sizes)
            return [leaf.write(flat) for leaf, flat in zip(leaves, flats, strict=True)]
        return [leaf.value for leaf in leaves]

    def task(backend: BaseBackend) -> Any:
        results = by_bucket(backend, groups, partial(step, backend))
        return tensor if root == comm.rank else arrays.structure.unflatten(results)

    repeatable = None if bucket_bytes else (root, tensor, tensor)
    return comm.run(call, task, async_op, [arrays], repeatable)


def all_gather_single(comm: Communicator, output: Any, input: Any, async_op: bool) -> Any:
    what, count = "all_gather_single", comm.size
    if not async_op and comm.repeat(what, None, input, output):
        return output
    source, target = PackedTree(input, f"{what}: input"), optional(output, f"{what}: output")
    source.refuse_sparse(f"{what}: input")
    if target:
        check_sizes(target, source, (count, 1), what)
    lengths = [byte_sizes(source.signature)] * count
    rows = [count * math.prod(leaf.shape[:1]) for leaf in source.leaves]

    def task(backend: BaseBackend) -> Any:
        def move(outs: Sequence[Out]) -> list[Buffer]:
            mine = source.pack(backend.platform)
            mine = to_gather(mine, outs, comm.rank) if target else mine
            return backend.all_gather(mine, [mine.size] * count, outs)

        return _concatenate(backend, move, lengths, source, target, rows)

    call = call_for(what, describe(source.signature))
    return comm.run(call, task, async_op, [source], (None, input, output))


def all_to_all_single(
    comm: Communicator, output: Any, input: Any, output_rows: Any, input_rows: Any, async_op: bool
) -> Any:
    what, me = "all_to_all_single", comm.rank
    is_even = (output_rows is None or not len(output_rows)) and (
        input_rows is None or not len(input_rows)
    )
    if is_even and not async_op and comm.repeat(what, None, input, output):
        return output
    source, target = PackedTree(input, f"{what}: input"), optional(output, f"{what}: output")
    source.refuse_sparse(f"{what}: input")
    sent = _rows(comm, source, input_rows, f"{what}: input")
    expected = _rows(comm, target, output_rows, f"{what}: output")
    kinds = describe(source.signature, known_from=1)
    if target and describe(target.signature, known_from=1) != kinds:
        raise ValueError(
            f"{what}: the output {summarize(target.signature)} may differ from the input "
            f"{summarize(source.signature)} only in the length of the first axis."
        )
    call = call_for(what, kinds)
    widths = [math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in source.leaves]

    def task(backend: BaseBackend) -> Any:
        flats = [recast(leaf.read(backend.platform), BYTE) for leaf in source.leaves]
        pieces = _transposed(flats, [[count * width for count in sent] for width in widths])
        rows, wishes = zip(*backend.handshake((sent, expected)), strict=True)
        arriving = list(zip(*rows, strict=True))
        if any(wish not in (None, column) for wish, column in zip(wishes, arriving, strict=True)):
            raise mismatch(comm.peers, call, f" sends {sent} rows and expects {expected or 'any'}")
        pieces = apart(pieces, [target.storage if target else None])
        move = partial(backend.all_to_all, pieces, [[n * sum(widths) for n in row] for row in rows])
        lengths = [[count * width for width in widths] for count in arriving[me]]
        totals = [sum(arriving[me])] * len(widths)
        return _concatenate(backend, move, lengths, source, target, totals)

    return comm.run(call, task, async_op, [source], (None, input, output) if is_even else None)


def _transposed(buffers: Sequence[Buffer], lengths: Sequence[Sequence[int]]) -> list[Buffer]:
    """Cuts each buffer into its `lengths`, and joins the first parts, the second, and so on."""
    return [join(parts) for parts in zip(*map(split, buffers, lengths), strict=True)]


def _concatenate(
    backend: BaseBackend,
    move: Callable[[Sequence[Out]], list[Buffer]],
    lengths: Sequence[Sequence[int]],
    source: PackedTree,
    target: PackedTree | None,
    rows: list[int],
) -> Any:
    """Joins what `move` brings: `lengths[r][i]` bytes from rank r, for `rows[i]` rows of array i.

    A single array on the host is filled directly.
    """
    sizes, packed = [sum(row) for row in lengths], target.storage if target else None
    if packed is None and len(source.leaves) == 1 and not backend.platform:
        packed = empty(sum(sizes))
    if packed is None:
        packed = join(_transposed(move([None] * len(sizes)), lengths))
    else:
        move(split(packed, sizes))
    if target:
        return target.unpack(packed)
    entries = zip(source.signature, rows, strict=True)
    return source.unpack_like(packed, tuple((at, x, (n, *old[1:])) for (at, x, old), n in entries))


def _rows(comm: Communicator, arrays: PackedTree | None, given: Any, what: str) -> Any:
    """How many rows go to, or come from, each rank; None if neither argument says."""
    rows = None if given is None or not len(given) else tuple(map(int, given))
    if rows and (len(rows) != comm.size or min(rows) < 0):
        raise ValueError(f"{what}_split_sizes must be {comm.size} counts of rows, not {rows}.")
    if arrays is None:
        return rows
    lengths = {leaf.shape[0] if leaf.shape else None for leaf in arrays.leaves}
    if len(lengths) != 1 or (length := lengths.pop()) is None:
        raise ValueError(f"{what} {summarize(arrays.signature)} needs a first axis of one length.")
    rows = rows or (length // comm.size,) * comm.size
    if sum(rows) != length:
        raise ValueError(
            f"{what} has {length} rows, which do not split into {rows}. "
            "Pass split sizes that add up to them."
        )
    return rows
