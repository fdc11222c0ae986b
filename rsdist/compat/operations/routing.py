"""all_gather, gather, scatter and all_to_all: lists of arrays, whose shapes may differ.

The ranks first tell each other what they send and what they expect, so all reach one verdict.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rsdist.backends.base import Backend
from rsdist.backends.buffers import NOTHING, Buffer, Out, empty
from rsdist.backends.call import Call, mismatch
from rsdist.compat.communicator import Communicator
from rsdist.compat.operations.common import (
    checked_rank,
    one_each,
    optional,
    uneven_call_for,
    without_shapes,
)
from rsdist.compat.parcel import Layout, Parcel, byte_sizes, summarize

Parcels = Sequence[Parcel | None]

_ON_PICKLES = {"all_gather_object", "gather_object", "scatter_object_list"}


def all_gather(
    comm: Communicator, outputs: Any, tensor: Any, async_op: bool, what: str = "all_gather"
) -> Any:
    source = Parcel(tensor, f"{what}: tensor")
    targets = _targets(comm, outputs, f"{what}: tensor_list")
    call = uneven_call_for(what, without_shapes(source.layout))

    def task(backend: Backend) -> Any:
        agreement = _agree_on_gathering(backend.meet(call, (source.layout, _layouts(targets))))
        if agreement is None:
            raise mismatch(comm.peers, call, _remark([source], targets))
        layouts, sizes = agreement
        arrived = backend.all_gather(
            call, source.pack(backend.platform), sizes, _outs(call, targets, sizes)
        )
        return _fill(outputs, _unpack(arrived, layouts, targets, lambda: source))

    return comm.run(what, task, async_op)


def gather(
    comm: Communicator, tensor: Any, outputs: Any, root: Any, async_op: bool, what: str = "gather"
) -> Any:
    root, source = checked_rank(comm, root, f"{what}: the root"), Parcel(tensor, f"{what}: tensor")
    is_root = comm.rank == root
    targets = _targets(comm, outputs if is_root else None, f"{what}: gather_list")
    call = uneven_call_for(what, without_shapes(source.layout), f"root={comm.peers.members[root]}")
    sources = [source if rank == root else None for rank in range(comm.size)]

    def task(backend: Backend) -> Any:
        arrived, layouts, _ = _route(backend, call, sources, targets)
        return (
            _fill(outputs, _unpack(arrived, layouts, targets, lambda: source)) if is_root else None
        )

    return comm.run(what, task, async_op)


def scatter(
    comm: Communicator, output: Any, inputs: Any, root: Any, async_op: bool, what: str = "scatter"
) -> Any:
    root = checked_rank(comm, root, f"{what}: the root")
    target = optional(output, f"{what}: tensor")
    sources: Parcels = [None] * comm.size
    outlines = None
    if comm.rank == root:
        sources = pieces = one_each(comm, inputs, f"{what}: the root's scatter_list")
        outlines = tuple(piece.outline() for piece in pieces)
    call = uneven_call_for(what, (), f"root={comm.peers.members[root]}")
    targets = [target if rank == root else None for rank in range(comm.size)]

    def task(backend: Backend) -> Any:
        arrived, layouts, extras = _route(backend, call, sources, targets, outlines)

        def model() -> Parcel:
            return sources[root] or Parcel.from_outline(extras[root][comm.rank], f"{what}: tensor")

        return _unpack([arrived[root]], [layouts[root]], [target], model)[0]

    return comm.run(what, task, async_op)


def all_to_all(comm: Communicator, outputs: Any, inputs: Any, async_op: bool) -> Any:
    sources = one_each(comm, inputs, "all_to_all: input_tensor_list")
    targets = _targets(comm, outputs, "all_to_all: output_tensor_list")
    kinds = {without_shapes(source.layout) for source in sources}
    if len(kinds) > 1:
        raise ValueError(
            "all_to_all: the entries of input_tensor_list differ in dtype or structure."
        )
    call = uneven_call_for("all_to_all", kinds.pop())

    def task(backend: Backend) -> Any:
        arrived, layouts, _ = _route(backend, call, sources, targets)
        return _fill(outputs, _unpack(arrived, layouts, targets, lambda: sources[comm.rank]))

    return comm.run("all_to_all", task, async_op)


def _route(
    backend: Backend, call: Call, sources: Parcels, targets: Parcels, extra: Any = None
) -> tuple[list[Buffer], Sequence[Layout], Sequence[Any]]:
    """Sends `sources[r]` to each rank r. Returns what came, its layouts, and every `extra`."""
    pieces = [source.pack(backend.platform) if source else NOTHING for source in sources]
    notes = backend.meet(call, (_layouts(sources), _layouts(targets), extra))
    if (agreement := _agree_on_routes(notes)) is None:
        raise mismatch(backend.peers, call, _remark(sources, targets))
    arriving, sizes, extras = agreement
    outs = _outs(call, targets, (row[backend.peers.rank] for row in sizes))
    arrived = backend.all_to_all(call, pieces, sizes, outs)
    return arrived, arriving[backend.peers.rank], extras


@functools.lru_cache(256)
def _agree_on_gathering(notes: Any) -> tuple[Sequence[Layout], list[int]] | None:
    """Each rank's layout and bytes; None if some rank expects others."""
    layouts, wishes = zip(*notes, strict=True)
    if not all(_fits(layouts, wish) for wish in wishes):
        return None
    return layouts, [_length(layout) for layout in layouts]


