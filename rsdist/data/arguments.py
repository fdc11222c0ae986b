"""Checks of what a sampler is given: its arguments and saved states."""

import operator
import warnings
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

STATE_VERSION = 1
# Positions are int64 and run past the size by the padding.
LARGEST_COUNT = 1 << 62
_MOST_COLUMNS = 8


def integer(name: str, value: Any, lowest: int | None = None, highest: int = LARGEST_COUNT) -> int:
    """`value` as a Python int; the range is checked if `lowest` is given."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r:.80}.") from None
    if lowest is not None and not lowest <= number <= highest:
        raise ValueError(f"{name} must be between {lowest} and {highest}, not {number}.")
    return number


def size_of(dataset: Any, dataset_size: Any) -> int:
    if (dataset is None) == (dataset_size is None):
        raise TypeError("Pass exactly one of dataset and dataset_size.")
    given = dataset_size if dataset is None else dataset
    if isinstance(given, str | bytes):
        raise TypeError(f"dataset is the text {given!r:.80}. Pass the data or its size as an int.")
    if _holds_columns(given):
        warnings.warn(
            f"dataset is a {type(given).__name__} of {len(given)} arrays, so it counts as "
            f"{len(given)} samples. To sample their rows, pass one of the arrays.",
            stacklevel=3,
        )
    if isinstance(given, Sized) and getattr(given, "ndim", None) != 0:
        given = len(given)
    return integer("dataset, unless it has a length,", given, 0)


def _holds_columns(dataset: Any) -> bool:
    """Whether this looks like `(x, y)`: a few arrays, all with the same larger number of rows."""
    if type(dataset) not in (tuple, dict) or len(dataset) > _MOST_COLUMNS:
        return False
    parts = dataset.values() if isinstance(dataset, dict) else dataset
    rows = {tuple(getattr(part, "shape", ()))[:1] for part in parts}
    return len(rows) == 1 and rows.pop() > (len(dataset),)


def read_state(state: Any, must_equal: Mapping[str, Any]) -> dict[str, int]:
    """The numbers in a saved state, once it is known to describe the same order."""
    if not isinstance(state, Mapping) or "version" not in state:
        error = ValueError if isinstance(state, Mapping) else TypeError
        raise error(f"Expected the dict that the sampler's state_dict() gave, not {state!r:.80}.")
    if _scalar("version", state["version"]) != STATE_VERSION:
        raise ValueError(
            f"The sampler state has format version {state['version']!r}; this release of "
            f"rsdist reads version {STATE_VERSION}. Upgrade rsdist if a later release wrote it."
        )
    lowest = {"seed": None, "epoch": None, "position": 0, "num_replicas": 1}
    if missing := [name for name in (*must_equal, *lowest) if name not in state]:
        raise ValueError(f"The sampler state lacks {', '.join(missing)}; it is damaged.")
    state = {name: _scalar(name, state[name]) for name in (*must_equal, *lowest)}
    for name, value in must_equal.items():
        if state[name] != value:
            raise ValueError(
                f"The state was saved with {name}={state[name]!r}, and this sampler has "
                f"{name}={value!r}, so the position means nothing here. Build the sampler as "
                "before, or start the epoch again with set_epoch()."
            )
    saved = {name: integer(f"The state's {name}", state[name], low) for name, low in lowest.items()}
    if saved["position"] >= must_equal["dataset_size"] + saved["num_replicas"]:
        raise ValueError(
            f"The sampler state has position {saved['position']}, past the end of its "
            f"{must_equal['dataset_size']} samples; it is damaged."
        )
    return saved


def _scalar(name: str, value: Any) -> Any:
    """A saved number, which a checkpoint library may have made a float or an array of copies."""
    array = np.asarray(value)
    if not array.size or (array != array.flat[0]).any():
        raise ValueError(
            f"The sampler state has {name}={value!r:.80}, where one number is needed. Save the "
            "state of one rank."
        )
    number = array.item(0)
    if not (np.issubdtype(array.dtype, np.floating) and float(number).is_integer()):
        return number
    if abs(number) >= 2 ** (np.finfo(array.dtype).nmant + 1):
        raise ValueError(
            f"The sampler state has {name}={number} as {array.dtype}, which may have rounded it. "
            "Save the state as integers or as JSON."
        )
    return int(number)
