"""A launcher's link to node 0, where it also runs the membership."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from rsdist.errors import DistError
from rsdist.launch.elastic import protocol
from rsdist.launch.elastic.membership import Membership
from rsdist.launch.elastic.protocol import View, Views
from rsdist.launch.nodes import JobSpec, reach_store
from rsdist.stores import Store
from rsdist.timeouts import Stopwatch

_POLL_SECONDS = 0.02
_BEAT_SECONDS = 0.25


class Link:
    """A thread does all the talking, so that a cut network does not hold up the ranks' output.

    Attributes:
        node: This launcher's number. Numbers are not used twice.
        views: Those that have come, and that the launcher has yet to take.
    """

    def __init__(self, spec: JobSpec, check: Callable[[], None]) -> None:
        self._spec, self._check = spec, check
        self.views: deque[View] = deque()
        self._outbox: deque[Sequence[Sequence[Any]]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._talk, name="rsdist-nodes", daemon=True)

    def __enter__(self) -> Self:
        self._store, serving = reach_store(self._spec, self._check)
        try:
            self._spec.agree(self._store, serving)
            self.node, self.port = 0 if serving else self._store.add("nodes", 1), self._store.port
            self._views = Views(self._store)
        except BaseException:
            self._store.close()
            raise
        self._master = _Master(self._store, self._spec) if serving else None
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join(4 * _BEAT_SECONDS)
        if self._spec.nodes > 1:
            self._store._linger(4 * _BEAT_SECONDS)  # The other launchers have yet to hear.
        self._store.close()

    def post(self, *events: Sequence[Any]) -> None:
        """Node 0 gets these at once, with no decision between them."""
        self._outbox.append(events)

    @property
    def is_needed(self) -> bool:
        """Whether this is node 0, and any node still has ranks."""
        return self._master is not None and bool(self._master.membership.alive or self._outbox)

    def _talk(self) -> None:
        beat_at, is_last = 0.0, False
        try:
            while not is_last:
                is_last = self._closing.wait(_POLL_SECONDS)
                while self._outbox:
                    protocol.post(self._store, *self._outbox[0])
                    self._outbox.popleft()
                if self._master:
                    self._master.step()
                elif time.monotonic() > beat_at:
                    beat_at = time.monotonic() + _BEAT_SECONDS
                    self._store.add(f"beat/{self.node}", 1)
                while view := self._views.next(0):
                    self.views.append(view)
        except DistError as error:
            self.views.append(View(outcome=f"node 0 is lost ({error})", status=1))


class _Master:
    def __init__(self, store: Store, spec: JobSpec) -> None:
        self._store, self._silence, self._clock = store, spec.silence, Stopwatch()
        self.membership, self._view, self._offset = Membership(spec), View(), 0
        self._heard: dict[str, tuple[int, float]] = {}
        store.append(protocol.EVENTS, "")

    def step(self) -> None:
        store, now = self._store, self._clock.read()
        if events := store.get(protocol.EVENTS):
            for name, *arguments in map(json.loads, events[self._offset :].splitlines()):
                getattr(self.membership, name)(*arguments)
            # It is emptied only if nothing has been appended since.
            self._offset = len(events) if store.compare_set(protocol.EVENTS, events, "") else 0
        for node in [each for each in self.membership.nodes if each != "0"]:
            beat = store.add(f"beat/{node}", 0)
            if node not in self._heard or self._heard[node][0] != beat:
                self._heard[node] = beat, now
            elif now - self._heard[node][1] > self._silence:
                self.membership.node_went(node, f"was silent for {self._silence:g} s")
        if (view := self.membership.advance(now)) != self._view:
            if view.generation > self._view.generation:
                self._forget(protocol.world_prefix(self._view.generation))
            protocol.publish(store, view)
            self._view = replace(view, lines=())

    def _forget(self, prefix: str) -> None:
        for key in self._store.list_keys():
            if key.startswith(f"{prefix}/"):
                with suppress(DistError):
                    self._store.delete_key(key)
