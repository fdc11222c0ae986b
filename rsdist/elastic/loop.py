"""Calls the training function in one world after another."""

import contextlib
import ctypes
import gc
import inspect
import platform
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import jax
from jax.extend import backend as jax_backend

from rsdist import identity as identities
from rsdist.control.blame import absence, describe, name_ranks
from rsdist.control.waits import Inquiry, waits_of
from rsdist.elastic import comparison
from rsdist.elastic.member import Member, interrupt
from rsdist.elastic.restart import StepWatch
from rsdist.elastic.snapshot import Snapshot
from rsdist.engine import Rendezvous, group_of, open_group, options
from rsdist.errors import DistError, DistTimeoutError, MismatchError, PeerLostError
from rsdist.identity import Identity
from rsdist.leaves import loaded
from rsdist.runtime import job as jobs
from rsdist.runtime import transport_errors
from rsdist.runtime.jax import orbax
from rsdist.runtime.job import Job
from rsdist.runtime.preemption import sigterm
from rsdist.stores import Store
from rsdist.timeouts import as_seconds

T = TypeVar("T")
Train = Callable[[Any, Callable[[Any], None]], T]

# How long unfinished calls of a world that has ended may hold up the next.
_PATIENCE = 2.0
# How long after a transport's error the news of a loss may come.
_NOTICE = 3.0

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
        state: Host or replicated arrays, in any objects that can be pickled. Rank 0's is used.
        timeout: How long to wait for a rank that is alive. The default is 30 minutes.

    Returns:
        What `train` returned, once it has returned on all ranks. The last world stays initialized.

    Raises:
        PeerLostError: Too few ranks remain. Its `state` is this rank's last committed one.
        MismatchError: `train` has returned on this rank, and another waits for it in a collective.
        ValueError: From `commit`, if the state is sharded, differs between the ranks, or holds
            NumPy arrays that overlap.
        TypeError: A part of the state cannot be pickled.
        RuntimeError: torch's default group is on a backend of torch's, or was made before `run`.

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
    snapshot = Snapshot(state)
    with contextlib.closing(Member(name, seconds, snapshot)) as member, sigterm.kept():
        try:
            return _train_to_the_end(train, snapshot, member, seconds)
        except BaseException as error:
            member.tell("leaving", name, f"it raised {type(error).__name__}")
            if isinstance(error, PeerLostError):
                error.state = snapshot.restore()  # type: ignore[attr-defined]
            raise


class _Admitting(BaseException):
    """Leaves `train` at a commit. A user's `except Exception` does not catch it."""


def _train_to_the_end(train: Train[T], snapshot: Snapshot, member: Member, timeout: float) -> T:
    while True:
        with member.next_world() as (identity, store):
            if member.failure and not (member.view.causes or member.view.lost):
                # No rank was lost. If that happens again before a commit, the program is at fault.
                if member.retried_at == snapshot.version:
                    raise member.failure
                member.retried_at = snapshot.version
            world = member.failure = None
            try:
                world = _World(_start_job(identity, store, member, timeout), snapshot, member)
                result = jax.block_until_ready(world.train(train))
                _await_the_others(world.job, member, timeout)
                return result
            except _Admitting:
                pass
            except Exception as error:
                member.failure = _as_loss(error, member, is_starting=world is None)
                if member.failure is None:
                    raise
                interrupt(member.failure)
            result = world = None
            _leave_world(member, timeout)


def _start_job(identity: Identity, store: Store, member: Member, timeout: float) -> Job:
    job = jobs.make_current(Job(identity, timeout, store=store))
    job.span_jax(shared_memory=True)
    member.steps = StepWatch(jax_backend.get_backend())
    if member.generation > 1:
        job.distinguish_programs(str(member.generation))
    return job


def _await_the_others(job: Job, member: Member, timeout: float) -> None:
    """Raises if, at two looks in a row, they wait in a collective that this rank will not enter."""
    member.tell("done", member.name, member.generation)
    me, waiting = job.peers.rank, set[tuple[int, str, int | None]]()
    while not member.is_over(0.5):
        if job.compiled:
            job.compiled.drain(timeout)
        before, rows = waiting, Inquiry(job.peers.control, sampling=None).rows()
        waiting = {
            (rank, wait.what, wait.call)
            for rank, row in rows.items()
            for wait in waits_of(row)
            if wait.kind in ("collective", "step") and me in wait.awaited(rows)
        }
        if ranks := {rank for rank, *_ in before & waiting}:
            raise MismatchError(
                f"`train` has returned on rank {me}, which is awaited in a collective "
                f"by {name_ranks(ranks)}. All ranks must make the same steps and commits.",
                [me],
            )


