"""Which samples each process reads, and where it has got to."""

import copyreg
import dataclasses
import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import numpy.typing as npt

from rsdist import identity
from rsdist.data.arguments import STATE_VERSION, integer, read_state, size_of
from rsdist.data.permutation import Indices, Permutation

Mask = npt.NDArray[np.bool_]

# Indices computed at a time: enough to hide NumPy's overhead, few enough to stay in the cache.
_CHUNK = 1 << 15
# A loader that reads by position asks for the same order again and again.
_permutation = functools.lru_cache(maxsize=8)(Permutation)


@dataclasses.dataclass
class _Pass:
    """Progress of one walk through an epoch."""

    start: int = 0  # how much of the epoch's order all ranks together had read before it
    handed_out: int = 0
    unread: Iterator[int] = dataclasses.field(default_factory=lambda: iter(()))
    begun: bool = False
    finished: bool = False
    is_open: bool = False
    # The loop that was open when this one began, and how far it was then.
    outer: "tuple[_Pass, tuple[int, bool]] | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_open": False, "outer": None}

    @property
    def consumed(self) -> int:
        # Asking the list's iterator afterwards is much faster than counting each index.
        return self.handed_out - operator.length_hint(self.unread)

    @property
    def in_earnest(self) -> "_Pass":
        """This pass; or the loop around it, if this was only a look from within that."""
        if self.outer is None:
            return self
        outer, then = self.outer
        is_dropped = outer.is_open and not self.is_open and self.consumed < outer.consumed
        return outer.in_earnest if is_dropped or (outer.consumed, outer.finished) != then else self


class _Assignable(functools.cached_property[int]):
    """A property that is computed each time, until it is assigned."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.func(instance)


class _Distributed:
    """Lightning splits a sampler once more, unless it is an instance of torch's own class."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Not a base class, since torch is optional, and may be imported after the sampler is made.
        theirs: Any = getattr(sys.modules.get("torch.utils.data"), "DistributedSampler", object)
        ours: type = type(self)
        return ours if issubclass(ours, theirs) else _both(ours, theirs)

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg._reconstructor, (type(self), object, None), self.__getstate__()  # type: ignore[attr-defined]


