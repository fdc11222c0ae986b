"""Makes a signal to the launcher do to the job what it would do to one process."""

import os
import signal
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rsdist.launch.supervisor import Supervisor

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
# Schedulers use all but the last to ask for a checkpoint.
_PASSED_ON = ("SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG", "SIGWINCH")


class Stopped(Exception):
    """A signal has ended the job."""


class Signals:
    """Collects the launcher's signals while they are `caught`.

    Attributes:
        stopped_by: The signal that ends the job, or 0.
    """

    def __init__(self) -> None:
        self.stopped_by, self._pending = 0, deque[int]()

    @contextmanager
    def caught(self) -> Iterator[None]:
        with ExitStack() as restore:
            for signum in (signal.Signals[name] for name in (*_ENDING, *_PASSED_ON, "SIGTSTP")):
                under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
                if not under_nohup:
                    before = signal.signal(signum, lambda n, _: self._pending.append(n))
                    restore.callback(signal.signal, signum, before)
            yield

    def check(self) -> None:
        """For the times when no rank runs. It raises `Stopped` if the job is to end."""
        self.pass_on(None)
        if self.stopped_by:
            raise Stopped

    def pass_on(self, ranks: Supervisor | None) -> None:
        while self._pending:
            signum = signal.Signals(self._pending.popleft())
            if signum == signal.SIGTSTP:
                _suspend(ranks)
            elif signum.name in _ENDING and self.stopped_by in (0, signal.SIGPIPE):
                self.stopped_by = signum
                if ranks:
                    ranks.interrupt(signum)
            elif ranks and signum == signal.SIGINT:
                ranks.interrupt(signal.SIGKILL)
            elif ranks and signum.name in _PASSED_ON:
                ranks.send(signum)


def _suspend(ranks: Supervisor | None) -> None:
    """Returns after SIGCONT. A rank is in a session of its own, where SIGTSTP stops nothing."""
    if ranks:
        ranks.send(signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    if ranks:
        ranks.send(signal.SIGCONT)
