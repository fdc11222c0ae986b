"""Ends a process whose compiled step hangs, since nothing can raise inside one."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

from rsdist.control.peers import Peers
from rsdist.runtime import job
from rsdist.timeouts import as_seconds

EXIT_STATUS = 124
"""What `timeout(1)` exits with."""

# Ranks whose own watchdogs fire a little later should still get an answer from this one.
_LINGER = 1.5


@contextlib.contextmanager
def watchdog(seconds: float | timedelta) -> Iterator[None]:
    """Ends the process with status 124 unless the block finishes in time.

    Before that it names the ranks that did not reach this block, and prints the stack of every
    thread. All ranks must enter the same blocks in the same order. JAX returns before a step has
    run, so wait for a result inside the block, and allow for compilation in the first.

    Args:
        seconds: How long the block may take.
    """
    limit, current = as_seconds(seconds), job.current()
    peers = current.steps if current else None
    if peers:
        peers.calls += 1
    timer = threading.Timer(limit, _bark, (peers, limit))
    timer.daemon = True
    timer.start()
    try:
        yield
    except Exception as error:
        # A dead neighbour makes Gloo raise, in words that name no rank.
        if peers and (dead := _dead(peers)):
            error.add_note(f"rsdist: {'; '.join(dead.values())}.")
        raise
    finally:
        timer.cancel()


def _dead(peers: Peers) -> dict[int, str]:
    lost = tuple(peers.mesh.lost)
    return {rank: f"rank {rank} died" for rank in lost if rank not in peers.left}


def _absentees(peers: Peers) -> list[str]:
    progress = peers.progress()
    reasons = _dead(peers)
    for rank in set(peers.others) - set(reasons):
        if rank in peers.left:
            if peers.left[rank] < peers.calls:
                reasons[rank] = f"rank {rank} exited after step {peers.left[rank]}"
        elif rank not in progress:
            reasons[rank] = f"rank {rank} does not answer"
        elif progress[rank].calls < peers.calls:
            reasons[rank] = f"rank {rank} did not reach it, and is at step {progress[rank].calls}"
    return [reasons[rank] for rank in sorted(reasons)]


def _bark(peers: Peers | None, limit: float) -> None:
    try:
        report = f"rsdist.watchdog: the step did not finish in {limit:g} s"
        if peers and peers.others:
            causes = "; ".join(_absentees(peers)) or "every rank reached it"
            report = f"{report} on rank {peers.rank}. It is step {peers.calls}: {causes}"
            peers.post(peers.others, "leaving", peers.calls)
        print(f"{report}.", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(2)
        sys.stdout.flush()
        time.sleep(_LINGER if peers and peers.others else 0)
    finally:
        os._exit(EXIT_STATUS)
