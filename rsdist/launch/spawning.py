"""Runs a function on several ranks, from a script or a notebook."""

import enum
import inspect
import io
import linecache
import marshal
import math
import operator
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import CodeType, FunctionType
from typing import IO, Any, TypeVar

import cloudpickle
import jax

from rsdist.control.address import LOOPBACK
from rsdist.control.blame import whereabouts
from rsdist.errors import DistError, DistTimeoutError, PeerLostError
from rsdist.launch.failures import Failure
from rsdist.launch.output import console
from rsdist.launch.protocol import JobSpec
from rsdist.launch.runner import Runner
from rsdist.launch.spawned import FOLDER_VARIABLE, STACKS_SIGNAL
from rsdist.launch.supervisor import MAX_RANKS, Supervision, Supervisor
from rsdist.status import stacks
from rsdist.system import require_unix
from rsdist.timeouts import GRACE_SECONDS, Stopwatch, as_seconds

T = TypeVar("T")

# How long a rank gets to write its stacks.
_STACKS_SECONDS = 3.0
_ON_DEVICES = re.compile("_devices?$|^jax_platform|^jax_mock_")
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class RankTraceback(Exception):
    """Shows, as the cause of an exception in the caller, where a rank raised it."""


def spawn(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    *,
    grace_period: float | timedelta = GRACE_SECONDS,
    timeout: float | timedelta | None = None,
) -> list[T]:
    """Runs `fn(rank, *args)` in `nprocs` fresh interpreters, which form one job.

    The ranks get the environment that `rsdist run` sets, and the caller's JAX settings. Their
    output goes to `sys.stdout` and `sys.stderr`. However the call ends, no process is left.

    Args:
        fn: Anything that cloudpickle can send, such as a closure from a notebook's cell.
        args: Further arguments, the same for every rank.
        nprocs: How many ranks to start.
        grace_period: How long the others may go on after a rank has failed.
        timeout: How long the ranks may run, their start included. By default there is no limit.

    Returns:
        What each rank returned, in rank order.

    Raises:
        Exception: The one that a rank raised first, with that rank's traceback as its cause.
        PeerLostError: A rank ended without an exception, for instance by a signal.
        DistTimeoutError: `timeout` has passed. It names the ranks that were still running, and says
            where each was.

    Examples:
        >>> rsdist.spawn(lambda rank, scale: scale * rank, args=(10,), nprocs=2)
        [0, 10]
    """
    require_unix("rsdist.spawn")
    _check(fn, args, nprocs)
    grace = 0.0 if grace_period in (0, timedelta()) else as_seconds(grace_period)
    seconds = as_seconds(timeout, default=math.inf)
    with tempfile.TemporaryDirectory(prefix="rsdist-") as name:
        folder = Path(name)
        task = sys.path, sys.argv, _jax_settings(), *_pickled_task(fn, args)
        (folder / "task").write_bytes(pickle.dumps(task))
        failures = _run(folder, nprocs, grace, seconds)
        reports = [_read(folder / f"{rank}.report") for rank in range(nprocs)]
    if failures:
        raise _root_cause(failures, reports)
    # Otherwise JAX would cut the 64-bit arrays of a rank that has turned them on.
    with jax.enable_x64(True):
        return [pickle.loads(report.get("result", pickle.dumps(None))) for report in reports]


def _check(fn: object, args: object, nprocs: int) -> None:
    if not callable(fn):
        raise TypeError(f"spawn needs a function of the rank, not {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, not {type(args).__name__}: write args=(value,), "
            "and give the number of ranks as nprocs="
        )
    if not 1 <= operator.index(nprocs) <= MAX_RANKS:
        raise ValueError(f"nprocs must be from 1 to {MAX_RANKS}, not {nprocs}")


def _jax_settings() -> dict[str, tuple[bytes, str | None]]:
    """Each one's value and its variable's, except those that choose a process's devices."""
    return {
        name: (pickle.dumps(value), os.getenv(name.upper()))
        for name, value in jax.config.values.items()
        if isinstance(value, int | float | str | enum.Enum | None) and not _ON_DEVICES.search(name)
    }


