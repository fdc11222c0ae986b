"""A send or a receive that is under way, and a sender's offer."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rsdist.backends import notes
from rsdist.backends.buffers import Buffer
from rsdist.backends.call import call_site
from rsdist.backends.shm.letterbox import Letter
from rsdist.compat.parcel import UNPICKLABLE, Layout, Outline, Parcel, summarize
from rsdist.compat.work import Work
from rsdist.control.peers import Peers
from rsdist.control.vigil import Vigil
from rsdist.errors import DistError

_CAUSES = {
    "send": "no recv with tag {} has come; if both ranks send first, use isend",
    "recv": "no send with tag {} has come",
}


class Offer(NamedTuple):
    src: int
    number: int
    tag: int
    layout: Layout
    outline: Outline
    site: str
    letter: Letter | None = None

    @classmethod
    def of(cls, letter: Letter) -> "Offer":
        ((tag, layout, outline, site),) = notes.decode(letter.label)
        return cls(letter.src, 0, tag, layout, outline, site, letter)


class Transfer(Work):
    """A send or a receive of this rank's.

    Args:
        peer: None for a receive from anyone.
        attend: What a thread that waits for it does meanwhile, for at most the given seconds.
    """

    def __init__(
        self,
        peers: Peers,
        what: str,
        parcel: Parcel | None,
        peer: Any,
        tag: int,
        attend: Callable[["Transfer", float | None], None] | None,
    ) -> None:
        partners = (peers.others or [peers.rank]) if peer is None else [peer]
        super().__init__(peers, f"{what} with tag {tag}" if tag else what, partners)
        self.what, self.parcel, self.peer, self.tag = self._what, parcel, peer, tag
        self.site = call_site()
        self.source: int | None = None
        self.cargo: Buffer | None = None
        self.may_knock = False
        self._is_send, self._attend = what == "send", attend
        self._start, self._timeout = time.monotonic(), peers.timeout

    def source_rank(self) -> int:
        self.wait()
        return super().source_rank() if self.source is None else self.source

    def packed(self, platform: str | None) -> Buffer:
        """The bytes to send."""
        assert self.parcel is not None
        return self.parcel.pack(platform) if self.cargo is None else self.cargo

    def accepts(self, offer: Offer) -> bool:
        return self.tag == offer.tag and self.peer in (None, offer.src)

    def refusal(self, offer: Offer) -> str | None:
        """Why this receive cannot take the offer's arrays."""
        members = self._peers.members
        if self.parcel is None and offer.outline[0] == UNPICKLABLE:
            return (
                f"rank {members[self._peers.rank]} passed None to recv at {self.site}, and the "
                f"tree of rank {members[offer.src]} cannot be pickled. Pass a tree to fill."
            )
        if self.parcel is None or self.parcel.layout == offer.layout:
            return None
        return (
            f"A send and its receive do not fit together (tag {offer.tag}):\n"
            f"  rank {members[offer.src]}: send({summarize(offer.layout)}) at {offer.site}\n"
            f"  rank {members[self._peers.rank]}: recv({summarize(self.parcel.layout)}) "
            f"at {self.site}\n"
            "Give both the same dtype and shape. "
            "No buffer was changed, and the group is still usable."
        )

    @functools.cached_property
    def _vigil(self) -> Vigil:
        cause = _CAUSES["send" if self._is_send else "recv"].format(self.tag)
        vigil = Vigil(self._peers, self.what, self._partners, self._timeout, cause)
        vigil.start = self._start
        return vigil

    def verdict(self) -> DistError | None:
        """The error that ends the wait for a match, if that has become vain."""
        try:
            self._vigil.check()
        except DistError as error:
            return error
        return None

    def end(self, result: Any, error: BaseException | None) -> None:
        self.cargo = None
        self._end(self.parcel.tree if self._is_send and self.parcel else result, error)

    def sleep(self, seconds: float) -> None:
        super()._ends_within(seconds)

    def _ends_within(self, seconds: float | None) -> bool:
        if self._attend is None:
            return super()._ends_within(seconds)
        if not self._outcome:
            self._attend(self, seconds)
        return self._outcome is not None
