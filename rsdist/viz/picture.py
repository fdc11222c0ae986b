"""Shows what a collective does to an array."""

import dataclasses
import functools
import inspect
import io
import math
import os
import re
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from rsdist import collectives
from rsdist.training.replicas import simulate
from rsdist.viz import drawing
from rsdist.viz.origins import run_with_origins

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_RANKS = len(drawing.COLOURS)
_MAX_VALUES = 64
_NOT_DRAWN = ("combine", "cross_entropy", "dispatch", "rank", "size")
_NAMES = sorted(dict(inspect.getmembers(collectives, inspect.isfunction)).keys() - _NOT_DRAWN)
_DPI = 144


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Picture:
    """What each rank holds before and after a collective: an image in a notebook, else text.

    Attributes:
        title: The call.
        before: The input, with the ranks on the first axis.
        after: The result, likewise.
        origins: Bools in the shape of `after` with a last axis over the ranks: whether that value
            depends on that rank's input.
        figure: The matplotlib figure, which pyplot does not know of.
    """

    title: str
    before: np.ndarray
    after: np.ndarray
    origins: np.ndarray
    figure: "Figure"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the image in the format that the name ends with, such as .png, .svg or .pdf.

        Args:
            path: The file to write.

        Raises:
            ValueError: matplotlib does not know the format.
        """
        self.figure.savefig(path, dpi=_DPI)

    def __repr__(self) -> str:
        before, after = ([_text(row) for row in side] for side in (self.before, self.after))
        width = max(map(len, before))
        rows = enumerate(zip(before, after, strict=True))
        return "\n".join([self.title, *(f"rank {r}: {a:{width}} -> {b}" for r, (a, b) in rows)])

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from PIL import Image  # It comes with matplotlib.

        full, small = io.BytesIO(), io.BytesIO()
        self.figure.savefig(full, format="png", dpi=_DPI)
        # A palette makes the image, and so the saved notebook, several times smaller.
        Image.open(full).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(small, "png")
        return small.getvalue(), {"width": round(96 * self.figure.get_figwidth())}


def show(
    collective: Callable[..., Any] | str, x: Any, /, *, axis_name: Hashable = "ranks", **kwargs: Any
) -> Picture:
    """Runs a collective on simulated ranks, and draws what each holds before and after.

    A value that came from one rank has that rank's colour. One that combines several has a stripe
    for each. To find them, the collective is run again with each rank's data replaced in turn.

    Args:
        collective: One of rsdist's collectives or its name, or any `fn(x, axis_name)` or `fn(x)`
            that returns one array.
        x: One array, of which rank r holds `x[r]`. At most 16 ranks, each with at most 64 values
            before and after.
        axis_name: The name of the ranks' axis, for a function that has a name written into it.
        **kwargs: Passed on to `collective`. The `length` of `all_gather_ragged` and the `counts`
            of `all_to_all_ragged` list every rank's.

    Returns:
        The picture. A notebook displays it when it is a cell's last value, or given to `display`.

    Raises:
        ModuleNotFoundError: matplotlib is not installed.

    Examples:
        >>> rsdist.viz.show("shift", jnp.array([1, 2, 3])).after.tolist()
        [3, 1, 2]
    """
    function, before = _function(collective), _array(x)
    if function in (collectives.all_gather_ragged, collectives.all_to_all_ragged):
        mapped = _ragged(function, len(before), axis_name, dict(kwargs))
    else:
        mapped = simulate(_on_one_rank(function, axis_name, kwargs), axis_name)
    after, origins = run_with_origins(mapped, before)
    title = _title(function, kwargs)
    return Picture(title, before, after, origins, drawing.draw(title, before, after, origins))


def _function(collective: Any) -> Callable[..., Any]:
    if isinstance(collective, str):
        letters = re.sub(r"^rsdist\.|[\s_-]", "", collective.strip().lower())
        for name in _NAMES:
            if letters == name.replace("_", ""):
                return getattr(collectives, name)
    elif not callable(collective):
        raise TypeError(
            f"show needs a collective or its name first, not {type(collective).__name__}. "
            "Write show(rsdist.all_reduce, x)."
        )
    elif collective not in (collectives.rank, collectives.size):
        return collective
    raise ValueError(
        f"show: {getattr(collective, '__name__', collective)!r} is not a collective. "
        f"Pass a function of x, or one of {', '.join(_NAMES)}."
    )


def _array(x: Any) -> np.ndarray:
    advice = "Pass one array of numbers or bools, of which rank r holds x[r]."
    try:
        given = x if isinstance(x, jax.Array) else np.asarray(x)
    except ValueError as error:
        raise ValueError(f"show: the ranks' parts of x differ in shape. {advice}") from error
    if not (jnp.issubdtype(given.dtype, jnp.number) or given.dtype == bool):
        raise TypeError(f"show: x is a {type(x).__name__} of dtype {given.dtype}. {advice}")
    if not given.ndim or not given.size:
        raise ValueError(f"show: x has shape {given.shape}. {advice}")
    if len(given) > _MAX_RANKS:
        raise ValueError(
            f"show draws at most {_MAX_RANKS} ranks, but the first axis of x has {len(given)}. "
            "Pass a slice, such as x[:4]."
        )
    _check_fits("x", given.shape[1:])
    return np.asarray(jnp.asarray(given))


def _check_fits(what: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MAX_VALUES:
        raise ValueError(
            f"show draws at most {_MAX_VALUES} values on a rank, but {what} has shape {shape} "
            "there. Pass a smaller x."
        )


def _on_one_rank(
    function: Callable[..., Any], axis_name: Hashable, kwargs: dict[str, Any]
) -> Callable[[jax.Array], jax.Array]:
    signature = inspect.signature(function)
    if "axis_name" in signature.parameters:
        call = functools.partial(function, axis_name=axis_name, **kwargs)
    else:
        call = functools.partial(function, **kwargs)
    # The second argument may have any name. It is the axis if it has no value yet.
    second = list(inspect.signature(call).parameters.values())[1:2]
    axis = [axis_name for p in second if p.default is p.empty and p.kind < p.VAR_POSITIONAL]

    def run(x: jax.Array) -> jax.Array:
        try:
            result = call(x, *axis)
        except (NameError, ValueError) as error:
            if "unbound axis name" in str(error).lower():
                error.add_note(f"show names the axis {axis_name!r}. Pass axis_name= for another.")
            raise
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"show draws one array, but the function returned a {type(result).__name__}. "
                "Return the array that you want to see."
            )
        _check_fits("the result", np.shape(result))
        return jnp.asarray(result)

    return run


def _ragged(
    function: Callable[..., Any], ranks: int, axis_name: Hashable, kwargs: dict[str, Any]
) -> Callable[[jax.Array], jax.Array]:
    keyword, ndim = ("length", 1) if function is collectives.all_gather_ragged else ("counts", 2)
    sizes = kwargs.pop(keyword, None)
    if np.ndim(sizes) != ndim or len(sizes) != ranks:
        raise ValueError(
            f"show: {function.__name__} needs {keyword}=[...] with one entry for each of the "
            f"{ranks} ranks, not {keyword}={sizes}."
        )

    def values(x: jax.Array) -> jax.Array:
        own = jnp.asarray(sizes)[collectives.rank(axis_name)]
        return function(x, own, axis_name, **kwargs)[0]

    return simulate(_on_one_rank(values, axis_name, {}), axis_name)


def _title(function: Callable[..., Any], kwargs: dict[str, Any]) -> str:
    if isinstance(function, functools.partial):
        return _title(function.func, function.keywords | kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    arguments = (f"{key}={_argument(value)}" for key, value in kwargs.items())
    return f"{name}({', '.join(['x', *arguments])})"


def _argument(value: Any) -> str:
    if isinstance(value, collectives.ReduceOp):
        return repr(value.value)
    if isinstance(value, type):
        return value.__name__
    return repr(value.tolist() if isinstance(value, jax.Array | np.ndarray | np.generic) else value)


def _text(values: np.ndarray) -> str:
    return f"[{' '.join(map(_text, values))}]" if values.ndim else drawing.label(values)