@functools.cache
def _both(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


class DistributedSampler(_Distributed):
    """Yields this process's share of a data set's indices.

    Without shuffling the indices are those of torch's sampler of the same name. It can be the
    `sampler` of a torch `DataLoader`, and the source of a Grain `MapDataset`.

    Args:
        dataset: The number of samples, or anything with a length.
        num_replicas: The number of processes that share the data. Defaults to the world size.
        rank: This process's place among them. Defaults to its rank.
        shuffle: Whether to permute the samples, by an order that depends only on their number,
            `seed` and the epoch. It is not torch's order.
        seed: The same on all ranks. `None` means 0.
        drop_last: Make the shares equal by leaving out the last samples, not by padding.
        pad: Make the shares equal by repeating the first samples. Without it, each sample is
            visited once and the shares may differ in length.
        contiguous: Give each rank one block of the order, not every n-th entry.
        dataset_size: Another name for `dataset`.

    Raises:
        ValueError: A number is out of range, or the launcher's variables are malformed.
        TypeError: `dataset` has no length.

    Examples:
        >>> list(rsdist.DistributedSampler(5, num_replicas=2, rank=1, shuffle=False))
        [1, 3, 0]
    """

    # Released pickles lack these.
    _follows_world = False
    _loaded, _chosen_epoch = 0, None

    def __init__(
        self,
        dataset: int | Sized | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
        contiguous: bool = False,
        dataset_size: int | Sized | None = None,
    ) -> None:
        self._follows_world = num_replicas is None and rank is None
        if num_replicas is None:
            num_replicas = identity.current().world_size
        if rank is None:
            rank = identity.current().rank
        self.dataset_size = size_of(dataset, dataset_size)
        self._given_dataset = dataset_size if dataset is None else dataset
        self.num_replicas = integer("num_replicas", num_replicas, 1, 1 << 31)
        self.rank = integer("rank", rank, 0, self.num_replicas - 1)
        self.shuffle = bool(shuffle)
        self.seed = 0 if seed is None else integer("seed", seed)
        self.drop_last = bool(drop_last)
        self.pad = bool(pad)
        self.contiguous = bool(contiguous)
        self.epoch = 0
        self._pass = _Pass()
        self._warned = False

    # torch's attributes. A subclass may assign them, and older pickles lack them.
    @functools.cached_property
    def dataset(self) -> Any:
        """The data set, or the range of a size. A pickled sampler leaves it out."""
        given = self._given_dataset
        return given if isinstance(given, Sized) else range(self.dataset_size)

    @_Assignable
    def num_samples(self) -> int:
        """The number of this rank's indices in a whole epoch."""
        return self._length(0)

    @_Assignable
    def total_size(self) -> int:
        """The number of all ranks' indices in a whole epoch."""
        return self._own_total()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_given_dataset"}

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A position loaded for this epoch is kept.

        Args:
            epoch: The same number on all ranks.
        """
        epoch = integer("epoch", epoch)
        # `_loaded` outlasts a look through a loader that reads ahead to the end.
        self._pass = _Pass((self._loaded or self._start) if epoch == self.epoch else 0)
        self.epoch, self._chosen_epoch, self._loaded = epoch, epoch, 0

    def __len__(self) -> int:
        """The number of indices in the pass under way, or else in the next one."""
        start = self._start
        return self._length(start) if start else vars(self).get("num_samples", self._length(0))

    def __iter__(self) -> Iterator[int]:
        """Walks through the epoch, from a loaded position if there is one."""
        return _Loop.over(self, self._runs)

    def __getitem__(self, step: int) -> int:
        """One of the `len(self)` indices. This does not count as a pass."""
        step = range(len(self))[operator.index(step)]
        return int(self._reader(self._start)(step, step + 1)[0][0])

    def get_indices(self) -> list[int]:
        """The `len(self)` indices as a list. This does not count as a pass."""
        chunks = self._chunks(self._start, len(self), _CHUNK)
        return [index for indices, _ in chunks for index in indices.tolist()]

    def batches(self, batch_size: int) -> "Batches":
        """Walks through the epoch in batches of one shape, equally many on every rank.

        Args:
            batch_size: The size of this rank's batches.

        Returns:
            An iterator of `(indices, mask)`. The mask is false on padding, whose indices are
            still valid, so over all ranks no sample counts twice. It has a length, and can be
            read by position. Each loop over it starts anew; `next` keeps a position of its own.
        """
        return Batches(self, integer("batch_size", batch_size, 1))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position inside the epoch, as JSON data. One rank's state serves all ranks.

        Args:
            consumed: How many indices of this pass this rank has used. Defaults to the number
                handed out. Behind a loader that reads ahead, pass it, or save the state of
                torchdata's `StatefulDataLoader`. In a resumed pass, count from where it resumed.

        Returns:
            A dict for `load_state_dict`.
        """
        walk = self._pass.in_earnest
        consumed = walk.consumed if consumed is None else integer("consumed", consumed, 0)
        return self._state(walk.start, consumed)

    def _state(self, start: int, consumed: int) -> dict[str, Any]:
        position = start + min(consumed, self._share(start)) * self.num_replicas
        return {
            "version": STATE_VERSION,
            **self._order(),
            "num_replicas": self.num_replicas,
            "seed": self.seed,
            "epoch": self.epoch,
            # An epoch that more ranks finished may have had more padding than these can have.
            "position": min(position, self.dataset_size + self.num_replicas - 1),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the seed, epoch and position of a saved state; the next pass goes on from there.

        Args:
            state: What `state_dict` returned, on any rank of a world of any size.

        Raises:
            ValueError: The state is damaged or describes another order. The sampler is unchanged.
        """
        saved = read_state(state, self._order())
        if self.contiguous and saved["position"] and saved["num_replicas"] != self.num_replicas:
            raise ValueError(
                f"A contiguous sampler saved with num_replicas={saved['num_replicas']} cannot "
                f"resume inside an epoch with {self.num_replicas}: the blocks differ. Keep the "
                "number, or start the epoch again with set_epoch()."
            )
        self.seed, self.epoch = saved["seed"], saved["epoch"]
        self._pass, self._loaded = _Pass(saved["position"]), saved["position"]

    def __repr__(self) -> str:
        names = "dataset_size num_replicas rank shuffle seed drop_last pad contiguous epoch"
        fields = ", ".join(f"{name}={getattr(self, name)}" for name in names.split())
        return f"DistributedSampler({fields})"

    def _order(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("dataset_size", "shuffle", "contiguous")}

    @property
    def _start(self) -> int:
        walk = self._pass.in_earnest
        return 0 if walk.finished else walk.start

    def _own_total(self) -> int:
        size, count = self.dataset_size, self.num_replicas
        return size - size % count if self.drop_last else size + -size % count * self.pad

    @property
    def _assigned_total(self) -> int | None:
        """A subclass's `total_size`, to which the order is cut or padded, as in torch."""
        total = vars(self).get("total_size")
        return None if total is None or total == self._own_total() else total

    def _share(self, start: int) -> int:
        """The length of a pass from `start`, with the padding that makes it equal on all ranks."""
        if (total := self._assigned_total) is not None:
            return -(-max(total - start, 0) // self.num_replicas)
        left = max(self.dataset_size - start, 0)
        return left // self.num_replicas if self.drop_last else -(-left // self.num_replicas)

    def _positions(self, start: int) -> range:
        """This rank's places in the epoch's order. Those past the data's end are padding."""
        if self.contiguous:
            first, stride = self.rank * self._share(0) + start // self.num_replicas, 1
        else:
            first, stride = start + self.rank, self.num_replicas
        return range(first, first + self._share(start) * stride, stride)

    def _length(self, start: int) -> int:
        places = self._positions(start)
        if (stop := self._assigned_total) is None:
            stop = places.stop if self.pad else self.dataset_size
        return len(range(places.start, min(places.stop, stop), places.step))

    def _chunks(self, start: int, count: int, chunk: int) -> Iterator[tuple[Indices, Mask]]:
        """The first `count` indices of a pass with their mask, `chunk` at a time."""
        read = self._reader(start)
        for first in range(0, count, chunk):
            yield read(first, min(first + chunk, count))

    def _reader(self, start: int) -> Callable[[int, int], tuple[Indices, Mask]]:
        """Gives a run of this epoch's pass from `start`, whatever epoch is set later."""
        if identity.variable(identity.MEMBER_VARIABLE):
            self._refuse_another_world(least=1)
        if (said := vars(self).get("num_samples")) not in (None, self._length(0)):
            raise ValueError(
                f"num_samples is {said}, but total_size={self.total_size} gives rank {self.rank} "
                f"{self._length(0)} indices. Assign both, so that they agree."
            )
        places, size = self._positions(start), self.dataset_size
        length = self._length(start)
        order = _permutation(size, self.seed, self.epoch) if self.shuffle else None

        def read(first: int, stop: int) -> tuple[Indices, Mask]:
            steps = np.arange(first, stop, dtype=np.int64)
            positions = places.start + steps * places.step
            mask = (positions < size) & (steps < length)
            if positions[-1] >= size:
                positions %= size
            return (positions if order is None else order[positions]), mask

        return read

    def _refuse_another_world(self, least: int) -> None:
        if not self._follows_world or (now := identity.current()).world_size < least:
            return
        if (now.rank, now.world_size) != (self.rank, self.num_replicas):
            raise ValueError(
                f"This sampler is for rank {self.rank} of {self.num_replicas}, and the process is "
                f"now rank {now.rank} of {now.world_size}. Make it inside the training function, "
                "or Lightning's train_dataloader, and keep only its state_dict() between worlds."
            )

    def _walk(self, walk: _Pass, runs: Callable[[_Pass], Iterator[Any]]) -> Iterator[Any]:
        # This runs at the first index and not in iter(), which a DataLoader may call twice.
        self._refuse_another_world(least=2)
        before, is_resumed = self._pass.in_earnest, walk.begun
        if not is_resumed:
            if before.finished and self.shuffle and not self._warned:
                self._warned = True
                warnings.warn(
                    f"This pass repeats the shuffled order of epoch {self.epoch}. Call "
                    "sampler.set_epoch(epoch) before each pass.",
                    stacklevel=2,
                )
            walk.start, walk.begun, self._pass = self._start, True, walk
            walk.outer = (before, (before.consumed, before.finished)) if before.is_open else None
        try:
            walk.is_open = True
            yield from runs(walk)
        finally:
            walk.is_open = False
        # A rank with a short share has finished as much of the epoch as the others.
        walk.handed_out, walk.finished = self._share(walk.start), True
        if is_resumed:
            self._end_resumed(walk)

    def _end_resumed(self, walk: _Pass) -> None:
        """torchdata loads its state after `set_epoch`, which may have chosen the next epoch."""
        chosen = self._chosen_epoch
        if self._pass is walk and chosen is not None and chosen > self.epoch:
            self.set_epoch(chosen)

    def _runs(self, walk: _Pass) -> Iterator[Iterator[int]]:
        for indices, _ in self._chunks(walk.start, self._length(walk.start), _CHUNK):
            walk.handed_out += len(indices)
            walk.unread = iter(indices.tolist())
            yield walk.unread

    def _batches(self, batch_size: int, walk: _Pass) -> Iterator[list[tuple[Indices, Mask]]]:
        count = -(-self._share(walk.start) // batch_size) * batch_size
        chunk = max(_CHUNK // batch_size, 1) * batch_size
        for indices, mask in self._chunks(walk.start, count, chunk):
            for first in range(0, len(indices), batch_size):
                walk.handed_out += batch_size
                yield [(indices[first : first + batch_size], mask[first : first + batch_size])]


class _Loop(itertools.chain[Any]):
    """One loop's iterator. torchdata's `StatefulDataLoader` saves it for each batch."""

    sampler: DistributedSampler
    walk: _Pass

    @classmethod
    def over(cls, sampler: DistributedSampler, runs: Callable[[_Pass], Iterator[Any]]) -> "_Loop":
        loop: Any = cls.from_iterable(sampler._walk(walk := _Pass(), runs))
        loop.sampler, loop.walk = sampler, walk
        return loop

    def state_dict(self) -> dict[str, Any]:
        sampler, walk = self.sampler, self.walk
        state = sampler._state(walk.start if walk.begun else sampler._start, walk.consumed)
        return {**state, "finished": walk.finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sampler, walk = self.sampler, self.walk
        sampler.load_state_dict(state)
        walk.start, walk.begun, walk.finished = sampler._start, True, bool(state["finished"])
        sampler._pass, sampler._loaded = walk, 0
        if walk.finished:
            sampler._end_resumed(walk)


class Batches(_Distributed):
    """What `DistributedSampler.batches` returns."""

    def __init__(self, sampler: DistributedSampler, batch_size: int) -> None:
        self._sampler, self._batch_size = sampler, batch_size
        self._own: _Loop | None = None

    def set_epoch(self, epoch: int) -> None:
        """The sampler's, for a framework that calls it on a loader's `sampler`."""
        self._sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return -(-self._sampler._share(self._sampler._start) // self._batch_size)

    def __getitem__(self, step: int) -> tuple[Indices, Mask]:
        first = range(len(self))[operator.index(step)] * self._batch_size
        return self._sampler._reader(self._sampler._start)(first, first + self._batch_size)

    def __iter__(self) -> _Loop:
        if self._own and self._own.walk.finished:
            self._own = None
        return _Loop.over(
            self._sampler, functools.partial(self._sampler._batches, self._batch_size)
        )

    def __next__(self) -> tuple[Indices, Mask]:
        if self._own is None or not self._sampler._pass.begun:  # Then an epoch was set or loaded.
            self._own = iter(self)
        return next(self._own)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._sampler, self._batch_size)

    def __repr__(self) -> str:
        return f"{self._sampler!r}.batches({self._batch_size})"
