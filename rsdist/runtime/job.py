"""This process's place in a job: its store, its connections to the others, and its JAX world."""

import contextlib
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import jax

from rsdist import _jax_private
from rsdist import identity as identities
from rsdist.backends.xla.coordination import outlast_other_machines
from rsdist.backends.xla.gpu_share import GpuShare
from rsdist.control import address as addresses
from rsdist.control import bootstrap, descriptors
from rsdist.control.peers import Peers
from rsdist.errors import BackendUnavailableError, DistError
from rsdist.identity import Identity
from rsdist.runtime import rendezvous
from rsdist.runtime.compiled import monitor
from rsdist.runtime.compiled.steps import CompiledSteps
from rsdist.runtime.jax import calls, world
from rsdist.runtime.jax.patches import Patches, at_jaxs_exit
from rsdist.runtime.jax.world import JaxWorld
from rsdist.runtime.preemption import Preemption, sigterm
from rsdist.status.reporter import SWITCH, Reporter
from rsdist.status.stacks import printable
from rsdist.stores import Store
from rsdist.system import require_unix
from rsdist.timeouts import DEFAULT_TIMEOUT, as_seconds

# How long unfinished calls may hold up the exit after an uncaught exception.
_PATIENCE_AFTER_ERROR = 2.0

_open: list["Job"] = []


