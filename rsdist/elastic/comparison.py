"""Finds where two copies of a state differ by more than rounding."""

import enum
import math
import pickle
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsdist.collectives.bits import is_key
from rsdist.elastic.pickling import is_kept
from rsdist.leaves import is_float, loaded

ADVICE = (
    "The survivors of a loss would lack a part of it. Keep the state whole and equal on every "
    "rank, or save it with Orbax and restore it in `train`: see 'Sharded state' in docs/elastic.md."
)
_COLUMNS = 1021
_SUMS = 64
_VALUES = int | float | complex | str | bytes | np.generic | np.ndarray | jax.Array | enum.Enum

Summary = Mapping[str, Sequence[Any]]
"""For each path: a text that must be equal, numbers that must be close, and how close."""


class Unpicklable(str):
    """What `walk` finds in an object that cannot be pickled: the reason."""


def is_plain_array(thing: Any) -> bool:
    is_plain = type(thing) in (np.ndarray, np.memmap)
    return is_plain and (jnp.issubdtype(thing.dtype, np.number) or thing.dtype == np.bool_)


def is_dense(tensor: Any) -> bool:
    """Whether a torch tensor's elements lie in its memory as they are."""
    is_special = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_meta
    return str(tensor.layout) == "torch.strided" and not is_special


def walk(state: Any, kept: Container[int] = (), root: str = "state") -> Iterator[tuple[str, Any]]:
    """Everything that a pickle of `state` holds, by its path.

    An object is entered only once, and not at all if `kept` has its id.
    """
    waiting, entered, tensor = [(root, state)], dict[int, Any](), loaded("torch", "Tensor")
    while waiting:
        yield (found := waiting.pop())
        path, thing = found
        is_value = thing is None or isinstance(thing, (_VALUES, tensor)) or id(thing) in kept
        # Python shares equal tuples as it likes.
        if not is_value and (isinstance(thing, tuple) or id(thing) not in entered):
            entered[id(thing)] = thing
            waiting += [(path + step, part) for step, part in _parts(thing)][::-1]


def checksum(arrays: Sequence[np.ndarray], start: int = 0) -> int:
    """Of every bit, at the speed of memory."""
    for array in arrays:
        if array.nbytes >= 8 * _COLUMNS:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            words, array = np.split(data, [len(data) - len(data) % (8 * _COLUMNS)])
            start = zlib.crc32(words.view(np.uint64).reshape(-1, _COLUMNS).sum(0), start)
        start = zlib.crc32(array.tobytes(), start)
    return zlib.crc32(repr([array.shape for array in arrays]).encode(), start)


def summarize(state: Any, kept: Container[int] = (), root: str = "state") -> Summary:
    """Slower than `checksum`, and needed only where that differs."""
    return {path: _summary(thing) for path, thing in walk(state, kept, root)}


def refuse_differences(summaries: Sequence[Summary], among: str = "ranks") -> None:
    first, absent = summaries[0], ("", (), 0)
    for index, summary in enumerate(summaries):
        for path in {**first, **summary}:
            (text, sums, slack), other = first.get(path, absent), summary.get(path, absent)
            if text != other[0] or not math.dist(sums, other[1]) <= slack:
                raise ValueError(f"commit: {path} differs between {among} 0 and {index}. {ADVICE}")


def _parts(thing: Any) -> list[tuple[str, Any]]:
    if isinstance(thing, dict):
        # A key may be an object, as the parameters are in the state of torch's optimizers.
        keys = [repr(x) if isinstance(x, int | str) else f"key {i}" for i, x in enumerate(thing)]
        pairs: Any = sorted(zip(keys, thing.values(), strict=True), key=lambda item: item[0])
        return [(f"[{key}]", value) for key, value in pairs]
    if isinstance(thing, list | tuple):
        names = [f".{name}" for name in getattr(thing, "_fields", ())]
        return [*zip(names or (f"[{i}]" for i in range(len(thing))), thing, strict=True)]
    if isinstance(thing, set | frozenset):
        return [(f"[{item!r}]", item) for item in thing if isinstance(item, int | str)]
    if is_kept(thing):
        return []
    try:
        reduced = thing.__reduce_ex__(4)
    except (TypeError, pickle.PicklingError) as error:
        return [("", Unpicklable(error))]
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if isinstance(reduced, str):
        return []
    fields = state if type(state) is tuple and len(state) == 2 else [state]  # Then with __slots__.
    parts = {"<arguments>": arguments, "<items>": [*(items or ()), *(pairs or ())]}
    for index, each in enumerate(fields):
        parts |= each if type(each) is dict else {f"<state {index}>": each}
    return sorted(((f".{name}", part) for name, part in parts.items()), key=lambda item: item[0])


def _summary(thing: Any) -> tuple[str, list[float], float]:
    eps = 0.0
    if isinstance(thing, loaded("torch", "Tensor")):
        if not is_dense(thing):
            return _summary(thing.dequantize() if thing.is_quantized else thing.to_dense().clone())
        if is_float(thing) and thing.element_size() < 4:
            eps, thing = float(jnp.finfo(jnp.bfloat16).eps), thing.float()
        thing = thing.numpy(force=True)
    if isinstance(thing, jax.Array):
        thing = np.asarray(jax.random.key_data(thing) if is_key(thing) else thing)
    if not (is_plain_array(thing) or isinstance(thing, float | complex | np.inexact)):
        if isinstance(thing, np.ndarray | np.generic):
            thing = thing.shape if thing.dtype.hasobject else thing.tolist()
        elif not isinstance(thing, _VALUES):
            thing = type(thing).__name__
        return f"crc {zlib.crc32(repr(thing).encode())}", [], 0
    if not is_float(array := np.asarray(thing)):
        return f"crc {checksum([array])}", [], 0
    numbers = np.array(array, complex if np.iscomplexobj(array) else float, order="C").reshape(-1)
    numbers = numbers.view(float)
    special = np.where(np.isfinite(numbers), 0, np.nan_to_num(numbers, nan=1, posinf=2, neginf=3))
    numbers[special != 0] = 0
    # With random signs, these sums of two arrays are about as far apart as the arrays are.
    numbers *= np.random.default_rng(0).integers(0, 2, len(numbers), np.int8) * 2 - 1
    sums = np.pad(numbers, (0, -len(numbers) % _SUMS)).reshape(-1, _SUMS).sum(0)[: len(numbers)]
    rounding = np.clip(4 * (eps or float(jnp.finfo(array.dtype).eps)), 1e-4, 1 / 32)
    text = f"{array.shape} {zlib.crc32(special.astype(np.uint8).data)}"
    return text, sums.tolist(), float(rounding * np.linalg.norm(numbers))
