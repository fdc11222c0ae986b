"""Calls the training function in one world after another."""

import contextlib
import ctypes
import gc
import os
import platform
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import jax
from jax.extend import backend as jax_backend

from rsdist import identity as identities
from rsdist.backends.xla import gpus
from rsdist.backends.xla.gpu_share import even_share
from rsdist.elastic.member import Member, interrupt
from rsdist.elastic.snapshot import Snapshot, refuse_differences
from rsdist.engine import Rendezvous, open_group, options
from rsdist.errors import DistError, DistTimeoutError, PeerLostError
from rsdist.runtime import job as jobs
from rsdist.runtime.job import Job
from rsdist.runtime.watchdog import typed_error
from rsdist.timeouts import as_seconds

T = TypeVar("T")
Train = Callable[[Any, Callable[[Any], None]], T]

# How long unfinished calls of a world that has ended may hold up the next.
_PATIENCE = 2.0

_has_run = False


def run(train: Train[T], state: Any, *, timeout: float | timedelta | None = None) -> T:
    """Runs `train(state, commit)` on all ranks, and again whenever ranks are lost or join.

    It initializes, as `rsdist.initialize` does. Ranks can be lost or join only under `rsdist run`
    with `--min-ranks` or `--nnodes MIN:MAX`. Elsewhere `train` is called once.

    Args:
        train: Gets the newest committed state, whose arrays are NumPy's, and returns the result.
            It must make all that depends on the world: the sampler, the mesh, a process group.
            `commit(state)` keeps a copy in memory, and admits new ranks. All ranks call it at the
            same steps, with the same state. An axis that `rsdist.replicate` added is removed.
        state: A pytree of host or replicated arrays and plain data. Rank 0's is used.
        timeout: How long to wait for a rank that is alive. The default is 30 minutes.

    Returns:
        What `train` returned, once it has returned on all ranks. The last world stays initialized.

    Raises:
        PeerLostError: Too few ranks remain. Its `state` is this rank's last committed one.
        ValueError: From `commit`, if the state is sharded or differs between the ranks.

    Examples:
        >>> def train(state, commit):
        ...     for step in range(state["step"], 3):
        ...         state = {"step": step + 1, "total": state["total"] + 10}
        ...         commit(state)
        ...     return state
        >>> rsdist.elastic.run(train, {"step": 0, "total": 0})
        {'step': 3, 'total': 30}
        >>> rsdist.shutdown()
    """
    global _has_run
    seconds, name = as_seconds(timeout), identities.variable(identities.MEMBER_VARIABLE)
    if name is None:
        jobs.initialize(seconds)
        return _World(jobs.current(), Snapshot(state), None).train(train)  # type: ignore[arg-type]
    if _has_run:
        raise RuntimeError(
            "rsdist.elastic.run can be called once in an elastic job, since a new rank would join "
            "the first call. Put all phases in one `train`, and keep the phase in the state."
        )
    _has_run = True
    _keep_own_gpus()
    with contextlib.closing(Member(name, seconds, Snapshot(state))) as member:
        snapshot = member.snapshot
        try:
            return _train_to_the_end(train, snapshot, member, seconds)
        except BaseException as error:
            member.leave(f"it raised {type(error).__name__}")
            if isinstance(error, PeerLostError):
                error.state = snapshot.restore()  # type: ignore[attr-defined]
            raise


class _Admitting(BaseException):
    """Leaves `train` at a commit. A user's `except Exception` does not catch it."""


def _train_to_the_end(train: Train[T], snapshot: Snapshot, member: Member, timeout: float) -> T:
    blamed: Sequence[int] = ()
    unexplained: DistError | None = None
    retried_at = None
    while True:
        with member.next_world(blamed) as (identity, store):
            if unexplained and not (member.view.causes or member.view.lost):
                # No rank was lost. If that happens again before a commit, the program is at fault.
                if retried_at == snapshot.version:
                    raise unexplained
                retried_at = snapshot.version
            try:
                job = jobs.make_current(Job(identity, timeout, store=store))
                job.span_jax(shared_memory=True)
                if member.generation > 1:
                    job.distinguish_programs(str(member.generation))
                result = _World(job, snapshot, member).train(train)
                jax.block_until_ready(result)
                member.finish()
                return result
            except _Admitting:
                blamed, unexplained = (), None
            except Exception as error:
                failure = _as_loss(error, member)
                if failure is None:
                    raise
                # A new object, since the traceback's arrays would keep the old world's threads.
                blamed, unexplained = failure.ranks, type(failure)(str(failure), failure.ranks)
                interrupt(unexplained)
                del failure
            result = job = None  # type: ignore[assignment]
            _leave_world(timeout)


