"""Makes the group that torch asks for in `init_process_group` and `new_group`."""

import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist

from rsdist.backends.xla import gpus
from rsdist.engine import (
    Backend,
    BackendConfig,
    Group,
    Rendezvous,
    Subset,
    group_of,
    open_group,
    options,
    reducing,
)
from rsdist.stores import as_store
from rsdist.timeouts import as_seconds
from rsdist.torch.group import NAME, TorchGroup


def create_group(request: Any, pg_options: Any) -> TorchGroup:
    """torch calls this on the members only.

    Args:
        request: torch's record of the store, the ranks and the timeout.
        pg_options: The user's: a backend's name, a `ProcessGroupGloo.Options` or None. From
            `rsdist.torch.link`, a running group to borrow.
    """
    if borrowed := pg_options if isinstance(pg_options, Group) else group_of(pg_options):
        return TorchGroup(borrowed, owned=False, store=request.store)
    # The request lacks these two arguments of the user's.
    asked = sys._getframe(1).f_locals
    _warn_of_dropped_backends(str(asked.get("backend")))
    device = asked.get("device_id")
    timeout, world = as_seconds(request.timeout), dist.group.WORLD
    where: Subset | Rendezvous
    if parent := group_of(world):
        where = Subset(parent, request.global_ranks_in_group)
        config = parent.config if pg_options is None else _config(pg_options)
    else:
        rank, size, store = request.group_rank, request.group_size, as_store(request.store)
        where = Rendezvous(rank, size, store=store, is_world=world is None)
        config = _config(pg_options)
    opened = open_group(where, config, timeout)
    group = TorchGroup(opened, owned=True, store=request.store)
    if device is not None:
        group.bound_device_id = device
    if world.uses_gpus if parent else _all_have_gpus(opened):
        # JAX only carries the tensors here, so the GPU's memory is left to torch.
        gpus.leave_memory_to_others()
        if device is not None and not parent:
            opened.job.share_gpus(device.index)
        group.start_nccl()
    return group


def _warn_of_dropped_backends(backend: str) -> None:
    others = [part for part in backend.split(",") if ":" in part and NAME not in part.lower()]
    if others:
        warnings.warn(
            f"torch gives the whole group to a backend written in Python, so {NAME} carries all "
            f"tensors, and {','.join(others)} is not used. For that, make a second group with "
            "new_group(backend=...).",
            stacklevel=2,
        )


def _config(pg_options: Any) -> BackendConfig:
    if isinstance(pg_options, str):
        return options.apply(None, Backend(pg_options).value)
    return options.apply(pg_options, Backend.GLOO.value)


def _all_have_gpus(group: Group) -> bool:
    usable = torch.cuda.is_available() and gpus.why_unusable() is None
    return bool(reducing.all_reduce(group.communicator(), usable, "min", async_op=False))
