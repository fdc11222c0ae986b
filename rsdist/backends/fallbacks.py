"""Gives every backend every reduction: what its engine lacks is moved, and reduced in NumPy."""

from collections.abc import Sequence

import numpy as np

from rsdist.backends import kernels
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import BYTE, Buffer, Out, empty, even_sizes, recast, split
from rsdist.backends.call import Call
from rsdist.collectives.ops import ReduceOp


def reduce(
    backend: BaseBackend, call: Call, source: Buffer, op: ReduceOp, root: int | None, out: Out
) -> Buffer:
    """Reduces to the root, or with None to every rank."""
    if backend.reduces(source.dtype, op):
        if root is None:
            return backend.all_reduce(call, source, op, out)
        return backend.reduce(call, source, op, root, out)
    sizes = even_sizes(source.size, backend.size)
    mine = reduce_scatter(backend, call, split(source, sizes), op, None)
    out = empty(source.size, source.dtype) if out is None else out
    lengths = [size * source.itemsize for size in sizes]
    backend.all_gather(call, mine.view(BYTE), lengths, split(out.view(BYTE), lengths))
    return out


def reduce_scatter(
    backend: BaseBackend, call: Call, pieces: Sequence[Buffer], op: ReduceOp, out: Out
) -> Buffer:
    if backend.reduces(pieces[0].dtype, op):
        return backend.reduce_scatter(call, pieces, op, out)
    return exchange_and_reduce(backend, call, pieces, op, out)


def exchange_and_reduce(
    backend: BaseBackend, call: Call, pieces: Sequence[Buffer], op: ReduceOp, out: Out
) -> Buffer:
    """A `reduce_scatter` in which the engine only moves bytes."""
    dtype = pieces[0].dtype
    sizes = [[piece.nbytes for piece in pieces]] * backend.size
    raw = backend.all_to_all(call, [p.view(BYTE) for p in pieces], sizes, [None] * backend.size)
    out = empty(pieces[backend.rank].size, dtype) if out is None else out
    with np.errstate(all="ignore"):
        kernels.kernel(dtype, op)([recast(part, dtype) for part in raw], out)
    return out
