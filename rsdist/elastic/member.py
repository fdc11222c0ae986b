"""A process's part in an elastic job: asking for a world, and being told when to leave it."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rsdist.backends.xla.gloo_sockets import GlooSockets
from rsdist.control.peers import Peers
from rsdist.elastic.restart import Progress, restart, take_kept
from rsdist.elastic.snapshot import Snapshot
from rsdist.errors import DistError, DistTimeoutError, PeerLostError
from rsdist.identity import Identity
from rsdist.launch.elastic import protocol
from rsdist.launch.elastic.protocol import FINISHED, View, Views
from rsdist.stores import PrefixStore, Store, TCPStore, forking

_TURN_SECONDS = 0.1


class Member:
    """A thread follows node 0's views, and ends every wait of a world that is broken.

    Args:
        initial: The snapshot to start from, unless this process kept one through a restart.

    Attributes:
        view: The latest.
        snapshot: The state that this process has committed.
    """

    def __init__(self, name: str, timeout: float, initial: Snapshot) -> None:
        self._name, self._timeout, self._progress = name, timeout, Progress()
        kept: tuple[int, Snapshot] = take_kept() or (0, initial)
        self._generation, self.snapshot = kept
        self._silence = float(os.environ[protocol.SILENCE_VARIABLE])
        address = os.environ["MASTER_ADDR"], int(os.environ["RSDIST_STORE_PORT"])
        self._store = TCPStore(*address, timeout=self._silence)
        self.view = View()
        self._is_inside = self._is_closing = False
        self._news = threading.Condition()
        self._thread = threading.Thread(target=self._watch, name="rsdist-elastic", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def next_world(self, blamed: Sequence[int]) -> Iterator[tuple[Identity, Store]]:
        """Waits to be given a world. Only inside the block is this process interrupted.

        Raises:
            PeerLostError: The job is over, for want of ranks or of node 0.
            SystemExit: The job has finished or gone on without this process.
        """
        self._tell("ready", self._name, self._generation, list(blamed), self._timeout)
        with self._news:
            self._news.wait_for(self._has_answer)
            view = self.view
            if view.outcome == FINISHED or self._is_dropped():
                # It must not go on to save its older state over the job's.
                raise SystemExit(
                    0 if view.outcome == FINISHED else "rsdist: this rank was given up."
                )
            if view.outcome:
                raise PeerLostError(f"Elastic training cannot go on: {view.outcome}.", view.lost)
            self._generation, self._is_inside = view.generation, True
        try:
            identity = Identity(view.members.index(self._name), len(view.members), None, None)
            os.environ.update(RANK=str(identity.rank), WORLD_SIZE=str(identity.world_size))
            yield replace(identity, launcher="rsdist"), _WorldStore(self, self._store)
        finally:
            with self._news:
                self._is_inside = False

    @property
    def generation(self) -> int:
        """That of this process's latest world."""
        return self._generation

    @property
    def interruption(self) -> PeerLostError | None:
        """Why this process must leave its world, if it must."""
        view = self.view
        if view.outcome == FINISHED:
            return None
        if not (view.broken or view.outcome or view.generation > self._generation):
            return None
        why = view.outcome or ", ".join(view.causes) or "another rank has left it"
        return PeerLostError(f"the world has ended: {why}.", view.lost)

    def report_training(self, seconds_lost: float | None) -> None:
        self._tell("training", self._generation, seconds_lost)

    def finish(self) -> None:
        """Waits until all ranks have finished. It raises if the world breaks first."""
        self._tell("done", self._name, self._generation)
        with self._news:
            self._news.wait_for(lambda: self.view.outcome or self.interruption)
        if interruption := self.interruption:
            raise interruption

    def leave(self, why: str) -> None:
        self._tell("leaving", self._name, why)

    def close(self) -> None:
        self._is_closing = True
        self._store.close()
        self._thread.join()

    def _has_answer(self) -> bool:
        view = self.view
        is_in = view.generation > self._generation and self._name in view.members
        return bool(is_in or view.outcome or self._is_dropped())

    def _is_dropped(self) -> bool:
        return bool({self._name, protocol.node_of(self._name)} & set(self.view.dropped))

    def _tell(self, *event: Any) -> None:
        with contextlib.suppress(DistError):  # The thread notices a lost store too.
            protocol.post(self._store, event)

    def _watch(self) -> None:
        views = None
        while not self._is_closing:
            view = None
            try:
                views = views or Views(self._store)
                if self.view.outcome:
                    time.sleep(_TURN_SECONDS)
                else:
                    view = views.next(_TURN_SECONDS if self.interruption else 1.0)
            except DistError as error:
                view = replace(self.view, outcome=f"node 0 is lost ({error})")
            with self._news:
                self.view = view or self.view
                self._news.notify_all()
                # Again at each turn, since the main thread may have opened more connections.
                if self._is_inside and not self._is_closing and (failure := self.interruption):
                    interrupt(failure)
                    # When the job is over, the launcher leaves little time for saving.
                    limit = self._silence / (4 if self.view.outcome else 1)
                    if self._progress.seconds_stuck(self._generation) > limit:
                        restart((self._generation, self.snapshot))


def interrupt(failure: DistError) -> None:
    """Ends all of this process's waits for other ranks, in rsdist and inside XLA's Gloo."""
    for peers in forking.of_kind(Peers):
        peers.fail(failure)
    for gloo in forking.of_kind(GlooSockets):
        gloo.sever()


class _WorldStore(PrefixStore):
    """A wait for other ranks ends as soon as the world breaks."""

    def __init__(self, member: Member, base: Store) -> None:
        super().__init__(protocol.world_prefix(member.generation), base)
        self._member = member

    def _wait(self, keys: list[str], seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > _TURN_SECONDS:
            with contextlib.suppress(DistTimeoutError):
                if not super()._wait(keys, _TURN_SECONDS):
                    return []
            if interruption := self._member.interruption:
                raise interruption
        return super()._wait(keys, max(left, 0.001))
