"""Runs a command as the ranks of a job, with its signals and restarts."""

import resource
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from rsdist.errors import DistError
from rsdist.launch.nodes import JobSpec, Nodes
from rsdist.launch.output import say
from rsdist.launch.supervisor import Failure, Supervisor, signal_name

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Schedulers use these to ask for a checkpoint.
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


class _Stopped(Exception):
    """A signal has ended the job."""


def run(command: Sequence[str], plan: JobSpec, grace: float) -> int:
    """Runs this machine's ranks until the job is over, and returns its exit status."""
    _allow_many_files()
    runner = _Runner(command, plan, grace)
    with _catching(runner.signals):
        try:
            return runner.run()
        except _Stopped:
            say(f"stopped by {signal_name(runner.stopped_by)}")
            return 128 + runner.stopped_by
        except DistError as error:
            say(str(error))
            return _report(runner.failures[0]) if runner.failures else 1


class _Runner:
    def __init__(self, command: Sequence[str], plan: JobSpec, grace: float) -> None:
        self._command, self._plan, self._grace = command, plan, grace
        self.signals: deque[int] = deque()
        self.stopped_by = 0
        self.failures: list[Failure] = []

    def run(self) -> int:
        with Nodes(self._plan, self._check_signals) as nodes:
            try:
                return self._run_with_restarts(nodes)
            except BaseException:
                nodes.end(f"got {signal_name(self.stopped_by)}" if self.stopped_by else "gave up")
                raise

    def _run_with_restarts(self, nodes: Nodes) -> int:
        restarts, most = 0, self._plan.max_restarts
        while True:
            self._attempt(nodes)
            self._check_signals()
            failure = nodes.settle(self.failures)
            if failure is None:
                return 0
            if restarts == most:
                return _report(failure)
            restarts += 1
            say(f"{failure}; restart {restarts} of {most}")
            nodes.restart()

    def _attempt(self, nodes: Nodes) -> None:
        layout, told = nodes.layout(), False
        with Supervisor(layout, self._grace, nodes.on_exit) as ranks:
            for rank in layout.ranks:
                ranks.start(rank, self._command, reads_input=rank == 0)
            running = True
            while running:
                running = ranks.step()
                self._pass_signals_on(ranks, nodes)
                if not nodes.trouble and (failures := ranks.failures):
                    nodes.announce(failures[0])
                if running and not (told or self.stopped_by) and (nodes.trouble or nodes.ending):
                    told = True
                    news = nodes.trouble or nodes.ending
                    ranks.relay.say(f"{news}; the other ranks have {self._grace:g} s to end")
                    ranks.wind_down()
        self.failures = ranks.failures

    def _pass_signals_on(self, ranks: Supervisor, nodes: Nodes) -> None:
        while self.signals:
            signum = self.signals.popleft()
            if signum in _PASSED_ON:
                ranks.send(signum)
            elif not self.stopped_by:
                self.stopped_by = signum
                ranks.interrupt(signum)
                nodes.end(f"got {signal_name(signum)}")
            elif signum == signal.SIGINT:
                ranks.interrupt(signal.SIGKILL)

    def _check_signals(self) -> None:
        while self.signals and not self.stopped_by:
            if (signum := self.signals.popleft()) in _ENDING:
                self.stopped_by = signum
        if self.stopped_by:
            raise _Stopped


def _allow_many_files() -> None:
    """Node 0 holds a connection from every rank, and the usual limit is 1,024 descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


@contextmanager
def _catching(signals: deque[int]) -> Iterator[None]:
    with ExitStack() as restore:
        for signum in (*_ENDING, *_PASSED_ON):
            under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
            if not under_nohup:
                before = signal.signal(signum, lambda number, _: signals.append(number))
                restore.callback(signal.signal, signum, before)
        yield


def _report(failure: Failure) -> int:
    """Shows a failure again, since the other ranks' complaints have buried it."""
    if lines := failure.last_words.splitlines():
        starts = [i for i, line in enumerate(lines) if line.startswith("Traceback (most recent")]
        shown = lines[starts[0] :] if starts else lines[-15:]
        say(
            "\n".join(
                [f"the last error output of rank {failure.rank}:", *map("  {}".format, shown)]
            )
        )
    say(f"the first failure: {failure}")
    return failure.status
