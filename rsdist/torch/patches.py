"""Extends to rsdist's groups the functions of torch that need one of its own C++ backends.

For any other group, each function stays torch's.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from rsdist.torch.group import DEVICES, TorchGroup

_operators = torch.library.Library("_c10d_functional", "IMPL")


def apply() -> None:
    _extend(c10d, "monitored_barrier", _monitored_barrier)
    dist.monitored_barrier = c10d.monitored_barrier
    _extend(c10d, "_set_pg_timeout", _set_timeout)
    _extend(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)
    for device in DEVICES:
        _operators.impl("all_gather_into_tensor_out", _all_gather_out, device.upper())


def _extend(owner: Any, name: str, ours: Callable[..., bool]) -> None:
    """`ours` says whether the call was for an rsdist group, and so is done."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        return None if ours(*args, **kwargs) else theirs(*args, **kwargs)

    setattr(owner, name, either)


def _monitored_barrier(
    group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> bool:
    if is_ours := isinstance(group := group or dist.group.WORLD, TorchGroup):
        group.monitored_barrier(timeout, wait_all_ranks)
    return is_ours


def _set_timeout(timeout: timedelta, group: Any = None) -> bool:
    if is_ours := isinstance(group := group or dist.group.WORLD, TorchGroup):
        group.set_timeout(timeout)
    return is_ours


def _register_builtin_hook(ddp: Any, comm_hook_type: Any) -> bool:
    """The hooks in C++ cannot read a future that Python completes. torch has each in Python too."""
    if is_ours := isinstance(ddp.process_group, TorchGroup):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
        ddp.register_comm_hook(ddp.process_group, hook)
    return is_ours


def _all_gather_out(input: Any, group_size: int, group_name: Any, *, out: Any) -> Any:
    group = c10d._resolve_process_group(group_name) if isinstance(group_name, str) else group_name
    if isinstance(group, TorchGroup):
        group.all_gather_single(out, input.contiguous()).wait()
        return out
    theirs = torch.ops._c10d_functional.all_gather_into_tensor_out.default
    kernel = torch.DispatchKey.CompositeExplicitAutograd
    return theirs._op_dk(kernel, input, group_size, group_name, out=out)
