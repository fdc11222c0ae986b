"""Gives the failures of a compiled step their types, and ends a process whose step hangs."""

import contextlib
import faulthandler
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

from rsdist.control import verdicts
from rsdist.control.blame import Absence, find_absentees, lost_ranks
from rsdist.control.peers import Peers
from rsdist.errors import DistError, PeerLostError
from rsdist.runtime import job
from rsdist.timeouts import as_seconds

EXIT_STATUS = 124
"""What `timeout(1)` exits with."""

# Ranks whose own watchdogs fire a little later should still get an answer from this one.
_LINGER = 1.5
_NOTICE = 0.5
_ABSENCES = {
    Absence.DIED: "died",
    Absence.LEFT: "exited after step {}",
    Absence.SILENT: "does not answer",
    Absence.BEHIND: "did not reach it, and is at step {}",
}
_TRANSPORT_ERROR = re.compile(r"\b(gloo|nccl)", re.IGNORECASE)


@contextlib.contextmanager
def watchdog(seconds: float | timedelta) -> Iterator[None]:
    """Raises the failure of a compiled step as a `DistError`, and ends the process on a hang.

    If the block does not finish in time, it names the ranks that did not reach it, prints the stack
    of every thread, and exits with status 124. All ranks must enter the same blocks in the same
    order. JAX returns before a step has run, so wait for a result inside the block, and allow for
    compilation in the first.

    Args:
        seconds: How long the block may take.

    Raises:
        MismatchError: The ranks' steps differ, and went through shared memory.
        PeerLostError: A step failed, on any transport, and a rank is known to have died or left.
        DistTimeoutError: A collective in shared memory waited for longer than the job's timeout.

    Examples:
        >>> step = jax.pmap(lambda x: rsdist.all_reduce(x, "i"), "i")
        >>> with rsdist.watchdog(60):
        ...     step(jnp.ones(1)).tolist()
        [1.0]
    """
    limit, current = as_seconds(seconds), job.current()
    peers = current.steps if current else None
    if peers:
        peers.calls += 1
    finished = threading.Event()
    threading.Thread(target=_watch, args=(finished, peers, limit), daemon=True).start()
    try:
        yield
    except Exception as error:
        if (
            current
            and not isinstance(error, DistError)
            and (verdict := typed_error(current, error))
        ):
            raise verdict from error
        if peers and (dead := _dead(peers)):
            error.add_note(f"rsdist: {'; '.join(dead.values())}.")
        raise
    finally:
        finished.set()


def _watch(finished: threading.Event, peers: Peers | None, limit: float) -> None:
    # In waits of a second at most, so that a suspension of the job uses up only one.
    waits = math.ceil(limit)
    if not any(finished.wait(limit / waits) for _ in range(waits)):
        _report_and_exit(peers, limit)


def typed_error(current: job.Job, error: Exception) -> DistError | None:
    """XLA chooses the type of a step's error, so only its text says where it came from."""
    text, peers = str(error), current.steps
    failure = current.compiled and current.compiled.peers.failure
    if failure and f"rsdist.{type(failure).__name__}: " in text:
        return type(failure)(str(failure), failure.ranks)
    if not _TRANSPORT_ERROR.search(text):
        return None
    # The transport may notice a closed connection a moment before the control channel does.
    deadline = time.monotonic() + _NOTICE
    while not _dead(peers) and time.monotonic() < deadline:
        time.sleep(0.01)
    # A rank that has left may only have got the same error sooner.
    lost = _dead(peers) or {rank: f"rank {rank} exited" for rank in tuple(peers.left)}
    if not lost:
        return None
    message = f"A compiled step failed: {'; '.join(lost.values())}."
    verdicts.record(peers.control, message, sorted(lost))
    return PeerLostError(message, sorted(lost))


def _dead(peers: Peers) -> dict[int, str]:
    return {rank: f"rank {rank} died" for rank in lost_ranks(peers)}


def _absentees(peers: Peers) -> dict[int, str]:
    found = find_absentees(peers).items()
    return {rank: f"rank {rank} {_ABSENCES[why].format(steps)}" for rank, (why, steps) in found}


def _report_and_exit(peers: Peers | None, limit: float) -> None:
    try:
        report = f"rsdist.watchdog: the step did not finish in {limit:g} s"
        if peers and peers.others:
            absent = _absentees(peers)
            causes = "; ".join(absent.values()) or "every rank reached it"
            report = f"{report} on rank {peers.rank}. It is step {peers.calls}: {causes}"
            verdicts.record(peers.control, f"{report}.", list(absent))
            peers.post(peers.others, "leaving", peers.calls)
        print(f"{report}.", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(2)
        sys.stdout.flush()
        time.sleep(_LINGER if peers and peers.others else 0)
    finally:
        os._exit(EXIT_STATUS)
