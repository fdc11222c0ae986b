"""The server of a TCP store: one thread that moves bytes between sockets and the service."""

import errno
import itertools
import logging
import selectors
import socket
import threading
import time
from contextlib import suppress
from typing import ClassVar, Self

from rsdist.errors import DistError
from rsdist.stores import forking
from rsdist.stores.service import Service, Session
from rsdist.stores.wire import Parser

EVERY_INTERFACE = "*"

_log = logging.getLogger("rsdist")


class _Client(Session):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.socket = connection
        self.parser = Parser()


class Server:
    """Serves a table on one address until its last tenant releases it.

    Attributes:
        port: The port, which the system chose if 0 was asked for.
        linger: For how many seconds at most it then goes on while clients are connected.
    """

    _shared: ClassVar[dict[tuple[str, int], Self]] = {}
    _sharing: ClassVar = threading.RLock()

    def __init__(self, host: str, port: int) -> None:
        self._listener = _listen(host, port)
        self.port: int = self._listener.getsockname()[1]
        self._address = (host, self.port)
        self.linger = 0.0
        self._tenants = 1
        self._service = Service()
        self._clients: set[_Client] = set()
        self._deadline: float | None = None
        self._wakeups, self._waker = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._wakeups, selectors.EVENT_READ)
        forking.holders.add(self)
        self._thread = threading.Thread(target=self._serve, name="rsdist-store", daemon=True)
        self._thread.start()

    @classmethod
    def shared(cls, host: str, port: int) -> Self:
        """The server that this method already started on that address, or else a new one."""
        with cls._sharing:
            if server := cls._shared.get((host, port)):
                server._tenants += 1
            else:
                server = cls(host, port)
                cls._shared[server._address] = server
            return server

    def release(self) -> None:
        """Gives up one tenancy. The last one stops the server and frees the port."""
        with self._sharing:
            self._tenants -= 1
            if self._tenants != 0:
                return
            self._shared.pop(self._address, None)
            self._deadline = time.monotonic() + self.linger
            self._waker.close()
        # The garbage collector may release a store on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def after_fork(self) -> None:
        self._tenants = 0
        self._shared.clear()
        self._waker.close()
        self._close_sockets()

    def _close_sockets(self) -> None:
        for each in [self._listener, self._wakeups, *(client.socket for client in self._clients)]:
            each.close()
        self._selector.close()

    def _serve(self) -> None:
        try:
            while self._deadline is None:
                self._turn(None)
            self._selector.unregister(self._wakeups)
            while self._clients and (left := self._deadline - time.monotonic()) > 0:
                self._turn(left)
        finally:
            self._close_sockets()

    def _turn(self, timeout: float | None) -> None:
        for key, events in self._selector.select(timeout):
            if key.fileobj is self._listener:
                self._accept()
            elif key.data is not None:
                # The sender hears first: a client that it wakes may end this process.
                self._attend(key.data, readable=bool(events & selectors.EVENT_READ))
                while self._service.woken:
                    self._attend(self._service.woken.popleft(), readable=False)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                _log.warning("the store cannot accept a client: raise `ulimit -n`")
                time.sleep(0.1)
            return
        client = _Client(connection)
        self._clients.add(client)
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._selector.register(connection, selectors.EVENT_READ, client)

    def _attend(self, client: _Client, readable: bool) -> None:
        if client not in self._clients:
            return
        try:
            if readable:
                data = client.socket.recv(256 * 1024)
                if not data:
                    raise ConnectionResetError
                client.parser.buffer += data
            # A client that does not take its replies is not read, so it cannot pile them up.
            while _flush(client) and (request := client.parser.next_request()):
                self._service.hold(client, 0)
                self._service.handle(client, *request)
            self._service.hold(client, client.parser.held())
        except BlockingIOError:
            pass
        except (OSError, ValueError) as error:
            _log.debug("the store dropped a client: %r", error)
            self._drop(client)
            return
        event = selectors.EVENT_WRITE if client.replies else selectors.EVENT_READ
        self._selector.modify(client.socket, event, client)

    def _drop(self, client: _Client) -> None:
        self._service.forget(client)
        self._service.hold(client, 0)
        self._selector.unregister(client.socket)
        self._clients.remove(client)
        client.socket.close()


def _flush(client: _Client) -> bool:
    """Sends what the socket takes, and says whether that was everything."""
    replies = client.replies
    with suppress(BlockingIOError):
        while replies:
            sent = client.socket.sendmsg(itertools.islice(replies, 512))
            while replies and len(replies[0]) <= sent:
                sent -= len(replies.popleft())
            if sent:
                replies[0] = memoryview(replies[0])[sent:]
    return not replies


def _listen(host: str, port: int) -> socket.socket:
    try:
        if host == EVERY_INTERFACE:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(("", port), family=family, dualstack_ipv6=both)
        else:
            # IPv4 first: "localhost" is also ::1, which many containers lack.
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reason = "the port is in use, perhaps by another job; choose another"
        else:
            reason = f"{error.strerror}; the host must be a name or an address of this machine"
        raise DistError(f"cannot serve a store on {host}:{port}: {reason}") from error
    listener.listen(65535)
    listener.setblocking(False)
    return listener
