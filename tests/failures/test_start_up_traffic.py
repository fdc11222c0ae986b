"""The roll call's load on a real store, with a thread for each simulated rank."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rsdist.control import bootstrap
from rsdist.stores import TCPStore


def bytes_on_the_wire(port):
    """What the kernel has counted on the server's side of its connections."""
    total = 0
    for link in psutil.Process().net_connections("tcp"):
        if link.laddr.port == port and link.raddr:
            with socket.fromfd(link.fd, link.family, link.type) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # bytes_acked, bytes_received
    return total


def traffic(size):
    with TCPStore("127.0.0.1", 0, is_master=True) as server, ThreadPoolExecutor(size) as pool:
        clients = [TCPStore("127.0.0.1", server.port) for _ in range(size)]
        spread = pool.map(lambda r: bootstrap.report(clients[r], r, size, 200), range(size))
        assert not any(list(spread))
        total = bytes_on_the_wire(server.port)
        for client in clients:
            client.close()
    return total


@pytest.mark.slow
def test_traffic_grows_linearly():
    few, many = traffic(100), traffic(1000)
    print(f"{few} bytes for 100 ranks, {many} for 1,000")
    assert 9 < many / few < 11
