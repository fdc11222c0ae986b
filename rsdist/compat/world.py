"""The default group: making it, making subgroups of it, and destroying them."""

import functools
import operator
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ParamSpec

from rsdist import identity as identities
from rsdist.backends.xla import gpus
from rsdist.compat import collectives, pickled, point_to_point
from rsdist.compat.config import DistributedConfig
from rsdist.compat.process_group import ProcessGroup, process_group_for
from rsdist.engine import Backend, Rendezvous, Subset, Work, default, open_group, options
from rsdist.stores import PrefixStore, as_store

P = ParamSpec("P")


class _Groups:
    """`group.WORLD` is the default group, or None before init.

    `group.NON_GROUP_MEMBER` is what `new_group` returns to the ranks that it leaves out.
    """

    NON_GROUP_MEMBER = default.NON_MEMBER

    @property
    def WORLD(self) -> ProcessGroup | None:
        return None if default.group is None else default.group.handle

    @WORLD.setter
    def WORLD(self, world: ProcessGroup | None) -> None:
        if world is not None:
            world.__rsdist_group__.handle = world
        default.install(None if world is None else world.__rsdist_group__)


group = GroupMember = _Groups()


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
        device_id: The one GPU that this process takes, instead of an even share: its index, a
            string such as "cuda:1", or a `torch.device`.

    Returns:
        The default group.

    Raises:
        ValueError: There is a default group already, or an argument or a launcher's variable is
            malformed.
    """
    if group.WORLD is not None:
        raise ValueError("The default group exists already. Call destroy_process_group() first.")
    if store is not None and init_method is not None:
        raise ValueError("init_process_group takes an init_method or a store, not both.")
    asked, gpu = _place(rank, world_size), _gpu(device_id)
    config, seconds = options.apply(pg_options, backend), options.seconds(pg_options, timeout)
    where = Rendezvous(
        asked.rank,
        asked.world_size,
        init_method,
        None if store is None else PrefixStore(group_name, as_store(store)),
        is_world=True,
        prepares_jax=True,
        gpu=gpu,
    )
    opened = open_group(where, config, seconds)
    group.WORLD = world = process_group_for(opened)
    try:
        if (torch := sys.modules.get("torch")) and torch.distributed.is_available():
            from rsdist.torch import compiler, link

            compiler.exclude(collectives, pickled, point_to_point, ProcessGroup, Work)
            link.attach(opened)
    except BaseException:
        opened.close()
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
        use_local_synchronization: Changes nothing: only the members ever synchronise.
        device_id: Changes nothing: a process has chosen its GPU at init.
        sort_ranks: Whether to number the members by global rank, or in the order given.

    Returns:
        The group, or `GroupMember.NON_GROUP_MEMBER` on the other ranks.

    Raises:
        ValueError: A rank does not exist, or is given twice.
    """
    world = default.require("new_group")
    if isinstance(ranks, int):
        raise TypeError(f"new_group takes a list of ranks, such as [0, 1], not {ranks}.")
    members = list(range(world.size)) if ranks is None else list(map(operator.index, ranks))
    if not members or len(set(members) & set(range(world.size))) != len(members):
        raise ValueError(
            f"new_group needs distinct ranks from 0 to {world.size - 1}, not {members}."
        )
    name = Backend(world.config.label if backend is None else backend)
    inherits = name == world.config.label and pg_options is None
    config = world.config if inherits else options.apply(pg_options, name)
    world.require(config)
    seconds = options.seconds(pg_options, timeout, world.timeout)
    if world.rank not in members:
        return default.NON_MEMBER
    where = Subset(world, sorted(members) if sort_ranks else members)
    subgroup = process_group_for(open_group(where, config, seconds))
    subgroup.group_desc = group_desc
    return subgroup


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Finishes a group's calls and frees it. Destroying the default group destroys its subgroups.

    Args:
        group: Any group. The default is the default group, after which init works again.
    """
    if found := default.find(group, "destroy_process_group"):
        found.close()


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


def _place(rank: int, world_size: int) -> DistributedConfig:
    # The record checks the arguments, and converts them to integers.
    asked = DistributedConfig(
        world_size=2**31 - 1 if world_size == -1 else world_size, rank=0 if rank == -1 else rank
    )
    known = identities.given(
        None if rank == -1 else asked.rank, None if world_size == -1 else asked.world_size
    )
    return DistributedConfig(world_size=known.world_size, rank=known.rank)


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
