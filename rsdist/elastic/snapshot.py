"""A copy of the training state on the host, which outlives JAX's world.

The state is pickled as one graph, so that what was one object stays one. Its arrays are kept beside
the pickle, and so are its classes and functions, which are not copied.
"""

import copyreg
import functools
import io
import pickle
import sys
import time
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from rsdist.elastic import comparison, pickling
from rsdist.elastic.comparison import ADVICE, is_plain_array, refuse_differences, walk
from rsdist.engine import Communicator, fixed_size, objects, operands
from rsdist.leaves import loaded
from rsdist.training.optimizer_states import ShardedState, SplitState

_REFUSED = {
    ShardedState: f"is a sharded optimizer's state. {ADVICE}",
    SplitState: "is the state of PowerSGD or DiLoCo, whose `own` differs between ranks. Commit its "
    "`shared`, and the mean of `own` over all ranks: see 'Resuming' in docs/slow-links.md.",
}


class _Array(NamedTuple):
    """Stands for an array: random `keys` of that implementation, or torch's memory on `device`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    keys: str | None = None
    device: str | None = None

    def restore(self, array: Any) -> Any:
        if self.device:
            return sys.modules["torch"].tensor(array, device=self.device).untyped_storage()
        return jax.random.wrap_key_data(array.copy(), impl=self.keys) if self.keys else array.copy()


class Snapshot:
    """The state that was last committed.

    Attributes:
        version: How many commits lie behind it; -1 until the ranks have agreed on a state.
        taken_at: When it was last current, by `time.monotonic`.
    """

    def __init__(self, state: Any) -> None:
        self.version, self._arrays = -2, list[np.ndarray]()
        # Every process of the program has its own functions and settings in these places.
        self._common = pickling.functions_of(state)
        self._kept = {id(thing): thing for thing in self._common.values()}
        self._first_shapes: dict[str, tuple[int, ...]] | None = None
        self.replace(state)
        arrays = (x for x in walk(state, self._kept) if isinstance(x[1], jax.Array | np.ndarray))
        self._first_shapes = {path: array.shape for path, array in arrays}

    def replace(self, state: Any, compare: bool = False) -> None:
        """Waits for `state`, and keeps it. After an error, the earlier state is unchanged.

        With `compare`, the copies on this rank's devices must be equal.
        """
        writer = _Writer(file := io.BytesIO(), state, self._kept, self._first_shapes, compare)
        writer.write()
        self._graph, self._beside = file.getvalue(), writer.beside
        # The earlier copy's memory is used again, since fresh pages cost more than copying.
        old, self._arrays = iter(self._arrays), []
        for source in writer.sources:
            array = next(old, None)
            if array is None or (array.shape, array.dtype) != (source.shape, source.dtype):
                array = np.empty(source.shape, source.dtype)
            np.copyto(array, source)
            self._arrays.append(array)
        self.version, self.taken_at = self.version + 1, time.monotonic()

    def checksum(self) -> int:
        """Of every bit. It may also differ between equal states, as by the order of a dict."""
        return comparison.checksum(self._arrays, zlib.crc32(self._graph))

    def summarize(self) -> comparison.Summary:
        return comparison.summarize(self.restore(), self._kept)

    def restore(self) -> Any:
        """A copy, with NumPy's arrays in place of JAX's. Typed random keys are JAX's again."""
        arrays = iter(self._arrays)
        beside = [x.restore(next(arrays)) if type(x) is _Array else x for x in self._beside]
        return pickling.loads(self._graph, dict(enumerate(beside)))

    def take_from(self, source: int, comm: Communicator) -> None:
        """All ranks call this. A failure on the way leaves this rank's state as it was."""
        is_source = comm.rank == source
        (outline,) = objects.broadcast(comm, [self._outline() if is_source else None], source)
        graph, beside, arrays = self._graph, self._beside, self._arrays
        if not is_source:
            graph, beside = pickling.loads(outline, self._common)
            arrays = [np.empty(x.shape, x.dtype) for x in beside if type(x) is _Array]
        fixed_size.broadcast(comm, [x.reshape(-1).view(np.uint8) for x in arrays], source, False)
        self._graph, self._beside, self._arrays = graph, beside, arrays

    def pack(self) -> tuple[Any, ...]:
        """What plain pickle can take to this program's next start, for `unpack`."""
        return self.version, self.taken_at, self._arrays, self._outline()

    def unpack(self, packed: tuple[Any, ...]) -> None:
        self.version, self.taken_at, self._arrays, outline = packed
        self._graph, self._beside = pickling.loads(outline, self._common)

    def _outline(self) -> bytes:
        return pickling.dumps((self._graph, self._beside), self._common)


