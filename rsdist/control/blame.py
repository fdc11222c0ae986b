"""Which ranks an error names: those that disagree with the rest, and those that are late."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from rsdist.control.peers import Peers

T = TypeVar("T", bound=Hashable)


def name_ranks(ranks: Iterable[int]) -> str:
    *first, last = map(str, sorted(ranks))
    return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"


def ranks_by_value(values: Mapping[int, T]) -> dict[T, list[int]]:
    found: dict[T, list[int]] = {}
    for rank, value in values.items():
        found.setdefault(value, []).append(rank)
    return found


def listing(lines: Mapping[int, str]) -> str:
    """An indented line for each different text, which starts with the ranks that have it."""
    return "".join(f"\n  {name_ranks(r)}: {line}" for line, r in ranks_by_value(lines).items())


def outvoted(values: Mapping[int, Hashable], tiebreaker: int | None = None) -> list[int]:
    """The ranks outside the majority. With none, those that differ from `tiebreaker`, or all."""
    sides = ranks_by_value(values)
    right = next((ranks for ranks in sides.values() if 2 * len(ranks) > len(values)), None)
    if right is None:
        right = [] if tiebreaker is None else sides[values[tiebreaker]]
    return [rank for rank in values if rank not in right] or list(values)


class Absence(enum.Enum):
    DIED = enum.auto()
    LEFT = enum.auto()
    SILENT = enum.auto()
    BEHIND = enum.auto()


class Absentee(NamedTuple):
    """Why a rank has not made the current call, and how many it has made if that is known."""

    why: Absence
    calls: int | None = None


def lost_ranks(peers: "Peers", before: float = float("inf")) -> list[int]:
    """The ranks whose connection broke before that time, without their having left the group."""
    lost, members = peers.control.lost, peers.members
    return [
        r for r in peers.others if r not in peers.left and lost.get(members[r], before) < before
    ]


def find_absentees(peers: "Peers") -> dict[int, Absentee]:
    """Asks the other ranks how far they are. One that only waits for others is not counted."""
    progress, dead, found = peers.progress(), lost_ranks(peers), {}
    for rank in peers.others:
        if rank in dead:
            found[rank] = Absentee(Absence.DIED)
        elif rank in peers.left:
            if peers.left[rank] < peers.calls:
                found[rank] = Absentee(Absence.LEFT, peers.left[rank])
        elif rank not in progress:
            found[rank] = Absentee(Absence.SILENT)
        elif progress[rank].calls < peers.calls and not progress[rank].waiting:
            found[rank] = Absentee(Absence.BEHIND, progress[rank].calls)
    return found
