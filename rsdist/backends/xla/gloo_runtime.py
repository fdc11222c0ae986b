"""A CPU runtime on Gloo that belongs to one group.

XLA keeps one Gloo context for each list of devices, and programs that use it at the same time mix
their data. With devices of its own, a group is safe from other groups and from the user's `pmap`.
"""

import gc
from typing import Any

from rsdist import _jax_private
from rsdist.backends.xla.coordination import Coordination, leak
from rsdist.control.peers import Peers


class GlooRuntime:
    """Gives every peer `streams` CPU devices, whose Gloo listens on `host`.

    Attributes:
        streams: For each stream, the device of each rank.
        loopback: Whether all ranks listen on loopback.
    """

    def __init__(self, peers: Peers, streams: int, host: str) -> None:
        self._coordination = joined = Coordination(peers)
        self._gloo = gloo = joined.start_gloo(host)
        self.loopback = gloo.loopback
        self._client = joined.attempt(
            lambda: _jax_private.separate_cpu_client(
                joined.client, gloo.collectives, peers.rank, peers.size, streams
            )
        )
        devices = self._client.devices()
        self.streams: list[list[Any]] = [devices[stream::streams] for stream in range(streams)]

    def sever(self) -> None:
        """Frees the threads that wait in Gloo."""
        self._gloo.sever()

    def close(self, in_use: bool) -> None:
        """`in_use` says that a thread is still inside the client, which is then kept for good."""
        if in_use:
            leak(self._client)
        self.streams, self._client, self._gloo.collectives = [], None, None
        self._coordination.close()
        # The client's threads and sockets last until nothing refers to one of its devices.
        _jax_private.clear_strong_caches()
        gc.collect()
