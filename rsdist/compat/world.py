"""The default group: making it, making subgroups of it, and destroying them."""

import functools
import operator
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ParamSpec

from rsdist import identity as identities
from rsdist.backends.config import BackendConfig, agree, require
from rsdist.backends.xla import gpus
from rsdist.compat import options, torch_link
from rsdist.compat.config import DistributedConfig
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine import names
from rsdist.engine.group import Connection
from rsdist.engine.names import Backend
from rsdist.errors import NotInitializedError
from rsdist.runtime import job as jobs
from rsdist.stores import PrefixStore, as_store

P = ParamSpec("P")

NON_GROUP_MEMBER = -100


class _Groups:
    """`group.WORLD` is the default group, or None before init.

    `group.NON_GROUP_MEMBER` is what `new_group` returns to the ranks that it leaves out.
    """

    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER = NON_GROUP_MEMBER


group = GroupMember = _Groups()
_subgroups: list[ProcessGroup] = []


def default_group(what: str) -> ProcessGroup:
    if group.WORLD is None:
        raise NotInitializedError(
            f"{what} needs a process group. Call rsdist.compat.init_process_group() first."
        )
    return group.WORLD


def _refusing_rstorch_order(init: Callable[P, ProcessGroup]) -> Callable[P, ProcessGroup]:
    """rstorch takes world_size and rank where torch takes timeout and world_size."""

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> ProcessGroup:
        if len(args) == 4 and "rank" not in kwargs and isinstance(args[2], int):
            raise TypeError(
                "init_process_group takes timeout third, as torch does. Write init_process_group("
                "{!r}, {!r}, world_size={}, rank={}).".format(*args)
            )
        return init(*args, **kwargs)

    return checked


@_refusing_rstorch_order
def init_process_group(
    backend: Backend | str | None = None,
    init_method: str | None = None,
    timeout: float | timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: options.Options | None = None,
    device_id: Any = None,
) -> ProcessGroup:
    """Connects all ranks, and makes them the default group.

    Afterwards `jax.devices()` and `pmap` span the ranks, except on `shm` and `mpi`. In a program
    that has imported torch, torch's default group is set up too.

    Args:
        backend: The default is `nccl` where JAX has a GPU, else `gloo`.
        init_method: Where the ranks meet: "env://" (the default), "tcp://host:port" or
            "file://path".
        timeout: For start-up and for every operation. The default is 30 minutes.
        world_size: How many ranks there are. The default is the launcher's.
        rank: This process's place. The default is the launcher's.
        store: A store to meet at, instead of `init_method`.
        group_name: Keeps this job's keys apart from others' in `store`.
        pg_options: A `ProcessGroupGloo.Options`.
        device_id: The one GPU that this process takes, instead of an even share: its index, a
            string such as "cuda:1", or a `torch.device`.

    Returns:
        The default group.
    """
    if group.WORLD is not None:
        raise ValueError("The default group exists already. Call destroy_process_group() first.")
    if store is not None and init_method is not None:
        raise ValueError("init_process_group takes an init_method or a store, not both.")
    backend, identity, gpu = names.resolve(backend), _identity(rank, world_size), _gpu(device_id)
    backend_config = options.apply(pg_options, backend.value)
    seconds = options.seconds(pg_options, timeout)
    require(backend_config.name, identity.rank, identity.world_size)

    world = ProcessGroup(identity.rank, identity.world_size, backend)
    if (job := jobs.current()) is None:
        meeting = None if store is None else PrefixStore(group_name, as_store(store))
        job = jobs.make_current(
            jobs.Job(identity, seconds, init_method, meeting, backend_config.address)
        )
        connection = Connection(job, job.peers.members, seconds, owns_job=True)
    elif (job.peers.rank, job.peers.size) == (identity.rank, identity.world_size):
        connection = Connection(job, job.peers.members, seconds)
    else:
        raise ValueError(
            f"rsdist.initialize() made this rank {job.peers.rank} of {job.peers.size}. "
            "Leave out rank and world_size, or call rsdist.shutdown() first."
        )
    try:
        # Before JAX, which only some backends start: ranks that disagree would wait in vain.
        job.peers.calls, job.peers.timeout = job.peers.calls + 1, seconds
        agree(job.peers, backend_config)
        if "torch" in sys.modules:
            gpus.leave_memory_to_others()
        job.share_gpus(gpu)
        if backend not in (Backend.SHM, Backend.MPI):
            job.span_jax(shared_memory=backend_config.name == "gloo")
        world._start(connection, backend_config)
        job.groups.append(_forget_world)
        group.WORLD = world
        torch_link.attach(world)
    except BaseException:
        group.WORLD = None
        connection.close()
        raise
    return world


