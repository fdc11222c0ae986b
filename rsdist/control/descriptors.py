"""Running out of file descriptors, which would otherwise look like the fault of other ranks."""

import contextlib
import errno
import os

from rsdist.errors import DistError

ADVICE = "Raise `ulimit -n` to at least 30 plus 6 for each rank, and as much for each `tcp` group"


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def can_open(count: int) -> bool:
    with contextlib.ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return not is_shortage(error)
    return True


def require(count: int, rank: int) -> None:
    if not can_open(count):
        message = f"Rank {rank} cannot open the {count} files that joining the job needs."
        raise DistError(f"{message} {ADVICE}.", [rank])


def shortage() -> str:
    """What to add to a message that blames others, if this process may be the cause."""
    return "" if can_open(1) else f". This rank has run out of file descriptors. {ADVICE}"
