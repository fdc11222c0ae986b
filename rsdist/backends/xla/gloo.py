"""XLA's Gloo over TCP, on a CPU runtime that belongs to one group.

XLA keeps one Gloo context for each list of devices, and programs that use it at the same time mix
their data. With devices of its own, a group is safe from other groups and from the user's `pmap`.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rsdist import _jax_private
from rsdist.backends import fallbacks, kernels
from rsdist.backends.buffers import BYTE, Buffer, Out, deliver
from rsdist.backends.xla.backend import STREAMS, XlaBackend, as_words
from rsdist.backends.xla.coordination import Coordination, leak
from rsdist.backends.xla.programs import padded_size
from rsdist.collectives.ops import ReduceOp
from rsdist.control.peers import Peers

SMALL = 1 << 16
"""Up to this many bytes, a second round across the network costs more than it saves."""

# A shift needs fresh memory, and Gloo sends its directions in turn, which idles a real link.
_LARGEST_SWAP_ON_LOOPBACK = 1 << 24


class GlooTcpBackend(XlaBackend):
    """Collectives, sends and receives each have a device, and so never wait for one another."""

    transport = "Gloo over TCP"
    # On JAX 0.10, Gloo's own gives up on a rank that is 30 s late. It also shrinks the sockets'
    # send buffers for good, which makes later collectives 100 times slower.
    reduce_scatter = fallbacks.exchange_and_reduce

    def __init__(self, peers: Peers, host: str, cache_size: int) -> None:
        self._coordination = joined = Coordination(peers)
        self._gloo = gloo = joined.start_gloo(host)
        self._client = joined.attempt(
            lambda: _jax_private.separate_cpu_client(
                joined.client, gloo.collectives, peers.rank, peers.size, len(STREAMS)
            )
        )
        devices = self._client.devices()
        super().__init__(peers, [devices[stream :: len(STREAMS)] for stream in STREAMS], cache_size)
        self._largest_swap = _LARGEST_SWAP_ON_LOOPBACK if gloo.loopback else SMALL

    def all_reduce_among(
        self, ranks: Sequence[int], source: Buffer, op: ReduceOp, out: Out
    ) -> Buffer:
        """Two ranks swap their arrays: as many bytes as in Gloo's ring, but in one step."""
        widens = source.nbytes > SMALL and kernels.widens(source.dtype, op)
        if len(ranks) == 2 and (widens or 0 < source.nbytes <= self._largest_swap):
            return kernels.combine(op, self._swap(ranks, source, source), out)
        if widens:
            return deliver(self.reduce_in_pieces(ranks, source, partial(kernels.combine, op)), out)
        return super().all_reduce_among(ranks, source, op, out)

    def reduce_in_pieces(
        self, ranks: Sequence[int], source: Buffer, combine: Callable[[list[Buffer]], Buffer]
    ) -> Buffer:
        """An all-reduce in which each rank combines one piece, and Gloo only moves bytes.

        XLA would send 16-bit floats as float32 both ways, so as to round them once.
        """
        count, me = len(ranks), ranks.index(self.rank)
        length = -(-source.size // count)
        pieces = [source[r * length :][:length] for r in range(count)]
        if count == 2 and not source.size % 2:
            half = combine(self._swap(ranks, pieces[1 - me], pieces[me]))
            return np.concatenate(self._swap(ranks, half, half))

        def moved(function: str, pieces: list[np.ndarray]) -> np.ndarray:
            width = padded_size(length * pieces[0].itemsize)
            words = as_words([piece.view(BYTE) for piece in pieces], width)
            rows = self._run(function, words, ranks, tiled=True)
            return rows.view(pieces[0].dtype).reshape(count, -1)[:, :length]

        own = combine(list(moved("all_to_all", pieces)))
        return moved("all_gather", [own]).reshape(-1)[: source.size]

    def close(self) -> None:
        if self.peers.failure is not None:
            self._gloo.sever()
        super().close()
        if self._stuck:
            leak(self._client)
        self._client = self._gloo.collectives = None
        self._coordination.close()
        # The client's threads and sockets last until nothing refers to one of its devices.
        _jax_private.clear_strong_caches()
        gc.collect()

    def _swap(self, ranks: Sequence[int], sent: Buffer, kept: Buffer) -> list[Buffer]:
        """`kept` and what the other of two ranks sent, in rank order."""
        words = as_words([sent.view(BYTE)], padded_size(sent.nbytes))
        if sent.nbytes <= self._largest_swap:
            theirs = self._run("shift", words, ranks)
        else:
            # Of Gloo's collectives, only the all-reduce sends both ways at once. Integer sums
            # wrap around, so taking the own words off again leaves the other rank's bits.
            theirs = self._run("all_reduce", words, ranks, op=ReduceOp.SUM) - words
        theirs = theirs.view(sent.dtype)[: sent.size]
        return [kept, theirs] if self.rank == ranks[0] else [theirs, kept]
