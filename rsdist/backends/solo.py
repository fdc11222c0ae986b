"""A group of one, where every collective is a copy."""

from collections.abc import Sequence

from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import Buffer, Out, copy
from rsdist.collectives.ops import ReduceOp
from rsdist.control.peers import Peers


class SoloBackend(BaseBackend):
    transport = "a local copy"

    def __init__(self, peers: Peers, platform: str | None = None) -> None:
        super().__init__(peers)
        self.platform = platform

    def reduce(self, source: Buffer, op: ReduceOp, root: int | None, out: Out) -> Buffer:
        return copy(source, out)

    def broadcast(self, source: Buffer, size: int, root: int, out: Out) -> Buffer:
        return source

    def all_to_all(
        self, pieces: Sequence[Buffer], sizes: Sequence[Sequence[int]], outs: Sequence[Out]
    ) -> list[Buffer]:
        return [copy(pieces[0], outs[0])]
