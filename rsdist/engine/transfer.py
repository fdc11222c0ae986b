"""A send or a receive that is under way, and a sender's offer."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rsdist.backends import metadata
from rsdist.backends.buffers import Buffer
from rsdist.backends.call import call_site
from rsdist.backends.shm.eager_queue import Letter
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers
from rsdist.engine.packed_tree import UNPICKLABLE, Outline, PackedTree, Signature, summarize
from rsdist.engine.work import Work
from rsdist.errors import DistError

_CAUSES = {
    "send": "no recv with tag {} has come; if both ranks send first, use isend",
    "recv": "no send with tag {} has come",
}


class Offer(NamedTuple):
    src: int
    number: int
    tag: int
    signature: Signature
    outline: Outline
    site: str
    letter: Letter | None = None

    @classmethod
    def of(cls, letter: Letter) -> "Offer":
        ((tag, signature, outline, site),) = metadata.decode(letter.label)
        return cls(letter.src, 0, tag, signature, outline, site, letter)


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
        packed_tree: PackedTree | None,
        peer: Any,
        tag: int,
        attend: Callable[["Transfer", float | None], None] | None,
    ) -> None:
        partners = (peers.others or [peers.rank]) if peer is None else [peer]
        super().__init__(peers, f"{what} with tag {tag}" if tag else what, partners)
        self.what, self.packed_tree, self.peer, self.tag = self._what, packed_tree, peer, tag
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
        assert self.packed_tree is not None
        return self.packed_tree.pack(platform) if self.cargo is None else self.cargo

    def accepts(self, offer: Offer) -> bool:
        return self.tag == offer.tag and self.peer in (None, offer.src)

    def refusal(self, offer: Offer) -> str | None:
        """Why this receive cannot take the offer's arrays."""
        members = self._peers.members
        if self.packed_tree is None and offer.outline[0] == UNPICKLABLE:
            return (
                f"rank {members[self._peers.rank]} passed None to recv at {self.site}, and the "
                f"tree of rank {members[offer.src]} cannot be pickled. Pass a tree to fill."
            )
        if self.packed_tree is None or self.packed_tree.signature == offer.signature:
            return None
        return (
            f"A send and its receive do not fit together (tag {offer.tag}):\n"
            f"  rank {members[offer.src]}: send({summarize(offer.signature)}) at {offer.site}\n"
            f"  rank {members[self._peers.rank]}: recv({summarize(self.packed_tree.signature)}) "
            f"at {self.site}\n"
            "Give both the same dtype and shape. "
            "No buffer was changed, and the group is still usable."
        )

    @functools.cached_property
    def _deadline(self) -> Deadline:
        cause = _CAUSES["send" if self._is_send else "recv"].format(self.tag)
        deadline = Deadline(self._peers, self.what, self._partners, self._timeout, cause)
        deadline.start = self._start
        return deadline

    def verdict(self) -> DistError | None:
        """The error that ends the wait for a match, if that has become vain."""
        try:
            self._deadline.check()
        except DistError as error:
            return error
        return None

    def end(self, result: Any, error: BaseException | None) -> None:
        self.cargo = None
        self._end(self.packed_tree.tree if self._is_send and self.packed_tree else result, error)

    def sleep(self, seconds: float) -> None:
        super()._ends_within(seconds)

    def _ends_within(self, seconds: float | None) -> bool:
        if self._attend is None:
            return super()._ends_within(seconds)
        if not self._outcome:
            self._attend(self, seconds)
        return self._outcome is not None
