"""Decides when a wait for other ranks has become vain, and whom to blame."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

from rsdist.errors import DistError, DistTimeoutError, PeerLostError

if TYPE_CHECKING:
    from rsdist.control.peers import Peers

logger = logging.getLogger("rsdist")

ANSWER_TIME = 1.0
"""Seconds that a living rank may take to say how far it has come."""

# A rank may end right after a call that the others are still finishing.
_GRACE = 0.5


def name_ranks(ranks: Iterable[int]) -> str:
    *first, last = map(str, sorted(ranks))
    return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"


def warning_time(timeout: float) -> float:
    """How long a wait lasts before a warning says whom it is for."""
    return min(timeout / 2, 60.0)


class Deadline:
    """One wait for other ranks. The waiter calls `check` now and then, which ends a vain wait.

    Args:
        peers: The group.
        what: The operation, for messages.
        partners: For a send or a receive, the ranks that could end the wait. None for a
            collective, which needs every member.
        timeout: Instead of the group's.
        cause: For a send or a receive, what to suggest if no rank has stopped answering.
    """

    def __init__(
        self,
        peers: "Peers",
        what: str,
        partners: Sequence[int] | None = None,
        timeout: float | None = None,
        cause: str = "",
    ) -> None:
        self._peers, self._what, self._partners, self._cause = peers, what, partners, cause
        self._timeout = timeout or peers.timeout
        self.start = time.monotonic()
        self._warned = False
        self._question: str | None = None

    def check(self, missing: Sequence[int] = ()) -> None:
        """Raises if the group has failed, a needed rank is gone, or time is up."""
        peers, now = self._peers, time.monotonic()
        waited = now - self.start
        if self._partners is None:
            peers.waits_until = now + _GRACE
        peers.raise_if_failed(self._what)
        if waited > _GRACE:
            self._check_for_losses(now)
        if waited > self._timeout:
            ranks, detail = self.suspects(missing)
            peers.raise_if_failed(self._what)
            self._fail(
                DistTimeoutError,
                f"timed out after {self._timeout:g} s waiting for {name_ranks(ranks)}{detail}",
                ranks,
            )
        if waited > warning_time(self._timeout) and not self._warned:
            self._warned = True
            ranks, detail = self.suspects(missing)
            if self._partners is not None:
                # The control's own thread may be the one that checks, and cannot wait for answers.
                self._question = peers.start_asking("progress")
            logger.warning(
                "rsdist: %s has waited %.0f s for %s%s. It gives up at %g s.",
                *(self._what, waited, name_ranks(ranks), detail, self._timeout),
            )

    def _needed(self) -> Sequence[int]:
        return self._peers.others if self._partners is None else self._partners

    def _left_early(self, now: float) -> list[int]:
        peers, needed = self._peers, self._needed()
        if self._partners is None:
            return [rank for rank in needed if peers.left.get(rank, peers.calls) < peers.calls]
        # What a sender wrote before it left may still be arriving.
        settled = now - peers.last_left > 4 * _GRACE
        return list(needed) if settled and all(rank in peers.left for rank in needed) else []

    def _check_for_losses(self, now: float) -> None:
        peers = self._peers
        dead = [
            rank
            for rank in self._needed()
            if rank not in peers.left
            and now - peers.control.lost.get(peers.members[rank], now) > _GRACE
        ]
        if ranks := [peers.members[rank] for rank in dead or self._left_early(now)]:
            how = "died or lost the network" if dead else "left the group before this call"
            self._fail(PeerLostError, f"failed: {name_ranks(ranks)} {how}", ranks)

    def suspects(self, missing: Sequence[int] = ()) -> tuple[list[int], str]:
        """Those who hold the group up, as against those who only wait for them in turn."""
        peers = self._peers
        if self._partners is not None:
            return self._suspects_of_a_transfer(self._partners)
        peers.waits_until = time.monotonic() + ANSWER_TIME + _GRACE
        progress = peers.progress()
        reasons, unlinked = {}, set(peers.control.unlinked())
        for rank in peers.others:
            if peers.members[rank] in unlinked and rank not in missing:
                continue  # During start-up it could not be asked.
            answer = progress.get(rank)
            if answer is None and rank not in peers.left:
                reasons[rank] = "does not answer"
            elif answer and answer.calls < peers.calls and not answer.waiting:
                reasons[rank] = f"is alive, and has made {answer.calls} of {peers.calls} calls"
        ranks = list(reasons) or missing or peers.others or [peers.rank]
        detail = "; ".join(f"rank {peers.members[rank]} {why}" for rank, why in reasons.items())
        return [peers.members[rank] for rank in ranks], f" ({detail})" if detail else ""

    def _suspects_of_a_transfer(self, partners: Sequence[int]) -> tuple[list[int], str]:
        """The partners, unless they answer and may in turn be waiting for a rank that does not."""
        peers = self._peers
        answered = peers.progress(self._question) if self._question else peers.others
        silent = [r for r in peers.others if r not in answered and r not in peers.left]
        ranks = [rank for rank in partners if rank in silent] or silent or partners
        why = "it does not answer" if silent else self._cause
        return [peers.members[rank] for rank in ranks], f" ({why})" if why else ""

    def _fail(self, kind: type[DistError], text: str, ranks: list[int]) -> NoReturn:
        error = kind(f"{self._what} {text}.", ranks)
        self._peers.fail(error)
        raise error