class _Writer(pickle.Pickler):
    """Pickles a state. `beside` gets what is left out, and `sources` the values of its arrays."""

    def __init__(
        self, file: Any, state: Any, kept: dict[int, Any], first_shapes: Any, compare: bool
    ) -> None:
        self.beside, self.sources = list[Any](), list[np.ndarray]()
        self._state, self._first_shapes, self._compare = state, first_shapes, compare
        self._shapes = set(first_shapes.values()) if first_shapes else set()
        self._kept, self._kept_kinds = kept, set(map(type, kept.values()))
        # By id, each with its object, so that the id of a temporary one is not used again.
        self._known: dict[int, tuple[int, Any]] = {}
        self._tensor, self._storage = loaded("torch", "Tensor"), loaded("torch", "UntypedStorage")
        self._optimizer = loaded("torch.optim", "Optimizer")
        self.dispatch_table = copyreg.dispatch_table | dict.fromkeys(self._tensor, _reduce_tensor)
        # Pickle asks about every object, so each type of which none is left out is noted.
        self._ordinary: set[type] = {type(None)}
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def write(self) -> None:
        try:
            self.dump(self._state)
        except (TypeError, pickle.PicklingError):
            for path, why in walk(self._state, self._kept):
                if isinstance(why, comparison.Unpicklable):
                    raise TypeError(f"commit: {path}: {why}. Make it in `train`.") from None
            raise
        self._refuse_overlaps([x for _, x in self._known.values() if isinstance(x, np.ndarray)])

    def persistent_id(self, thing: Any) -> int | None:
        if type(thing) in self._ordinary:
            return None
        if known := self._known.get(id(thing)):
            return known[0]
        if isinstance(thing, jax.Array):
            # Not remembered: JAX's arrays are values, and one in two places comes back as two.
            return self._add_jax_array(thing)
        if why := _REFUSED.get(type(thing)):
            raise ValueError(f"commit: {self._path(thing)} {why}")
        if is_plain_array(thing):
            index = self._add(thing)
            if not thing.flags.writeable:
                return index
        elif isinstance(thing, self._storage):
            memory = self._tensor[0]().byte().to(thing.device).set_(thing).cpu()
            index = self._add(operands.torch_view(memory), device=str(thing.device))
        elif id(thing) in self._kept or pickling.is_kept(thing):
            index = len(self.beside)
            self.beside.append(thing)
        else:
            special = type(thing) in self._kept_kinds or isinstance(thing, np.ndarray)
            if not (special or pickling.may_keep_its_kind(thing)):
                self._ordinary.add(type(thing))
            return None
        self._known[id(thing)] = index, thing
        return index

    def reducer_override(self, thing: Any) -> Any:
        if not (isinstance(thing, self._optimizer) and hasattr(thing.step, "_wrapped_by_lr_sched")):
            return NotImplemented
        make, arguments, state, *_ = thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        state = state, getattr(thing, "_opt_called", False)
        return make, arguments, state, None, None, _set_scheduled

    def _add(self, array: Any, keys: str | None = None, device: str | None = None) -> int:
        self.sources.append(array)
        self.beside.append(_Array(array.shape, array.dtype, keys, device))
        return len(self.beside) - 1

    def _add_jax_array(self, given: jax.Array) -> int:
        if isinstance(given, jax.core.Tracer):
            raise TypeError("commit cannot run inside jit or a map. Call it on the step's result.")
        keys = None if isinstance(given.dtype, np.dtype) else str(jax.random.key_impl(given))
        leaf = jax.random.key_data(given) if keys else given
        if not _has_device_axis(leaf):
            if not leaf.is_fully_replicated:
                where = self._path(given)
                raise ValueError(f"commit: {where} is sharded, as {leaf.sharding}. {ADVICE}")
            return self._add(np.asarray(leaf.addressable_data(0)), keys=keys)
        first, shape = self._first_shapes, given.shape
        if first is None or (shape in self._shapes and first.get(self._path(given)) == shape):
            # The program gave `run` that axis, so `train` expects it.
            return self._add(np.asarray(leaf), keys=keys)
        count = len(leaf) if self._compare else 1
        rows = [np.asarray(leaf.addressable_data(i))[0, ...] for i in range(count)]
        if count > 1 and len({comparison.checksum([row]) for row in rows}) > 1:
            summaries = [comparison.summarize(row, (), self._path(given)) for row in rows]
            refuse_differences(summaries, "this rank's devices")
        return self._add(rows[0], keys=keys)

    def _refuse_overlaps(self, arrays: list[np.ndarray]) -> None:
        if all(array.base is None for array in arrays):
            return
        spans = sorted((np.lib.array_utils.byte_bounds(x), id(x), x) for x in arrays)
        for index, ((_, end), _, one) in enumerate(spans):
            while (index := index + 1) < len(spans) and spans[index][0][0] < end:
                if np.shares_memory(one, other := spans[index][2]):
                    raise ValueError(
                        f"commit: {self._path(one)} and {self._path(other)} share memory, and "
                        "would come back as two arrays. Keep one, and make the view in `train`; "
                        "or keep a copy."
                    )

    def _path(self, thing: Any) -> str:
        return self._paths.get(id(thing), "a part of the state")

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(thing): path for path, thing in reversed(list(walk(self._state, self._kept)))}


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own pickle of a tensor copies its memory, and so parts it from its views."""
    if not comparison.is_dense(tensor):
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    view = tensor.untyped_storage(), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _tensor, (view, tensor.dtype, tensor.requires_grad), vars(tensor) or None


def _tensor(view: tuple[Any, ...], dtype: Any, requires_grad: bool) -> Any:
    empty = sys.modules["torch"].empty(0, dtype=dtype, device=view[0].device)
    return empty.set_(*view).requires_grad_(requires_grad)


def _set_scheduled(optimizer: Any, state: tuple[Any, bool]) -> None:
    """A scheduler wraps its optimizer's `step`, and warns if a pickle has dropped the wrapper."""
    optimizer.__setstate__(state[0])
    optimizer._opt_called = state[1]
    scheduler = loaded("torch.optim.lr_scheduler", "LRScheduler")
    type("Idle", scheduler, {"step": lambda _: None})(optimizer)


def _has_device_axis(leaf: jax.Array) -> bool:
    """Whether its sharding gives each device a row, as that of `replicate` and `pmap` does."""
    sharding = leaf.sharding
    is_split = any(getattr(sharding, "spec", ())[:1]) and leaf.is_fully_addressable
    return (
        is_split and len(leaf) == sharding.num_devices and sharding.shard_shape(leaf.shape)[0] == 1
    )
