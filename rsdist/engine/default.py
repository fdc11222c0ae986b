"""The default group, which calls use when they name none."""

import copyreg
from typing import Any

from rsdist.engine.group import Group, group_of
from rsdist.errors import NotInitializedError

NON_MEMBER = -100
"""Stands for a group on the ranks that are not in it."""

group: Group | None = None


def require(what: str) -> Group:
    if group is None:
        raise NotInitializedError(
            f"{what} needs a process group. Call rsdist.compat.init_process_group() first."
        )
    return group


def find(handle: Any, what: str) -> Group | None:
    """The group that a caller's argument stands for; None on a rank outside it."""
    found = require(what) if handle is None else group_of(handle)
    if found or (isinstance(handle, int) and handle == NON_MEMBER):
        return found
    raise TypeError(f"{what}: the group must be one of rsdist's process groups, not {handle!r}.")


def _pickled(chosen: Group) -> tuple[Any, ...]:
    """As in torch, a model's wrapper loads onto the default group of the process that loads it."""
    if chosen is not group:
        raise TypeError("Only the default group can be pickled. Of a wrapper, pickle `ddp.module`.")
    return require, ("Loading a DistributedDataParallel",)


copyreg.pickle(Group, _pickled)


def install(new: Group | None) -> None:
    """Makes a group the default until it closes."""
    global group
    group = new
    if new is not None:
        new.before_closing(lambda: install(None) if group is new else None)