class Job:
    """Connects to every other rank, through `store` or else through `init_method`.

    Attributes:
        store: Where the ranks met.
        peers: All ranks.
        identity: As given, with the place on this machine filled in.
        machines: For each rank, a name of its machine.
        patches: All that the job has changed in JAX.
        groups: How to close each open group, given the seconds to wait for its unfinished calls.
        steps: All ranks again, with `watchdog` blocks counted as their calls.
        compiled: What carries compiled steps through shared memory, if anything does.
        why_on_gloo: Else why not.
    """

    def __init__(
        self,
        identity: Identity,
        timeout: float,
        init_method: str | None = None,
        store: Store | None = None,
        address: str | None = None,
    ) -> None:
        self.groups: list[Callable[[float], None]] = []
        self.patches = Patches()
        self._views: list[Peers] = []
        self._names: Counter[str] = Counter()
        self._gpu_share: GpuShare | None = None
        self.jax_world: JaxWorld | None = None
        self._jax_calls: calls.Answers | None = None
        self._answers_preemption = False
        self.compiled: CompiledSteps | None = None
        self.why_on_gloo = "neither rsdist.initialize() nor the gloo backend has joined JAX's world"
        if store is None and identities.variable(identities.MEMBER_VARIABLE) and not _current:
            raise DistError(
                "In an elastic job, rsdist.elastic.run joins the ranks. Remove this call, or move "
                "it into the training function; or leave out --min-ranks and the range of --nnodes."
            )
        if (size := identity.world_size) > 1:
            require_unix("A job of several ranks")
            calls.refuse_encryption()
            # The control channel and the status entry; on rank 0 the store's server, if it is new.
            serves = identity.rank == 0 and store is None and "file:" not in str(init_method)
            descriptors.require(size + 6 + size * serves, identity.rank)
        with contextlib.ExitStack() as cleanup:
            reporter = None
            cleanup.push(self.patches)
            if identities.switch_variable(SWITCH) is not False:
                reporter = cleanup.enter_context(contextlib.closing(Reporter(identity)))
                self.patches.add_listener(reporter.activity.note_compilation)
            if store is None:
                store = rendezvous.open_store(init_method, identity, timeout)
                cleanup.callback(store.close)
            elif size > 1 and (fresh := rendezvous.without_stale_keys(store, identity, timeout)):
                store = cleanup.enter_context(fresh)
            self.store = store
            self.peers = bootstrap.connect(store, identity.rank, size, timeout, address)
            cleanup.callback(self.peers.control.close)
            cleanup.callback(self.peers.close)
            with self.peers.abandoning("start-up"):
                here = {"host": printable(socket.gethostname()), "pid": os.getpid()}
                here["machine"] = addresses.machine_fingerprint()
                processes = self.peers.exchange("start-up", here)
            self.machines = [each["machine"] for each in processes]
            self.identity = _located(identity, self.machines)
            if reporter:
                reporter.link(self.peers.control, processes)
            self._cleanup = cleanup.pop_all()
        self.steps = self._all("watchdog")
        _open.append(self)
        at_jaxs_exit(_close_all)

    @property
    def is_adopted(self) -> bool:
        """Whether the script has called `jax.distributed.initialize`, and so counts on the job."""
        return self._jax_calls is not None and self._jax_calls.was_called

    def unique_name(self, kind: str, members: Sequence[int]) -> str:
        """For a new group. Its members must ask for theirs of one kind in the same order."""
        name = f"{kind} {hash(tuple(members)):x}"
        self._names[name] += 1
        return f"{name} {self._names[name]}"

    def view(self, name: str, members: Sequence[int], timeout: float) -> Peers:
        return Peers(self.peers.control, name, members, timeout)

    def together(self, what: str) -> contextlib.AbstractContextManager[None]:
        """A block that all ranks enter. If one leaves it with an error, the others are told."""
        if self.peers.control.inherited:
            self.peers.raise_if_failed(what)
        self.peers.calls += 1
        return self.peers.abandoning(what)

    def share_gpus(self, gpu: int | None = None) -> None:
        """Takes `gpu` or an even share, unless this rank has its GPUs. All ranks call this."""
        if self._gpu_share is None:
            with self.together("start-up"):
                self._gpu_share = GpuShare(self.peers, gpu)
            self._cleanup.callback(self._gpu_share.close)

    def span_jax(self, shared_memory: bool = False) -> None:
        """Makes `jax.devices()` span the job, unless the program has. All ranks call this.

        Args:
            shared_memory: Whether that world's CPU programs may leave Gloo for shared memory.
        """
        self.share_gpus()
        if not jax.distributed.is_initialized():
            self.join_jax(shared_memory)
        if self.jax_world is not None and self._jax_calls is not None:
            self.jax_world.start()

    def join_jax(self, shared_memory: bool = True, even_alone: bool = False) -> JaxWorld | None:
        """Likewise, but it starts no backend, and it also serves a world that the program made."""
        self.share_gpus()
        is_ours, peers = not jax.distributed.is_initialized(), self.peers
        if is_ours and not self._answers_preemption:
            self._answers_preemption = True
            self._cleanup.enter_context(sigterm.kept())
            Preemption(view := self._all("preemption"), self.patches)
            self._cleanup.callback(view.close)
        has_same_ranks = is_ours or _jax_private.joined_world()[2:] == (peers.rank, peers.size)
        if self.jax_world is None and has_same_ranks and (peers.size > 1 or even_alone):
            with self.together("start-up"):
                self.jax_world = JaxWorld(self._all("backends"), self._attach, self.patches)
                if peers.size > 1:
                    self._open_compiled_steps(shared_memory)
                if is_ours:
                    self._jax_calls = calls.Answers(self._all("jax"), self.patches)
                    self._cleanup.callback(self._jax_calls.close)
                elif _jax_private.has_backends():
                    self.jax_world.start()
        return self.jax_world

    def set_timeout(self, seconds: float) -> None:
        """For the store and for all of the job's waits, but not for the groups that are open."""
        self.store.set_timeout(seconds)
        for peers in (self.peers, *self._views):
            peers.timeout = seconds

    def distinguish_programs(self, label: str) -> None:
        """Makes the programs of this JAX world unlike those of the process's earlier worlds.

        From 0.11 on, JAX counts a process's launches of equal programs, and Gloo hangs if the
        ranks' counts differ, as those of a survivor and a newcomer do.
        """

        def label_for(client: Any, devices: Sequence[Any]) -> str | None:
            return label if len({device.process_index for device in devices}) > 1 else None

        if jax.__version_info__ >= (0, 11):
            self.patches.apply(_jax_private.annotate_programs("rsdist_world", label_for))

    def close(self, patience: float | None = None) -> None:
        global _current
        if self in _open:
            _open.remove(self)
        if _current is self:
            _current = None
            identities.set_current(None)
        if self.peers.control.inherited:
            return
        patience = patience or self.peers.timeout
        with self._cleanup:
            while self.groups:
                self.groups.pop()(min(patience, calls.START_TIMEOUT))
            if self.jax_world is not None:
                self.jax_world.finish_starting()
                platforms = ["gpu"] if self.compiled else ["gpu", "cpu"]
                self.jax_world.finish_steps(min(patience, calls.START_TIMEOUT), platforms)
            if self.compiled is not None:
                compiled, self.compiled = self.compiled, None
                compiled.close(patience)
            self.patches.close()
            if self.jax_world is not None:
                self.jax_world.close()
            self.steps.close()

    def _all(self, name: str) -> Peers:
        self._views.append(self.view(name, self.peers.members, self.peers.timeout))
        return self._views[-1]

    def _open_compiled_steps(self, wanted: bool) -> None:
        peers = self._all(monitor.GROUP)
        try:
            with peers.abandoning("start-up"):
                self.compiled = CompiledSteps(
                    peers, None if wanted else self.why_on_gloo, self.patches
                )
        except BackendUnavailableError as error:
            self.why_on_gloo = str(error)
            peers.close()

    def _attach(self, client: Any) -> None:
        if (compiled := self.compiled) and self.jax_world:
            try:
                with compiled.peers.abandoning("start-up"):
                    compiled.attach(client, self.jax_world.gloo)
            except BackendUnavailableError as error:
                self.compiled, self.why_on_gloo = None, str(error)
                compiled.close(0)


