"""Dividing a group into several at once."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from rsdist import identity as identities
from rsdist.compat import queries
from rsdist.compat.world import new_group
from rsdist.engine import Backend, default, options


def new_subgroups(
    group_size: int | None = None,
    group: Any = None,
    timeout: float | timedelta | None = None,
    backend: Backend | str | None = None,
    pg_options: options.Options | None = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Divides a group into groups of consecutive ranks."""
    ranks = queries.get_process_group_ranks(group)
    size = identities.current().local_world_size if group_size is None else group_size
    if not size or size < 1 or len(ranks) % size:
        raise ValueError(f"group_size must divide the group's {len(ranks)} ranks, and is {size}.")
    lists = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    return new_subgroups_by_enumeration(lists, timeout, backend, pg_options, group_desc)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: float | timedelta | None = None,
    backend: Backend | str | None = None,
    pg_options: options.Options | None = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Makes a group of each list of global ranks."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(
            f"The subgroups must be lists with no rank in common, not {ranks_per_subgroup_list}."
        )
    groups = [
        new_group(ranks, timeout, backend, pg_options, group_desc=group_desc)
        for ranks in ranks_per_subgroup_list
    ]
    return next((each for each in groups if each != default.NON_MEMBER), None), groups
