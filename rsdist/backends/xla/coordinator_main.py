"""The program that serves JAX's coordinator for one runtime: `coordinator_main.py HOST SIZE`.

JAX aborts every process when its coordinator goes away, so that must outlive rank 0. It lives
while its standard input is open or any rank holds a lease, which is an idle connection.
"""

import contextlib
import os
import runpy
import selectors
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
    # Bound but not listening, this keeps the port from others and lets the service have it.
    with socket.socket(family) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        port = reservation.getsockname()[1]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        _service = private["start_coordinator"](address, size)
    print("ready", address, leases.getsockname()[1], flush=True)
    _wait_until_unused(leases, addresses["keep_alive"])
    os._exit(0)  # A tidy shutdown of the service would wait for ranks that died.


def _wait_until_unused(leases: socket.socket, keep_alive: Callable[[socket.socket], None]) -> None:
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
            else:
                selector.unregister(key.fileobj)


# The fork leaves rank 0 no child to wait for.
if __name__ == "__main__" and os.fork() == 0:
    serve(sys.argv[1], int(sys.argv[2]))
