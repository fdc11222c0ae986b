"""A group's connection to a JAX coordinator that runs in a process of its own."""

import ctypes
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rsdist import _jax_private
from rsdist.control.deadline import Deadline
from rsdist.control.peers import Peers
from rsdist.control.worker import Worker
from rsdist.errors import BackendUnavailableError
from rsdist.stores import forking

T = TypeVar("T")

_WHAT = "starting JAX's distributed runtime"


def leak(thing: object) -> None:
    """Keeps an object past the interpreter's exit, since its destructor could wait for the dead."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Coordination:
    """Rank 0 of `peers` starts a coordinator, and all of them connect to it.

    Attributes:
        client: JAX's client of the coordinator.
        address: Where that is served.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        if peers.rank == 0:
            with _launch(peers.control.address, peers.size) as process:
                lease = self._take_lease(_await_announcement(process))
        else:
            lease = self._take_lease(None)
        # Held as a bare descriptor, the lease lasts until `close` or the process's very end.
        self._lease = lease.detach()
        forking.holders.add(self)
        self.client = self.attempt(
            lambda: _jax_private.connect_to_coordinator(self.address, peers.rank)
        )

    def attempt(self, step: Callable[[], T]) -> T:
        """Runs a step that waits inside JAX for all ranks, and gives up if one is lost."""
        worker = Worker("start-up")
        try:
            result = worker.run(step, Deadline(self._peers, _WHAT))
        except BaseException:
            leak(self)
            worker.close(patience=0)
            raise
        worker.close()
        return result

    def close(self, watcher: object = None) -> None:
        """Leaves. The coordinator stays for as long as `watcher` lives."""
        if self._peers.control.troubled:
            # Saying goodbye to a coordinator that is out of reach would abort this process.
            leak(self.client)
            return
        forking.holders.discard(self)
        self.client.shutdown()
        if watcher is None:
            socket.close(self._lease)
        else:
            weakref.finalize(watcher, socket.close, self._lease).atexit = False

    def after_fork(self) -> None:
        """The coordinator must not outlive the rank for the sake of its child."""
        forking.holders.discard(self)
        socket.close(self._lease)

    def _take_lease(self, announcement: Any) -> socket.socket:
        host, self.address, port = self._peers.exchange(
            _WHAT, announcement and [self._peers.control.address, *announcement]
        )[0]
        lease = socket.create_connection((host, int(port)), self._peers.timeout)
        try:
            self._peers.exchange(_WHAT)
        except BaseException:
            lease.close()
            raise
        return lease


def _launch(host: str, size: int) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("coordinator_main.py"), host, str(size)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def _await_announcement(process: subprocess.Popen[str]) -> list[str]:
    log = ""
    for line in process.stdout or ():
        if line.startswith("ready "):
            return line.split()[1:]
        log += line
    raise BackendUnavailableError(f"JAX's coordinator did not start:\n{log}")
