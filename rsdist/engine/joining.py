"""The one rule for whether a new group uses the process's job or starts one of its own."""

import sys
from dataclasses import dataclass, replace

from rsdist import identity as identities
from rsdist.backends.config import BackendConfig, agree
from rsdist.backends.xla import gpus
from rsdist.identity import Identity
from rsdist.runtime import job as jobs
from rsdist.runtime.job import Job
from rsdist.stores import Store

DEFAULT_MASTER_ADDR, DEFAULT_MASTER_PORT = "localhost", 29500


@dataclass(frozen=True)
class Rendezvous:
    """Where `size` ranks find each other. With no place given, it is the launcher's.

    Attributes:
        is_world: Whether the group stands for the whole process, so that the sampler and
            `watchdog` follow its ranks.
        prepares_jax: Whether the ranks also share out the GPUs, taking `gpu` if that is given,
            and make `jax.devices()` span them where the backend needs that.
    """

    rank: int
    size: int
    init_method: str | None = None
    store: Store | None = None
    master_addr: str | None = None
    master_port: int | None = None
    is_world: bool = False
    prepares_jax: bool = False
    gpu: int | None = None


def join(where: Rendezvous, config: BackendConfig, timeout: float) -> tuple[Job, bool]:
    """The job of these ranks, and whether it is a new one, which ends with the group.

    The process's job serves if it has the same ranks, and the group is the world or names no other
    place to meet.
    """
    job, identity = jobs.current(), _identity(where)
    if job and (job.peers.rank, job.peers.size) == (where.rank, where.size):
        if where.is_world or (where.store is None and job.identity == identity):
            return job, False
    elif job and where.prepares_jax:
        raise ValueError(
            f"rsdist.initialize() made this rank {job.peers.rank} of {job.peers.size}. "
            "Leave out rank and world_size, or call rsdist.shutdown() first."
        )
    new = Job(identity, timeout, where.init_method, where.store, config.address)
    return jobs.make_current(new) if where.is_world and job is None else new, True


def prepare_jax(job: Job, where: Rendezvous, config: BackendConfig, timeout: float) -> None:
    # First, since only some backends start JAX: ranks that disagree would wait in vain.
    with job.together("creating a group"):
        agree(job.peers, config, timeout)
    if "torch" in sys.modules:
        gpus.leave_memory_to_others()
    job.share_gpus(where.gpu)
    if config.label not in ("shm", "mpi"):
        job.span_jax(shared_memory=config.name in ("gloo", "shm"))


def _identity(where: Rendezvous) -> Identity:
    if where.store is not None and not where.is_world:
        return Identity(where.rank, where.size, None, None)
    known = identities.given(where.rank, where.size)
    has_master = where.master_addr or where.master_port
    if where.is_world or not (has_master or (known.launcher is None and jobs.current() is None)):
        return known
    return replace(
        known,
        master_addr=where.master_addr or known.master_addr or DEFAULT_MASTER_ADDR,
        master_port=where.master_port or known.master_port or DEFAULT_MASTER_PORT,
    )