def new_group(
    ranks: Any = None,
    timeout: float | timedelta | None = None,
    backend: Backend | str | None = None,
    pg_options: options.Options | None = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
    sort_ranks: bool = True,
) -> Any:
    """Makes a group of some ranks. Its members wait for each other; the rest need not call.

    Args:
        ranks: Their global ranks. The default is all.
        timeout: The default is the world's.
        backend: The default is the world's.
        pg_options: A `ProcessGroupGloo.Options`.
        use_local_synchronization: Changes nothing: only the members ever synchronise.
        group_desc: Kept as the group's `group_desc`.
        device_id: Changes nothing: a process has chosen its GPU at init.
        sort_ranks: Whether to number the members by global rank, or in the order given.

    Returns:
        The group, or `GroupMember.NON_GROUP_MEMBER` on the other ranks.
    """
    world = default_group("new_group")
    if isinstance(ranks, int):
        raise TypeError(f"new_group takes a list of ranks, such as [0, 1], not {ranks}.")
    members = list(range(world.world_size)) if ranks is None else list(map(operator.index, ranks))
    if not members or len(set(members) & set(range(world.world_size))) != len(members):
        raise ValueError(
            f"new_group needs distinct ranks from 0 to {world.world_size - 1}, not {members}."
        )
    name = world.backend if backend is None else Backend(backend)
    inherits = name == world.backend and pg_options is None
    backend_config: BackendConfig = (
        world._config if inherits else options.apply(pg_options, name.value)
    )
    world._require(backend_config)
    seconds = options.seconds(pg_options, timeout, world._timeout)
    if world.rank not in members:
        return NON_GROUP_MEMBER
    subgroup = world._subgroup(
        sorted(members) if sort_ranks else members, name, backend_config, seconds
    )
    subgroup.group_desc = group_desc
    _subgroups.append(subgroup)
    return subgroup


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Finishes a group's calls and frees it. Destroying the default group destroys its subgroups.

    Args:
        group: Any group. The default is the default group, after which init works again.
    """
    if group == NON_GROUP_MEMBER:
        return
    doomed = group or default_group("destroy_process_group")
    if doomed is GroupMember.WORLD:
        _forget_world()
    elif doomed in _subgroups:
        _subgroups.remove(doomed)
    doomed._close()


def init_distributed(
    backend: Backend | str | None = None,
    init_method: str | None = None,
    world_size: int | None = None,
    rank: int | None = None,
) -> ProcessGroup:
    """`init_process_group`, with RusTorch's name and order of arguments."""
    return init_process_group(
        backend,
        init_method,
        world_size=-1 if world_size is None else world_size,
        rank=-1 if rank is None else rank,
    )


def cleanup_distributed() -> None:
    """Destroys the default group, if there is one."""
    if group.WORLD is not None:
        destroy_process_group()


def _forget_world(patience: float | None = None) -> None:
    """With `patience` the job is closing, and closes the subgroups itself."""
    if group.WORLD is not None:
        torch_link.detach()
        job = group.WORLD._connect().job
        group.WORLD = None
        if patience is None:
            job.groups.remove(_forget_world)
            for subgroup in _subgroups:
                subgroup._close()
        _subgroups.clear()


def _identity(rank: int, world_size: int) -> identities.Identity:
    known = identities.current()
    asked = DistributedConfig(
        world_size=known.world_size if world_size == -1 else world_size,
        rank=known.rank if rank == -1 else rank,
    )
    if rank == -1 and asked.world_size != known.world_size:
        raise ValueError(
            f"world_size is {world_size}, and no launcher gave a rank. Pass rank= too."
        )
    return jobs.placed(known, asked.rank, asked.world_size)


def _gpu(device_id: Any) -> int | None:
    kind, _, index = str(device_id).strip().lower().rpartition(":")
    if device_id is None or "cpu" in (kind, index):
        return None
    if kind not in ("", "cuda", "gpu") or not index.isdigit():
        raise ValueError(
            f"device_id must be a GPU's index, such as 1 or 'cuda:1', not {device_id!r}."
        )
    if int(index) >= len(gpus.visible()):
        raise ValueError(f"device_id is {device_id!r}, and CUDA shows {len(gpus.visible())} GPUs.")
    return int(index)
