"""From torch's `group=`, `src=` and `group_src=` to a communicator and a rank within it."""

import warnings
from typing import Any

from rsdist.compat import queries
from rsdist.engine import Communicator, default, group_of, rank_number


def communicator(group: Any, what: str) -> Communicator | None:
    """None, after a warning, on a rank outside the group: there the call does nothing."""
    if found := (default.group if group is None else group_of(group)) or default.find(group, what):
        return found.running or found.communicator()
    rank = queries.get_rank()
    warnings.warn(f"{what} does nothing on rank {rank}, which is not in the group.", stacklevel=3)
    return None


def member(
    comm: Communicator, name: str, global_rank: Any, group_rank: Any, fallback: Any = ...
) -> Any:
    """The rank within the group that either argument names, else the global rank `fallback`."""
    if group_rank is not None:
        if global_rank is not None:
            raise ValueError(f"Pass {name} or group_{name}, not both.")
        return group_rank
    if type(global_rank) is int and global_rank in comm.places:
        return comm.places[global_rank]
    if global_rank is None and (global_rank := fallback) is None:
        return None
    if global_rank is ...:
        raise ValueError(f"Pass {name}, a global rank, or group_{name}, a rank within the group.")
    return queries.place_among(list(comm.places), rank_number(global_rank, name))