def _located(identity: Identity, machines: list[str]) -> Identity:
    if identity.local_rank is not None and identity.local_world_size is not None:
        return identity
    here = [rank for rank, machine in enumerate(machines) if machine == machines[identity.rank]]
    local_rank = here.index(identity.rank) if identity.local_rank is None else identity.local_rank
    return replace(identity, local_rank=local_rank, local_world_size=len(here))


def _close_all() -> None:
    """At the exit. Other ranks may need the calls and steps that this one has queued."""
    with contextlib.ExitStack() as jobs:
        jobs.callback(outlast_other_machines)
        for job in _open:
            jobs.callback(job.close, _PATIENCE_AFTER_ERROR if hasattr(sys, "last_value") else None)


_current: Job | None = None


def current() -> Job | None:
    return _current


def make_current(job: Job) -> Job:
    global _current
    _current = job
    identities.set_current(job.identity)
    return job


def initialize(timeout: float | timedelta | None = None) -> None:
    """Joins the processes that a launcher started, so that `pmap` and `jax.devices()` span them.

    It works under `rsdist run`, `rsdist.spawn`, `torchrun`, `mpiexec` and `srun`, and under plain
    `python` as a world of one. The processes of a machine share its GPUs evenly. Call it before
    the first JAX computation; calling it again does nothing. A script may also call
    `jax.distributed.initialize`, before or after. As with that, JAX's backends start at their first
    use, so the number of CPU devices and `XLA_FLAGS` can still be set.

    Args:
        timeout: How long to wait for the other processes, now and in each collective of a compiled
            step on CPUs. The default is 30 minutes.

    Raises:
        DistTimeoutError: Some ranks did not come; it names them.
        PeerLostError: A rank died on the way.
        DistError: A global mesh was set before this call, and would keep this process's devices.
        BackendUnavailableError: JAX's settings ask for encrypted connections.

    Examples:
        >>> rsdist.initialize()
        >>> jax.process_count()  # under `rsdist run -n 4`, 4
        1
        >>> rsdist.shutdown()
    """
    seconds = as_seconds(timeout)
    if _current is not None and _current.is_adopted and timeout is not None:
        _current.set_timeout(seconds)
    job = _current or make_current(Job(identities.from_environment(), seconds))
    try:
        if job.peers.size > 1 and not jax.distributed.is_initialized():
            with job.peers.abandoning("start-up"):
                world.refuse_an_earlier_mesh()
        if joined := job.join_jax():
            joined.follow_other_ranks()
    except BaseException:
        job.close()
        raise


def adopt(jaxs_own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Under `rsdist run`, this takes the place of `jax.distributed.initialize`."""
    if identities.switch_variable(calls.SWITCH) is not False and not (
        jax.distributed.is_initialized() or _jax_private.has_backends()
    ):
        arguments, identity = calls.given(*args, **kwargs), identities.from_environment()
        calls.refuse_contradictions(arguments, identity.rank, identity.world_size)
        calls.choose_devices(arguments)
        seconds = as_seconds(arguments.get("initialization_timeout"), calls.START_TIMEOUT)
        is_new, job = _current is None, _current or make_current(Job(identity, seconds))
        try:
            job.join_jax(even_alone=True)
        except BaseException:
            job.close()
            raise
        if is_new:
            job.set_timeout(DEFAULT_TIMEOUT)
    # In a world of rsdist's, `calls.Answers` gets this. After a computation, JAX refuses it.
    jaxs_own(*args, **kwargs)


def shutdown() -> None:
    """Undoes `initialize`, and destroys the job's process groups.

    It does nothing if there is no job, and a program that simply ends need not call it. Either way,
    the calls and steps that this rank has queued finish first.

    Examples:
        >>> rsdist.initialize()
        >>> rsdist.shutdown()
        >>> jax.distributed.is_initialized()
        False
    """
    if _current is not None:
        _current.close()
