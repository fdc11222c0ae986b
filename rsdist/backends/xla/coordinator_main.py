"""The program that serves JAX's coordinator for one runtime: `coordinator_main.py HOST SIZE`.

JAX aborts every process when its coordinator goes away, so that must outlive rank 0. It lives
while rank 0 holds its standard input open or another rank holds a lease, which is an idle
connection that echoes. It closes its standard output when the last of the other ranks has gone.
"""

import contextlib
import os
import runpy
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _load(module: str) -> dict[str, Any]:
    """Importing from the package would load all of JAX."""
    return runpy.run_path(str(Path(__file__).parents[2] / module))


def serve(host: str, size: int) -> None:
    private, addresses = _load("_jax_private.py"), _load("control/address.py")
    family = addresses["family"](host)
    leases = socket.create_server((host, 0), family=family, backlog=size)
    with reserved_port(host, family) as reservation:
        port = reservation.getsockname()[1]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        _service = private["start_coordinator"](address, size)
    print("ready", address, leases.getsockname()[1], flush=True)
    _discard(sys.stderr.fileno())
    _wait_until_unused(leases, size - 1, addresses["keep_alive"])
    os._exit(0)  # A tidy shutdown of the service would wait for ranks that died.


def reserved_port(host: str, family: socket.AddressFamily) -> socket.socket:
    """Bound but not listening, this keeps a free port from others and lets the service have it."""
    reservation = socket.socket(family)
    reservation.bind((host, 0))
    # Linux needs the first and macOS the second. Set earlier, they would allow a port in use.
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reservation.setsockopt(socket.SOL_SOCKET, option, 1)
    return reservation


def _discard(output: int) -> None:
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), output)


def _echo(lease: Any) -> bool:
    """Whether the rank is still there."""
    with contextlib.suppress(OSError):
        return bool((ping := lease.recv(1)) and lease.send(ping))
    return False


def _wait_until_unused(
    leases: socket.socket, others: int, keep_alive: Callable[[socket.socket], None]
) -> None:
    selector = selectors.DefaultSelector()
    selector.register(leases, selectors.EVENT_READ)
    selector.register(sys.stdin, selectors.EVENT_READ)
    while events := selector.select(None if len(selector.get_map()) > 1 else 0):
        for key, _ in events:
            if key.fileobj is leases:
                with contextlib.suppress(OSError):
                    lease = leases.accept()[0]
                    keep_alive(lease)
                    selector.register(lease, selectors.EVENT_READ)
            elif key.fileobj is sys.stdin or not _echo(key.fileobj):
                selector.unregister(key.fileobj)
                others -= key.fileobj is not sys.stdin
                if not others:
                    _discard(sys.stdout.fileno())


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the ranks may then want to save.
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU"):
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    # The fork leaves rank 0 no child to wait for.
    if os.fork() == 0:
        serve(sys.argv[1], int(sys.argv[2]))