class _World:
    def __init__(self, job: Job, snapshot: Snapshot, member: Member | None) -> None:
        self.job, self._snapshot, self._member = job, snapshot, member
        self._peers = job.view(job.unique_name("commits", ()), job.peers.members, job.peers.timeout)
        self._commits = 0

    def train(self, train: Train[T]) -> T:
        self._refuse_other_groups()
        lost = self._agree()
        if self._member and self._peers.rank == 0:
            self._member.tell("training", self._member.generation, lost)
        result: Any = train(self._snapshot.restore(), self._commit)
        if inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result):
            raise TypeError(
                f"`train` gave {result!r}, which would run only after rsdist.elastic.run. "
                "Write it without `yield` and `async`, and report progress through a callback."
            )
        return result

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
        self._refuse_other_groups()
        self._commits += 1
        # Where other ranks show a difference too, further devices are read ever more rarely.
        snapshot.replace(state, self._peers.size == 1 or self._commits.bit_count() == 1)
        own = snapshot.checksum() if self._peers.size > 1 else 0
        sums, joining = zip(
            *self._exchange("commit", [own, member and member.view.joining]), strict=True
        )
        if len(set(sums)) > 1:
            comparison.refuse_differences(self._exchange("commit", snapshot.summarize()))
        if any(joining):
            raise _Admitting
        if member and (interruption := member.interruption):
            raise interruption

    def _exchange(self, what: str, body: Any) -> list[Any]:
        self._peers.calls += 1
        return self._peers.exchange(what, body)

    def _refuse_other_groups(self) -> None:
        world = _torchs_world() if self._member else None
        if world is not None and not ((group := group_of(world)) and group.job is self.job):
            raise RuntimeError(
                "torch's default group would not survive a lost rank, since rsdist cannot end its "
                'calls. Import rsdist.torch, and call init_process_group("rsdist") inside `train`.'
            )


def _torchs_world() -> Any:
    return next((group.WORLD for group in loaded("torch.distributed", "group")), None)


def _as_loss(error: Exception, member: Member, is_starting: bool) -> DistError | None:
    """The error as the loss of a rank, or None if it is the program's own."""
    if is_starting and isinstance(error, ConnectionError | PeerLostError | DistTimeoutError):
        # Only rsdist has run so far, and no group may be there yet to record a failure.
        kind = type(error) if isinstance(error, DistError) else PeerLostError
        return kind(str(error), getattr(error, "ranks", ()))
    # A new object, since the traceback's arrays would keep the old world's threads.
    typed = transport_errors.typed(error, lambda: member.interruption or _absence(), _NOTICE)
    return typed if isinstance(typed, PeerLostError | DistTimeoutError) else None


def _absence() -> PeerLostError | None:
    """The ranks know of a lost machine long before the launchers give it up."""
    rows = Inquiry(job.peers.control, sampling=None).rows() if (job := jobs.current()) else {}
    lost = {rank: absence(row) for rank, row in rows.items() if "calls" not in row}
    return PeerLostError(f"the world has ended: {describe(lost)}.", lost) if lost else None


def _leave_world(member: Member, timeout: float) -> None:
    for save in orbax.saves():
        # It could write into the next world's save of that step. Its own `join` raises its error.
        threading.Thread.join(save, timeout)
    if member.steps and member.steps.is_on_gpus and not member.view.outcome:
        member.restart("cannot join another world on the same GPUs")
    if job := jobs.current():
        if job.compiled:
            # A step that is still queued would send to the next world.
            job.compiled.drain(timeout)
        job.close(_PATIENCE)
    if group_of(_torchs_world()):
        sys.modules["torch.distributed"].destroy_process_group()
    job = member.steps = None
    jax_backend.clear_backends()  # A world that failed to start may have left its own.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # Each world has new threads, and glibc keeps what they free in up to 8 arenas a core.
        ctypes.CDLL(None).malloc_trim(0)
