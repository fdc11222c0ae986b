"""Which of this machine's addresses the other ranks are told to use."""

import hashlib
import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"

# Of Linux's struct tcp_info: retransmits, probes, last_data_sent and last_ack_recv.
_TCP_INFO = struct.Struct("2xBB40xI8xI")


def interfaces() -> dict[str, str]:
    """The first IPv4 address of each network interface that has one."""
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


def machine_fingerprint() -> str:
    """Equal for processes that share a loopback interface, and only for those."""
    facts = (socket.gethostname(), sorted(interfaces().items()))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def is_loopback(host: str) -> bool:
    """Whether an address or a name means "this machine" wherever it is read."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class UnknownHostError(ValueError):
    """A name has no address, perhaps not yet."""


def resolve(host: str) -> str:
    """The address of a host, IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        message = f"The host {host!r} has no address ({error}). Check its name."
        raise UnknownHostError(message) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def route_to(address: str) -> str:
    """This machine's address on the way to another. Connecting a UDP socket sends nothing."""
    with socket.socket(family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return probe.getsockname()[0]


def of_interface(names: str, source: str) -> str:
    """The address of the first interface in a comma-separated list that this machine has."""
    known = interfaces()
    for name in names.split(","):
        if name.strip() in known:
            return known[name.strip()]
    raise ValueError(
        f"{source}={names!r} names no interface with an IPv4 address. "
        f"This machine has: {', '.join(known)}."
    )


def from_environment() -> str | None:
    if host := os.environ.get("RSDIST_LOCAL_ADDR", "").strip():
        return resolve(host)
    names = os.environ.get("GLOO_SOCKET_IFNAME", "").strip()
    return of_interface(names, "GLOO_SOCKET_IFNAME") if names else None


def outward() -> str:
    """An address for other machines to use, where no master shows the way."""
    candidates = {name: ip for name, ip in interfaces().items() if not is_loopback(ip)}
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    named = resolve(socket.gethostname())
    if is_loopback(named):
        raise ValueError(
            "The job spans machines, and it is not clear which interface reaches the others: "
            f"{candidates}. Name it in GLOO_SOCKET_IFNAME."
        )
    return named


def keep_alive(connection: socket.socket) -> None:
    """Has the kernel end an idle connection after some 20 s of silence from the other machine."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def is_unreachable(connection: socket.socket) -> bool:
    """Whether the other machine has acknowledged nothing for 20 s, though data is waiting.

    Keep-alive covers only idle connections. TCP_USER_TIMEOUT would also end one whose machine is
    well, and whose process is too busy to read.
    """
    if sys.platform != "linux":
        return False
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmissions, probes, ms_since_sent, ms_since_ack = _TCP_INFO.unpack(info)
    resent = retransmissions >= 3 and 500 < ms_since_sent < ms_since_ack
    return (probes >= 3 or resent) and ms_since_ack > 20_000
