"""The default group, which calls use when they name none."""

from rsdist.engine.group import Group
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


def install(new: Group | None) -> None:
    """Makes a group the default until it closes."""
    global group
    group = new
    if new is not None:
        new.before_closing(lambda: install(None) if group is new else None)
