"""Starts the ranks of one machine, watches them, and sees that none is left."""

import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil

from rsdist.control import verdicts
from rsdist.identity import JOB_MARK
from rsdist.launch import cores, reaper
from rsdist.launch.failures import Failure, signal_name
from rsdist.launch.output import Relay, Source, say
from rsdist.runtime import debugger
from rsdist.system import is_stopped
from rsdist.timeouts import GRACE_SECONDS, Stopwatch

# On one machine. More is a typing error, and would exhaust its memory.
MAX_RANKS = 1024
POLL_SECONDS = 0.02

# A terminal sends these to a process and its children. Others go to the process alone.
_TO_THE_GROUP = ("SIGINT", "SIGQUIT", "SIGHUP", "SIGWINCH", "SIGSTOP", "SIGCONT", "SIGKILL")


@dataclass(frozen=True)
class Supervision:
    """How a launcher treats its own ranks.

    Attributes:
        grace: Seconds that ranks get to end by themselves, once `wind_down` or `interrupt` asks.
        interval: The ranks are looked at this often, at least.
        variables: What all of them get in their environment besides. None removes a variable.
        is_command: Whether they get the launcher's input and descriptors, as a command does.
            Of input that is no terminal, rank 0 gets all, except what a debugger asks for.
        winds_down: Whether the failure of one rank ends the others.
        log_folder: Holds `attempt_N/LOCAL_RANK/stdout.log` and `stderr.log`.
        logged: The streams that go there, each as a local rank and "stdout" or "stderr".
        hidden: Those that stay off the console.
    """

    grace: float = GRACE_SECONDS
    interval: float = POLL_SECONDS
    variables: Mapping[str, str | None] = field(default_factory=dict)
    is_command: bool = True
    winds_down: bool = True
    log_folder: Path = Path()
    logged: Collection[tuple[int, str]] = ()
    hidden: Collection[tuple[int, str]] = ()


