"""A running backend, and the order in which calls reach it."""

import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from rsdist.backends.base import BaseBackend
from rsdist.backends.call import call_site
from rsdist.backends.jax_settings import own_settings
from rsdist.backends.solo import SoloBackend
from rsdist.control.locks import ExclusiveLock, reentered
from rsdist.control.worker import Worker
from rsdist.engine import profiling
from rsdist.engine.matching import Matcher
from rsdist.engine.work import Work
from rsdist.errors import MismatchError, NotInitializedError

Task = Callable[[Any], Any]

# How long a blocking call on another thread may hold up the end of its group.
_PATIENCE_WITH_BLOCKING_CALLS = 2.0


class Communicator:
    """Runs a group's collectives one at a time, in the order of the calls.

    A blocking call runs on the caller's thread unless it has to queue behind others.

    Attributes:
        prepared: Ready-made functions for repeated calls, kept by the operations.
    """

    def __init__(self, backend: BaseBackend) -> None:
        self.backend, self.peers = backend, backend.peers
        self.rank, self.size = self.peers.rank, self.peers.size
        self.matcher = Matcher(backend)
        self.prepared: dict[Any, Task] = {}
        self._queue: deque[Work] = deque()
        self._queueing, self._busy = ExclusiveLock("A collective"), threading.Lock()
        self._running_on = 0
        self._blocked: set[int] = set()
        self._worker = Worker("collectives")
        self._closed = False

    def run(
        self, what: str, task: Callable[[BaseBackend], Any], async_op: bool, inputs: Any = None
    ) -> Any:
        """Returns the task's result, or with `async_op` a `Work`. `inputs` is for profilers."""
        if self.backend.platform:
            task = own_settings()(task)
        start = self._submit if async_op else self.run_now
        if not profiling.is_on():
            return start(what, task, self.backend)
        if async_op:
            task = profiling.annotation(what, inputs)(task)
        return profiling.record(what, inputs, lambda: start(what, task, self.backend))

    def run_now(
        self, what: str, task: Task, argument: Any, owner: Any = None, queued: bool = False
    ) -> Any:
        """Runs `task(argument)` in its turn, and returns the result.

        Args:
            owner: What keeps the memory of `argument` valid.
            queued: Whether the worker calls this, and has the turn already.
        """
        if not queued and (self._queue or not self._busy.acquire(False)):
            return self._run_later(what, lambda _: task(argument), owner)
        peers = self.peers
        try:
            self._running_on = get_ident()
            if peers.failure is not None:
                peers.raise_if_failed(what)
            peers.calls += 1
            return task(argument)
        except MismatchError:
            raise
        except BaseException as error:
            peers.abandon(what, error)
            raise
        finally:
            self._running_on = 0
            if not queued:
                self._busy.release()

    def close(self, patience: float) -> None:
        """Waits up to `patience` seconds for the queued calls, then fails those that remain."""
        if self._closed:
            return
        self._closed = True
        if self._running_on == get_ident():
            # A signal handler has interrupted a call, which will return into the backend.
            self._abandon()
            return
        if not all(last._ends_within(patience) for last in list(self._queue)[-1:]):
            self._abandon()
        if not self._busy.acquire(timeout=min(patience, _PATIENCE_WITH_BLOCKING_CALLS)):
            self._abandon()
            self._busy.acquire()
        self._busy.release()
        self._worker.close()
        self.matcher.close()
        with self._busy:
            self.peers.close()
            self.backend.close()
            self.peers.failure = NotInitializedError("it has been destroyed.")
            # Variables may refer to the group for long, and must not keep its memory.
            self.backend = SoloBackend(self.peers)
            self.matcher.release(self.backend)
            self.prepared.clear()

    def _abandon(self) -> None:
        self.peers.abandon("a collective", SystemExit("the group was closed"))

    def _run_later(self, what: str, task: Task, owner: Any) -> Any:
        thread = get_ident()
        if thread == self._running_on or thread in self._blocked:
            raise reentered(what)
        try:
            self._blocked.add(thread)
            work = self._submit(what, task, owner)
            # If the caller is interrupted, the call must not run later, behind its back.
            with self.peers.abandoning(what):
                work._ends_within(None)
        finally:
            self._blocked.discard(thread)
        return work.result()

    def _submit(self, what: str, task: Task, argument: Any) -> Work:
        if self._closed:
            raise NotInitializedError(f"{what} cannot run in a group that has been destroyed.")
        if self.peers.control.inherited:
            self.peers.raise_if_failed(what)
        work, site = Work(self.peers, what), call_site()

        def attempt() -> None:
            try:
                with self._busy:
                    self.peers.site = site
                    try:
                        result = self.run_now(what, task, argument, queued=True)
                    finally:
                        self.peers.site = None
                        self._queue.popleft()
            except BaseException as error:
                work._end(None, error)
            else:
                work._end(result, None)

        with self._queueing():
            self._queue.append(work)
            self._worker.submit(attempt)
        return work
