"""A group's view of the control channel: its members, their progress, and its failure."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rsdist.control.channel import TICK, ControlChannel, Handler, Living
from rsdist.control.deadline import Deadline
from rsdist.control.verdicts import Verdict
from rsdist.control.waits import Wait
from rsdist.errors import BackendUnavailableError, DistError, MismatchError, PeerLostError


class Peers:
    """Messages among some of a job's ranks, numbered from 0. Errors name the job's ranks.

    Attributes:
        calls: How many collectives this rank has entered.
        site: The line that made the running call, if that runs in the background.
        failure: The error that ended the group.
        left: For each rank that has closed the group, how many calls it had made.
        deadlines: This rank's waits in the group that have been checked.
    """

    def __init__(
        self, control: ControlChannel, name: str, members: Sequence[int], timeout: float
    ) -> None:
        if control.inherited:
            raise _forked(control.rank)
        self.control, self.name, self.members, self.timeout = control, name, tuple(members), timeout
        self._index = {member: index for index, member in enumerate(members)}
        self.rank, self.size = self._index[control.rank], len(members)
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.calls = 0
        self.site: str | None = None
        self.failure: DistError | None = None
        self.left: dict[int, int] = {}
        self.last_left = float("-inf")
        self.deadlines = Living()
        self._prefix = f"{name}/"
        self.subscribe("leaving", self._note_leaving)
        self.subscribe("failure", self._adopt_failure)
        control.groups.add(self)

    def post(self, ranks: Iterable[int], topic: str, body: Any = None) -> None:
        self.control.post([self.members[rank] for rank in ranks], self._prefix + topic, body)

    def subscribe(self, topic: str, handler: Handler) -> None:
        self.control.subscribe(
            self._prefix + topic, lambda sender, body: handler(self._index[sender], body)
        )

    def take(self, ranks: Sequence[int], topic: str, deadline: Deadline) -> dict[int, Any]:
        """Waits for the next message of each rank."""
        bodies = self._collect(ranks, topic)
        while missing := [rank for rank in ranks if rank not in bodies]:
            deadline.check(missing)
            bodies |= self._collect(missing, topic)
        return bodies

    def exchange(
        self, what: str, body: Any = None, topic: str = "exchange", timeout: float | None = None
    ) -> list[Any]:
        """Every member's `body`, in rank order. `what` names the operation in errors."""
        self.post(range(self.size), topic, body)
        bodies = self.take(range(self.size), topic, Deadline(self, what, timeout=timeout))
        return [bodies[rank] for rank in range(self.size)]

    def waits(self) -> list[Wait]:
        return [deadline.record() for deadline in self.deadlines if deadline.is_running()]

    def leavers(self) -> list[int]:
        return [self.members[rank] for rank in tuple(self.left)]

    def dead(self, before: float = float("inf")) -> list[int]:
        """The ranks whose connection broke before that time, without their having left."""
        broke = {rank: self.control.lost.get(self.members[rank], before) for rank in self.others}
        return [rank for rank, when in broke.items() if rank not in self.left and when < before]

    def fail(self, error: DistError) -> None:
        """Ends the group, and tells the others, so that all blame the same ranks."""
        if self.failure is None:
            self._end_with(verdict := Verdict.of(error))
            self.post(self.others, "failure", verdict)

    def abandon(self, what: str, cause: BaseException) -> None:
        """Ends the group because this rank broke off in the middle of a call."""
        me = self.members[self.rank]
        self.fail(PeerLostError(f"rank {me} broke off {what} with {cause!r}.", [me]))

    @contextlib.contextmanager
    def abandoning(self, what: str) -> Iterator[None]:
        """Tells the others if the block raises, so that they do not wait for this rank."""
        try:
            yield
        except (MismatchError, BackendUnavailableError):
            raise  # Every rank raises these.
        except BaseException as error:
            self.abandon(what, error)
            raise

    def raise_if_failed(self, what: str) -> None:
        if (failure := self.failure) is not None:
            raise Verdict.of(failure).error(f"{what} cannot run, as its group has ended: ")

    def close(self) -> None:
        if not self.control.inherited:
            self.post(self.others, "leaving", self.calls)
            self.control.forget(self.name)

    def after_fork(self) -> None:
        self.failure = _forked(self.control.rank)

    def _collect(self, ranks: Sequence[int], topic: str) -> dict[int, Any]:
        senders = [self.members[rank] for rank in ranks]
        bodies = self.control.collect(senders, self._prefix + topic, TICK)
        return {self._index[sender]: body for sender, body in bodies.items()}

    def _note_leaving(self, rank: int, calls: int) -> None:
        self.last_left, self.left[rank] = time.monotonic(), calls

    def _adopt_failure(self, sender: int, body: Any) -> None:
        verdict = Verdict(*body)
        if self.control.rank in verdict.ranks and verdict.kind != "MismatchError":
            verdict = verdict._replace(message=f"on rank {self.members[sender]}, {verdict.message}")
        if self.failure is None:
            self._end_with(verdict)

    def _end_with(self, verdict: Verdict) -> None:
        # First, since the rank may exit as soon as it sees the failure.
        if verdict.kind in ("PeerLostError", "DistTimeoutError"):
            verdict.record(self.control.rank, self.control.size)
        self.failure, self.control.troubled = verdict.error(), True


def _forked(rank: int) -> DistError:
    return DistError(
        f"this process is a fork of rank {rank}, and only the rank itself may use its groups. "
        "Communicate in the parent, and not in a data loader's worker or a process pool."
    )
