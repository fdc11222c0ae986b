"""Makes the group that torch asks for in `init_process_group` and `new_group`."""

from typing import Any

import torch
import torch.distributed as dist

from rsdist import identity as identities
from rsdist.backends.config import BackendConfig, require
from rsdist.backends.xla import gpus
from rsdist.compat import options
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine.group import Connection
from rsdist.engine.names import Backend
from rsdist.runtime import job as jobs
from rsdist.stores import as_store
from rsdist.timeouts import as_seconds
from rsdist.torch.group import TorchGroup


def create_group(request: Any, pg_options: Any) -> TorchGroup:
    """torch calls this on the members only.

    Args:
        request: torch's record of the store, the ranks and the timeout.
        pg_options: The user's: a backend's name, a `ProcessGroupGloo.Options` or None. From
            `rsdist.torch.link`, a running group to borrow.
    """
    if isinstance(pg_options, ProcessGroup):
        return TorchGroup(pg_options, owned=False)
    timeout, world = as_seconds(request.timeout), dist.group.WORLD
    if isinstance(world, TorchGroup):
        parent = world._rsdist_group
        inherited = parent.backend, parent._config
        backend, backend_config = inherited if pg_options is None else _read(pg_options)
        parent._require(backend_config)
        ranks = list(request.global_ranks_in_group)
        group = TorchGroup(parent._subgroup(ranks, backend, backend_config, timeout), owned=True)
        if world._on_gpus is not None:
            group.start_nccl()
        return group
    root = _connect(request, *_read(pg_options), timeout, is_default=world is None)
    group = TorchGroup(root, owned=True)
    if _all_have_gpus(root):
        # JAX only carries the tensors here, so the GPU's memory is left to torch.
        gpus.leave_memory_to_others()
        group.start_nccl()
    return group


def _read(pg_options: Any) -> tuple[Backend, BackendConfig]:
    if isinstance(pg_options, str):
        return (backend := Backend(pg_options)), BackendConfig(backend.value)
    return Backend.GLOO, options.apply(pg_options, Backend.GLOO.value)


def _connect(
    request: Any, backend: Backend, backend_config: BackendConfig, timeout: float, is_default: bool
) -> ProcessGroup:
    """torch's default group is also the process's job, which the sampler and `watchdog` ask."""
    rank, size = request.group_rank, request.group_size
    require(backend_config.name, rank, size)
    job = jobs.current() if is_default else None
    owns_job = job is None or (job.peers.rank, job.peers.size) != (rank, size)
    if job is None or owns_job:
        identity = jobs.placed(identities.current(), rank, size)
        job = jobs.Job(
            identity, timeout, store=as_store(request.store), address=backend_config.address
        )
        if is_default and jobs.current() is None:
            jobs.make_current(job)
    group = ProcessGroup(rank, size, backend)
    group._start(Connection(job, range(size), timeout, owns_job), backend_config)
    return group


def _all_have_gpus(group: ProcessGroup) -> bool:
    usable = torch.cuda.is_available() and gpus.why_unusable() is None
    return bool(group.all_reduce(usable, "min"))
