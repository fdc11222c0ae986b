"""What the ranks and launchers of an elastic job say through node 0's store.

They append events to one key. Node 0 reads them, and answers with a numbered series of views.
A process is a *member*, named "NODE.NUMBER"; its rank is its place in the current view.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from rsdist.errors import DistTimeoutError
from rsdist.stores import Store

EVENTS = "elastic/events"
FINISHED = "training has finished"
SILENCE_VARIABLE = "RSDIST_SILENCE"

_VIEWS = "elastic/views"


@dataclass(frozen=True)
class View:
    """The job as node 0 sees it.

    Attributes:
        generation: How many worlds have been formed.
        members: Those of the latest world, in rank order.
        broken: Whether they must leave that world, and ask for a new one.
        joining: Whether newcomers wait for the next commit.
        lost: The ranks lost since a world last began to train, by their numbers there.
        causes: Who has left since then, and why.
        dropped: The members and nodes that were given up, and must not go on.
        lines: What the launchers print.
        outcome: Why the job is over: `FINISHED`, or what it lacks.
        status: The exit status that goes with it.
    """

    generation: int = 0
    members: Sequence[str] = ()
    broken: bool = False
    joining: bool = False
    lost: Sequence[int] = ()
    causes: Sequence[str] = ()
    dropped: Sequence[str] = ()
    lines: Sequence[str] = ()
    outcome: str | None = None
    status: int = 0


def node_of(member: str) -> str:
    return member.partition(".")[0]


def world_prefix(generation: int) -> str:
    """The key space in which a world's ranks meet."""
    return f"world {generation}"


def post(store: Store, *events: Sequence[Any]) -> None:
    """Each event is the name of a method of `Membership`, and its arguments."""
    store.append(EVENTS, "".join(f"{json.dumps(event)}\n" for event in events))


def publish(store: Store, view: View) -> None:
    number = store.add(_VIEWS, 0) + 1
    store.set(f"{_VIEWS}/{number}", json.dumps(asdict(view)))
    store.add(_VIEWS, 1)


class Views:
    """Reads the views in order, from the latest."""

    def __init__(self, store: Store) -> None:
        self._store, self._number = store, max(store.add(_VIEWS, 0), 1)

    def next(self, seconds: float) -> View | None:
        """None if there is none within that time. It raises `DistError` if node 0 is lost."""
        key = f"{_VIEWS}/{self._number}"
        if seconds:
            with suppress(DistTimeoutError):
                self._store.wait([key], seconds)
        if not self._store.check([key]):
            return None
        self._number += 1
        return View(**json.loads(self._store.get(key)))