class Supervisor:
    """The running ranks. When its `with` block ends, they and all that they started are gone.

    Args:
        count: How many ranks share this machine.
        on_exit: Told of each process that ends.
    """

    def __init__(
        self, count: int, supervision: Supervision, on_exit: Callable[[Failure], None]
    ) -> None:
        self._count, self._supervision, self._on_exit = count, supervision, on_exit
        self._grace, self._clock = supervision.grace, Stopwatch()
        self._has_searched = False
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self._sources: dict[tuple[int, str], Source] = {}
        self._failed: dict[int, Failure] = {}
        self._signalled = 0
        self._sessions: set[int] = set()
        self._remains: set[psutil.Process] = set()
        self._terminate_at = self._kill_at = math.inf
        self._mark = JOB_MARK + secrets.token_hex(8)
        self._shares = cores.shares(count)

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="rsdist-"))
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("reaper.py"), self._mark, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._relay = Relay()
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._relay.close)
            for process in self.running.values():
                cleanup.callback(process.wait)
                cleanup.callback(process.kill)
            self._reaper.communicate(b"\n")

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Starts the rank that `variables` describe, which are torchrun's."""
        rank, local_rank = int(variables["RANK"]), int(variables["LOCAL_RANK"])
        supervision, verdict = self._supervision, self._folder / str(rank)
        verdict.unlink(missing_ok=True)
        inherits = supervision.is_command and (rank == 0 or os.isatty(0))
        environment: dict[str, str | None] = {"PYTHONUNBUFFERED": "1"}
        with ExitStack() as undo:
            if supervision.is_command and not inherits:
                with suppress(OSError):
                    undo.callback(os.close, descriptor := os.dup(0))
                    os.set_inheritable(descriptor, True)
                    environment |= debugger.variables(descriptor)
            environment |= {**os.environ, **cores.thread_variables(self._count), self._mark: "1"}
            environment |= {**variables, **supervision.variables}
            environment[verdicts.FILE_VARIABLE] = str(verdict)
            if self._shares:  # The rank inherits this thread's cores, from its first instruction.
                undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, self._shares[local_rank])
            # In a session of its own, a rank gets Ctrl-C once: from the launcher.
            self.running[rank] = process = subprocess.Popen(
                command,
                env={name: text for name, text in environment.items() if text is not None},
                stdin=None if inherits else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                close_fds=not supervision.is_command,  # Those that Python opened close in any case.
                start_new_session=True,
            )
        assert process.stdout and process.stderr and self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % process.pid)
        self._sessions.add(process.pid)
        logs = supervision.log_folder / f"attempt_{variables['TORCHELASTIC_RESTART_COUNT']}"
        for name, pipe in (("stdout", process.stdout), ("stderr", process.stderr)):
            stream = local_rank, name
            log = logs / f"{local_rank}/{name}.log" if stream in supervision.logged else None
            self._sources[rank, name] = Source(pipe, rank, name, stream in supervision.hidden, log)
            self._relay.add(self._sources[rank, name])

    def step(self) -> bool:
        """Attends to the ranks for a moment, and says whether any of the job still runs."""
        is_ending = min(self._terminate_at, self._kill_at) < math.inf
        self._relay.pump(min(self._supervision.interval, POLL_SECONDS), may_hold_up=not is_ending)
        ended = {rank: code for rank, p in self.running.items() if (code := p.poll()) is not None}
        if ended:
            self._relay.drain()
        # Of ranks found dead together, one that a signal killed is the likelier cause.
        for rank in sorted(ended, key=lambda rank: ended[rank] >= 0):
            pid = self.running.pop(rank).pid
            verdict = verdicts.Verdict.read(self._folder / str(rank))
            last_words = "".join(self._sources[rank, "stderr"].tail)
            failure = Failure(rank, ended[rank], last_words, verdict)
            if not self._supervision.winds_down:
                # The job goes on, so the rank's workers cannot be left until its end.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGTERM)
            elif ended[rank] and not self._signalled:
                self._failed[rank] = failure
                self.wind_down()
            self._on_exit(failure)
        if not (self.running or self._has_searched):
            self._find_remains()
        self._remains = set(filter(reaper.is_alive, self._remains))
        self._escalate()
        return bool(self.running or self._remains)

    @property
    def failures(self) -> list[Failure]:
        """The ranks that failed before they were told to stop, the likeliest cause first."""
        return sorted(self._failed.values(), key=lambda failure: failure.is_secondary)

    def label(self, rank: int, text: str) -> None:
        """Changes what a rank's lines start with."""
        for stream in ("stdout", "stderr"):
            self._sources[rank, stream].tag = f"[{text}] "

    def stopped(self) -> list[int]:
        """The ranks that a signal has stopped."""
        return [rank for rank, process in self.running.items() if is_stopped(process.pid)]

    def wind_down(self) -> None:
        """Lets the ranks save their work during the grace period, and then stops them."""
        if not self._signalled:
            self._terminate_at = min(self._terminate_at, self._clock.read() + self._grace)

    def interrupt(self, signum: int, seconds: float | None = None) -> None:
        """Sends a signal now, and SIGKILL after `seconds`, by default the grace period."""
        self._signalled, self._terminate_at = signum, math.inf
        seconds = self._grace if seconds is None else seconds
        self._kill_at = min(self._kill_at, self._clock.read() + seconds)
        self.send(signum)
        self.send(signal.SIGCONT)

    def send(self, signum: int, only: int | None = None) -> None:
        """Signals the ranks. A data loader's workers must survive a request to save."""
        deliver = os.killpg if signal.Signals(signum).name in _TO_THE_GROUP else os.kill
        for rank, process in self.running.items():
            if only in (None, rank):
                with suppress(ProcessLookupError, PermissionError):
                    deliver(process.pid, signum)
        if only is None and self._remains:
            if signum in (signal.SIGTERM, signal.SIGKILL):
                names = ", ".join(sorted(map(_describe, self._remains)))
                say(f"{signal_name(signum)} for what the ranks left running: {names}")
            self._signal_remains(signum, self._remains)

    def _find_remains(self) -> None:
        """What the ranks have left running gets the grace period too: it may be saving."""
        self._has_searched, self._remains = True, reaper.living(set(), self._mark)
        # A script behind a shell has missed the signal that ended the shell, and the workers of a
        # failed rank have nothing left to do. What is detached, or has had its signal, goes on.
        if self._signalled == signal.SIGTERM or (self._failed and not self._signalled):
            with suppress(OSError):
                attached = {p for p in self._remains if os.getsid(p.pid) in self._sessions}
                self._signal_remains(signal.SIGTERM, attached)
        self.wind_down()

    def _signal_remains(self, signum: int, processes: set[psutil.Process]) -> None:
        pids = {each.pid for each in processes}
        for each in processes:
            with suppress(psutil.Error):
                if signal.Signals(signum).name in _TO_THE_GROUP or each.ppid() not in pids:
                    each.send_signal(signum)

    def _escalate(self) -> None:
        if self._clock.read() >= self._terminate_at:
            self.interrupt(signal.SIGTERM, seconds=min(max(self._grace, 1), 5))
        if self._clock.read() >= self._kill_at:
            self.send(signal.SIGKILL)
            self._remains = set()


def _describe(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return f"{process.name()!r} (process {process.pid})"
    return f"process {process.pid}"