class _World:
    def __init__(self, job: Job, snapshot: Snapshot, member: Member | None) -> None:
        self._job, self._snapshot, self._member = job, snapshot, member
        self._peers = job.view(job.unique_name("commits", ()), job.peers.members, job.peers.timeout)
        self._commits = 0

    def train(self, train: Train[T]) -> T:
        lost = self._agree()
        if self._member and self._peers.rank == 0:
            self._member.report_training(lost)
        return train(self._snapshot.restore(), self._commit)

    def _agree(self) -> float | None:
        """Gives all ranks the newest state, and returns its age if it is not the initial one."""
        snapshot, peers, start = self._snapshot, self._peers, time.monotonic()
        held = self._exchange(
            "agreeing on the state", [snapshot.version, start - snapshot.taken_at]
        )
        versions = [version for version, _ in held]
        source = versions.index(newest := max(versions))
        if peers.size > 1 and (newest < 0 or min(versions) < newest):
            where = Rendezvous(peers.rank, peers.size, is_world=True)
            group = open_group(where, options.apply(None, "gloo"), peers.timeout)
            snapshot.take_from(source, group.communicator())
            snapshot.version = max(newest, 0)
            group.close()
        snapshot.version, snapshot.taken_at = max(newest, 0), time.monotonic()
        return None if newest < 0 else held[source][1] + snapshot.taken_at - start

    def _commit(self, state: Any) -> None:
        """Keeps a copy of `state` in memory. It raises if the world is about to change."""
        snapshot, member = self._snapshot, self._member
        self._commits += 1
        compare = self._commits.bit_count() == 1  # Ever more rarely, as it costs time.
        snapshot.replace(state, compare)
        if compare:
            refuse_differences(self._exchange("commit", snapshot.summary()))
        if member and any(self._exchange("commit", member.view.joining)):
            raise _Admitting
        if member and (interruption := member.interruption):
            raise interruption

    def _exchange(self, what: str, body: Any) -> list[Any]:
        self._peers.calls += 1
        return self._peers.exchange(what, body)


def _as_loss(error: Exception, member: Member) -> DistError | None:
    """The error as the loss of a rank, if it may follow from one."""
    job = jobs.current()
    typed = error if isinstance(error, DistError) else job and typed_error(job, error)
    if isinstance(typed, PeerLostError | DistTimeoutError):
        return typed
    if isinstance(error, ConnectionError) and not member.interruption:
        time.sleep(0.5)  # A rank that dies while a world is formed may refuse a connection.
    if member.interruption is None and "gloo" in str(error).lower() and typed is None:
        return DistTimeoutError(str(error))  # It gives up by itself on a rank that is late.
    return member.interruption


def _leave_world(timeout: float) -> None:
    if job := jobs.current():
        if job.compiled:
            # A step that is still queued would send to the next world.
            job.compiled.drain(timeout)
        job.close(_PATIENCE)
    del job
    jax_backend.clear_backends()  # A world that failed to start may have left its own.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # Each world has new threads, and glibc keeps what they free in up to 8 arenas a core.
        ctypes.CDLL(None).malloc_trim(0)


def _keep_own_gpus() -> None:
    """Survivors would otherwise share out the GPUs of a lost rank, which its replacement needs."""
    gpus.leave_memory_to_others()
    if count := len(gpus.visible()):
        slot, slots = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        taken = even_share([[*map(str, range(count))]] * slots, slot)
        os.environ.setdefault("JAX_LOCAL_DEVICE_IDS", ",".join(map(str, taken)))
