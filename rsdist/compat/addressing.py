"""From torch's `group=`, `src=` and `group_src=` to a communicator and a rank within it."""

import warnings
from typing import Any

import numpy as np

from rsdist import identity as identities
from rsdist.compat import queries, world
from rsdist.compat.process_group import ProcessGroup, unwrap
from rsdist.engine.communicator import Communicator


def communicator(group: Any, what: str) -> Communicator | None:
    """None, after a warning, on a rank outside the group: there the call does nothing."""
    if group is None:
        group = world.group.WORLD or world.default_group(what)
        return group._running or group._comm
    if isinstance(group, ProcessGroup) or isinstance(group := unwrap(group), ProcessGroup):
        return group._running or group._comm
    if not isinstance(group, int) or group != world.NON_GROUP_MEMBER:
        raise TypeError(f"{what}: group must be one of rsdist's process groups, not {group!r}.")
    rank = identities.current().rank
    warnings.warn(f"{what} does nothing on rank {rank}, which is not in the group.", stacklevel=3)
    return None


def member(group: Any, name: str, global_rank: Any, group_rank: Any, default: Any = ...) -> Any:
    """The rank within the group that either argument names. `default` is a global rank, or None."""
    if group is None and group_rank is None and type(global_rank) is int:
        if 0 <= global_rank < world.default_group(name).world_size:
            return global_rank
    elif group_rank is not None:
        if global_rank is not None:
            raise ValueError(f"Pass {name} or group_{name}, not both.")
        return group_rank
    if global_rank is None and (global_rank := default) is None:
        return None
    if global_rank is ...:
        raise ValueError(f"Pass {name}, a global rank, or group_{name}, a rank within the group.")
    if not isinstance(global_rank, int | np.integer):
        raise TypeError(f"{name} must be a rank, which is an int, not {global_rank!r}.")
    return queries.get_group_rank(group, int(global_rank))