class _TaskPickler(cloudpickle.Pickler):
    """Keeps the file names that cloudpickle drops, and a cell's text, for the ranks' tracebacks.

    Attributes:
        definitions: The classes and functions of the main script among what it has pickled.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.definitions: dict[str, object] = {}

    def reducer_override(self, obj: object) -> Any:
        name = obj.__name__ if isinstance(obj, type | FunctionType) else ""
        if name and obj.__module__ == "__main__" and vars(sys.modules["__main__"]).get(name) is obj:
            self.definitions[name] = obj
        if not isinstance(obj, CodeType):
            return super().reducer_override(obj)
        self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
        return marshal.loads, (marshal.dumps(obj),)


def _pickled_task(fn: object, args: object) -> tuple[dict[str, list[str]], bytes]:
    buffer = io.BytesIO()
    pickler = _TaskPickler(buffer)
    try:
        pickler.dump((fn, args))
        pickler.dump(pickler.definitions)
        return pickler.sources, buffer.getvalue()
    except Exception as error:
        error.add_note(
            f"spawn sends the function, the variables that it uses and `args` to each rank. "
            f"{_culprit(fn)}Create what cannot be pickled inside the function. A pmap, a mesh "
            "or a step on one belongs to this process's devices, "
            "so make it there, after rsdist.initialize()."
        )
        raise


def _culprit(function: Any, seen: Sequence[object] = ()) -> str:
    """A sentence on the variable that cannot be pickled, which a helper of `function` may use."""
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(function)
        for name, value in {**found.globals, **found.nonlocals}.items():
            try:
                if not any(value is each for each in (function, *seen)):
                    cloudpickle.dumps(value)
            except Exception:
                is_helper = getattr(value, "__globals__", None) is function.__globals__
                deeper = _culprit(value, [function, *seen]) if is_helper else ""
                return deeper or f"The variable `{name}` cannot be sent. "
    return ""


def _run(folder: Path, size: int, grace: float, timeout: float) -> list[Failure]:
    # A notebook that has used a GPU already holds most of its memory.
    variables = {_PREALLOCATE: os.getenv(_PREALLOCATE, "false"), FOLDER_VARIABLE: str(folder)}
    program = [sys.executable, "-P", str(Path(__file__).with_name("spawned.py"))]
    # MASTER_PORT is left free. Functions written for torch's spawn set one of their own, and torch
    # would wait there for a launcher's store if it had been promised one.
    spec, clock = JobSpec(size, LOOPBACK, 0, master_port=_free_port()), Stopwatch()

    def check_time(ranks: Supervisor) -> None:
        if clock.read() > timeout and ranks.running and not ranks.failures:
            places = _whereabouts(ranks, folder)
            message = f"spawn timed out after {timeout:g} s.{places}"
            raise DistTimeoutError(message, ranks.running, places)

    runner = Runner(program, spec, Supervision(grace, variables=variables, is_command=False))
    try:
        with runner.nodes as nodes:  # Its signals are not caught, so the caller's handlers stay.
            runner.run(check_time)
            if nodes.view.status and not nodes.view.failure:
                raise DistError(str(nodes.view.outcome))
            return runner.failures
    finally:
        console.flush()


def _whereabouts(ranks: Supervisor, folder: Path) -> str:
    """The ranks are about to be ended, so a signal can do no harm. It needs no job and no GIL."""
    stopped, rows = ranks.stopped(), {}
    ranks.send(signal.Signals[STACKS_SIGNAL])
    ranks.send(signal.SIGCONT)
    for rank in ranks.running:
        stack: list[stacks.Frame] = []
        with suppress(OSError), open(folder / f"{rank}.stacks") as file:
            *_, stack = stack, *stacks.await_dump(file, _STACKS_SECONDS).values()
        state = "stopped" if rank in stopped else stacks.state(stack) if stack else "starting"
        rows[rank] = {"state": state, "place": stacks.place(stack)}
    return whereabouts(rows)


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def _read(report: Path) -> dict[str, Any]:
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(report.read_bytes())
    return {}


def _root_cause(failures: list[Failure], reports: list[dict[str, Any]]) -> BaseException:
    # Raised exceptions by their time; then deaths; then what the survivors made of it.
    raised = sorted(
        (report["time"], rank) for rank, report in enumerate(reports) if "time" in report
    )
    died = [failure for failure in failures if "time" not in reports[failure.rank]]
    by_itself = {failure.rank for failure in failures}
    primary = [r for _, r in raised if reports[r]["kind"] != "PeerLostError" and r in by_itself]
    if died and (not primary or died[0] == failures[0]):
        return PeerLostError(str(died[0]), [died[0].rank])
    rank = primary[0] if primary else raised[0][1]
    error = _rebuilt(reports[rank])
    error.__cause__ = RankTraceback(f"on rank {rank}\n{reports[rank]['traceback'].rstrip()}")
    return error


def _rebuilt(report: dict[str, Any]) -> BaseException:
    for form in report["forms"]:
        with suppress(Exception):
            error = pickle.loads(form)
            if isinstance(error, tuple):
                # Its constructor takes other arguments than it keeps.
                kind, arguments, attributes = error
                error = kind.__new__(kind)
                error.args = arguments
                vars(error).update(attributes)
            if str(error) == report["message"]:
                return error
    return RuntimeError(f"{report['kind']}: {report['message']}")