@functools.lru_cache(256)
def _agree_on_routes(notes: Any) -> tuple[list[Any], list[list[int]], Sequence[Any]] | None:
    """What reaches each rank, the bytes between each pair, and the extras; None on a misfit."""
    offers, wishes, extras = zip(*notes, strict=True)
    arriving = list(zip(*offers, strict=True))
    if not all(map(_fits, arriving, wishes)):
        return None
    return arriving, [[_length(layout) for layout in row] for row in offers], extras


def _targets(comm: Communicator, outputs: Any, what: str) -> Parcels:
    """None, an empty list and a list of None all ask for new arrays."""
    if outputs is None or (isinstance(outputs, list) and all(tree is None for tree in outputs)):
        return [None] * comm.size
    return one_each(comm, outputs, what)


def _layouts(parcels: Parcels) -> tuple[Layout | None, ...]:
    return tuple([parcel.layout if parcel else None for parcel in parcels])


def _fits(layouts: Sequence[Layout], wishes: Sequence[Layout | None]) -> bool:
    return all(wish in (None, layout) for layout, wish in zip(layouts, wishes, strict=True))


def _length(layout: Layout | None) -> int:
    return sum(byte_sizes(layout)) if layout else 0


def _outs(call: Call, targets: Parcels, sizes: Iterable[int]) -> list[Out]:
    if call.name in _ON_PICKLES:
        # Cutting them apart on a device would compile anew for every size.
        return [empty(size) for size in sizes]
    return [target.storage if target else None for target in targets]


def _unpack(
    arrived: Sequence[Buffer],
    layouts: Sequence[Layout],
    targets: Parcels,
    model: Callable[[], Parcel],
) -> list[Any]:
    return [
        target.unpack(packed) if target else model().unpack_like(packed, layout)
        for packed, layout, target in zip(arrived, layouts, targets, strict=True)
    ]


def _fill(outputs: Any, results: list[Any]) -> list[Any]:
    """A list is mutable even where its arrays are not."""
    if not isinstance(outputs, list):
        return results
    outputs[:] = results
    return outputs


def _remark(sources: Parcels, targets: Parcels) -> str:
    sent, expected = (
        ", ".join(summarize(parcel.layout) for parcel in parcels if parcel)
        for parcels in (sources, targets)
    )
    return f" sends {sent or 'nothing'}" + (f" and expects {expected}" if expected else "")
