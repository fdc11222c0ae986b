"""A running backend, and the order in which calls reach it."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import jax

from rsdist.backends.base import BaseBackend
from rsdist.backends.call import call_site
from rsdist.control.worker import Worker
from rsdist.engine.matching import Matcher
from rsdist.engine.work import Work
from rsdist.errors import MismatchError, NotInitializedError

Task = Callable[[Any], Any]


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
        self._queueing, self._busy = threading.Lock(), threading.Lock()
        self._worker = Worker("collectives")
        self._closed = False

    def run(self, what: str, task: Callable[[BaseBackend], Any], async_op: bool) -> Any:
        """Returns the task's result, or with `async_op` a `Work`."""
        if self.backend.platform:
            task = jax.enable_x64()(task)
        if async_op:
            return self._submit(what, task, self.backend)
        return self.run_now(what, task, self.backend)

    def run_now(self, what: str, task: Task, argument: Any, queued: bool = False) -> Any:
        """Runs the task on this thread if nothing is before it. `queued` says that it is next."""
        if not queued and (self._queue or not self._busy.acquire(False)):
            return self._submit(what, task, argument).result()
        peers = self.peers
        try:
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
            if not queued:
                self._busy.release()

    def close(self, patience: float) -> None:
        """Waits up to `patience` seconds for the queued calls, then fails those that remain."""
        if self._closed:
            return
        self._closed = True
        with self._queueing:
            last = self._queue[-1] if self._queue else None
        if last and not last._ends_within(patience):
            self.peers.abandon("a collective", SystemExit("the group was closed"))
        self._worker.close()
        self.matcher.close()
        self.peers.close()
        self.backend.close()
        self.peers.failure = NotInitializedError("it has been destroyed.")
        self.prepared.clear()

    def _submit(self, what: str, task: Task, argument: Any) -> Work:
        if self._closed:
            raise NotInitializedError(f"{what} cannot run in a group that has been destroyed.")
        work, site = Work(self.peers, what), call_site()

        def attempt() -> None:
            try:
                with self._busy:
                    self.peers.site = site
                    try:
                        result = self.run_now(what, task, argument, queued=True)
                    finally:
                        self.peers.site = None
                        with self._queueing:
                            self._queue.popleft()
            except BaseException as error:
                work._end(None, error)
            else:
                work._end(result, None)

        with self._queueing:
            self._queue.append(work)
            self._worker.submit(attempt)
        return work
