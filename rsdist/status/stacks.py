"""A thread's Python stack, and its place in the user's code. Neither holds a variable's value."""

import functools
import gc
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import attrgetter, call
from pathlib import PurePath
from types import CodeType, FrameType
from typing import IO, Any, NamedTuple

Position = tuple[CodeType, int | None, int]
"""A frame's code, its line, and the offset of its instruction."""

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
JAX = re.compile(r"/jax/_src/|-packages/jax/")

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_PYTHON = re.compile(r"^<frozen |/lib(64)?/python3\.\d+t?/(?!\w+-packages/)")
_FRAMES_IN_A_PLACE = 3


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line} in {self.function}")


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def look() -> dict[int | None, list[Position]]:
    """The calls of every thread, the innermost first. Without a GIL they cannot be read safely."""
    found: dict[int | None, list[Position]] = {}
    collects: list[bool] = []
    try:
        if getattr(sys, "_is_gil_enabled", lambda: True)():
            list(_steps_of_a_look(found, collects))
    finally:
        if collects == [True]:  # A step has raised.
            gc.enable()
    return found


def _steps_of_a_look(
    found: dict[int | None, list[Position]], collects: list[bool]
) -> Iterator[Any]:
    """None runs Python code, so one call takes them all, and no other thread runs in between.

    So no frame is held while its function returns, which would keep its files open. And no thread
    sees the pause of the collector, which Python 3.11 could start while it makes a frame object:
    that can deadlock, or crash if the frame returns meanwhile.
    """
    frames: dict[int, FrameType] = {}
    innermost = zip(chain.from_iterable(map(dict.values, [frames])))
    callers = map(accumulate, map(chain, innermost, repeat(repeat("f_back"))), repeat(getattr))
    position = attrgetter("f_code", "f_lineno", "f_lasti")
    stacks = map(list, map(map, repeat(position), map(takewhile, repeat(bool), callers)))
    return chain(
        map(collects.append, map(call, [gc.isenabled] * (sys.version_info < (3, 12)))),
        map(call, compress([gc.disable], collects)),
        map(frames.update, map(call, [sys._current_frames])),
        map(found.update, [zip(chain.from_iterable([frames]), stacks, strict=True)]),
        map(call, compress([gc.enable], collects)),
        map(call, [frames.clear, collects.clear]),
    )


def frames(calls: Sequence[Position]) -> list[Frame]:
    """A thread's stack, the outermost call first."""
    return [Frame(code.co_filename, line or 0, code.co_name) for code, line, _ in reversed(calls)]


def await_dump(file: IO[str], seconds: float = 1.0) -> dict[int, list[Frame]]:
    """The stack of each thread that `faulthandler` is writing. The main thread comes last."""
    text, end = "", time.monotonic() + seconds
    while ((more := file.read()) or not text) and time.monotonic() < end:
        text += more
        time.sleep(0.05)
    blocks = re.findall(r"hread (0x\w+) .*\n((?:  .*\n)*)", text)
    frame = re.compile(r'  File "(.*)", line (\d+) in (.*)')
    return {
        int(thread, 16): [Frame(file, int(n), name) for file, n, name in frame.findall(lines)][::-1]
        for thread, lines in blocks
    }


@functools.lru_cache(4096)
def _ownership(file: str) -> int:
    """0 for Python, JAX and rsdist; 1 for other installed packages; 2 for the rest."""
    if file.startswith(PACKAGE) or JAX.search(file) or _PYTHON.search(file):
        return 0
    return 1 if _INSTALLED.search(file) else 2


def split(stack: Sequence[Frame]) -> tuple[list[Frame], list[Frame]]:
    """The user's frames, and the libraries' that the last of them has called.

    Where all of a program is installed, every package but JAX and rsdist counts as the user's.
    """
    owners = [_ownership(frame.file) for frame in stack]
    best = max(owners, default=0)
    own = [index for index, owner in enumerate(owners) if owner == best]
    return [stack[index] for index in own], list(stack[own[-1] + 1 :]) if own else []


def place(stack: Sequence[Frame]) -> str:
    """Such as "/home/a/train.py:9 in load, called from line 20 in main"."""
    own = split(stack)[0][::-1][:_FRAMES_IN_A_PLACE]
    callers = [
        printable(f"line {frame.line} in {frame.function}") if frame.file == own[0].file else frame
        for frame in own[1:]
    ]
    return ", called from ".join(map(str, own[:1] + callers))


def state(stack: Sequence[Frame]) -> str:
    """Such as "in queue.get": what the user's code has called, if that is written in Python."""
    if not (called := split(stack)[1]):
        return "in user code"
    file, _, function = called[0]
    module = PurePath(file.removesuffix("/__init__.py")).stem
    return printable(f"in {'rsdist' if file.startswith(PACKAGE) else module}.{function}")


def lines(stack: Sequence[Frame]) -> list[str]:
    """Without the inside of a call of rsdist's, where ranks that do the same would differ."""
    called = split(stack)[1]
    entry = next((i for i, frame in enumerate(called) if frame.file.startswith(PACKAGE)), None)
    return list(map(str, stack if entry is None else stack[: len(stack) - len(called) + entry + 1]))
