"""Turns SIGTERM on any rank into one step at which all ranks save."""

import math
import signal
import threading
from typing import Any

from rsdist import _jax_private
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers


class Preemption:
    """Answers `multihost_utils.reached_preemption_sync_point`, which Orbax asks at every step.

    JAX's own service swallows SIGTERM from the start. This catches it only once the program has
    asked, so that any other program still ends. After a notice, each rank's control thread tells
    all the latest step that the rank has asked about. The first step after all of those is the one.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers, self._lock = peers, threading.Lock()
        self._latest = -math.inf
        self._is_signalled = self._has_answered = False
        self._after: float | None = None
        self._step: int | None = None
        self._handler_before: Any = None
        peers.subscribe("notice", self._answer)
        self._stop_answering = _jax_private.answer_preemption(self.is_reached)

    def is_reached(self, step: int) -> bool:
        self._catch_sigterm()
        peers = self._peers
        if self._is_signalled and not self._has_answered:
            peers.post(range(peers.size), "notice")
        with self._lock:
            if not self._has_answered:
                self._latest = max(self._latest, int(step))
                return False
        if self._after is None:
            deadline = Deadline(peers, "agreeing on the step of a preemption")
            self._after = max(peers.take(range(peers.size), "latest", deadline).values())
        if self._step is None and step > self._after:
            self._step = int(step)
        return bool(step == self._step)

    def close(self) -> None:
        self._stop_answering()
        is_ours = signal.getsignal(signal.SIGTERM) == self._note
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler_before)
        self._peers.close()

    def _catch_sigterm(self) -> None:
        if self._handler_before is None and threading.current_thread() is threading.main_thread():
            self._handler_before = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL

    def _note(self, signum: int, frame: Any) -> None:
        self._is_signalled = True
        if callable(self._handler_before):
            self._handler_before(signum, frame)

    def _answer(self, sender: int, _: None) -> None:
        with self._lock:
            was_first, self._has_answered = not self._has_answered, True
        if was_first:
            self._peers.post(range(self._peers.size), "latest", self._latest)
