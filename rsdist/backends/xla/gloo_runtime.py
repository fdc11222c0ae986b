"""A CPU runtime on Gloo that belongs to one group.

XLA keeps one Gloo context for each list of devices, and programs that use it at the same time mix
their data. With devices of its own, a group is safe from other groups and from the user's `pmap`.
"""

import contextlib
import socket
from typing import Any

import psutil

from rsdist import _jax_private
from rsdist.backends.xla.coordination import Coordination, leak
from rsdist.control.address import is_loopback
from rsdist.control.peers import Peers


class GlooRuntime:
    """Gives every peer `streams` CPU devices, whose Gloo listens on `host`.

    Attributes:
        streams: For each stream, the device of each rank.
        loopback: Whether all ranks listen on loopback.
    """

    def __init__(self, peers: Peers, streams: int, host: str) -> None:
        self._coordination = joined = Coordination(peers)
        before = _listening()
        gloo = _jax_private.gloo_collectives(joined.client, host)
        opened = peers.exchange("starting Gloo", list(_listening() - before))
        self._listeners = {tuple(address) for addresses in opened for address in addresses}
        self.loopback = all(is_loopback(address) for address, _ in self._listeners)
        self._client = joined.attempt(
            lambda: _jax_private.separate_cpu_client(
                joined.client, gloo, peers.rank, peers.size, streams
            )
        )
        devices = self._client.devices()
        self.streams: list[list[Any]] = [devices[stream::streams] for stream in range(streams)]

    def sever(self) -> None:
        """Cuts Gloo's connections, which frees the threads that wait on them.

        A thread that came out of Gloo by itself while Python is exiting would abort the process.
        """
        leak(self._client)
        for link in psutil.Process().net_connections("tcp"):
            if link.raddr and {tuple(link.laddr), tuple(link.raddr)} & self._listeners:
                with (
                    contextlib.suppress(OSError),
                    socket.fromfd(link.fd, link.family, link.type) as connection,
                ):
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.streams, self._client = [], None
        self._coordination.close()


def _listening() -> set[tuple[Any, ...]]:
    links = psutil.Process().net_connections("tcp")
    return {tuple(link.laddr) for link in links if link.status == psutil.CONN_LISTEN}
