"""One connection to every other rank, for small messages and for noticing a death at once."""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rsdist.control import address as addresses
from rsdist.stores import forking

Handler = Callable[[int, Any], None]

TICK = 0.05
"""Seconds between the checks that a waiting thread makes."""

_CHORE_INTERVAL = 0.25
_LONGEST_GREETING = 1024


@dataclass
class _Link:
    connection: socket.socket
    rank: int | None = None
    unread: bytes = b""
    sending: threading.Lock = field(default_factory=threading.Lock)


class ControlChannel:
    """Lines of JSON between ranks, read by one background thread.

    A message goes to the handler of its topic, or waits in an inbox until it is collected.
    """

    def __init__(self, rank: int, size: int, address: str, timeout: float) -> None:
        self.rank, self.size, self.address = rank, size, address
        self.token = ""
        self.lost: dict[int, float] = {}
        self.troubled = False
        self.chores: list[Callable[[], None]] = []
        self.inherited = False
        self._timeout = timeout
        self._links: dict[int, _Link] = {}
        self._inbox: dict[tuple[str, int], deque[Any]] = {}
        self._handlers: dict[str, Handler] = {}
        self._news = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._listener: socket.socket | None = None
        self._alarm, self._bell = socket.socketpair()
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._reader = threading.Thread(target=self._read, name="rsdist-control", daemon=True)
        self._reader.start()
        forking.holders.add(self)

    def listen(self) -> int:
        """Accepts the ranks that know the token, and returns the port."""
        self._listener = socket.create_server(
            (self.address, 0), family=addresses.family(self.address), backlog=self.size
        )
        self._selector.register(self._listener, selectors.EVENT_READ)
        return self._listener.getsockname()[1]

    def stop_listening(self) -> None:
        with self._news:
            if self._listener is not None:
                self._selector.unregister(self._listener)
                self._listener.close()
                self._listener = None

    def dial(self, rank: int, host: str, port: int) -> None:
        try:
            connection = socket.create_connection((host, port), self._timeout)
        except OSError:
            self.lost[rank] = time.monotonic()
            return
        self._links[rank] = self._adopt(connection, rank)
        self.post([rank], self.token, self.rank)

    def unlinked(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank and rank not in self._links]

    def post(self, ranks: Iterable[int], topic: str, body: Any = None) -> None:
        """Sends a message. A broken connection is the reader's to report."""
        line = json.dumps([topic, body]).encode() + b"\n"
        for rank in ranks:
            if rank == self.rank:
                self._deliver(rank, *json.loads(line))
            elif link := self._links.get(rank):
                with link.sending, contextlib.suppress(OSError):
                    link.connection.sendall(line)

    def collect(self, ranks: Iterable[int], topic: str, patience: float) -> dict[int, Any]:
        """The next message of each rank that sends one within `patience` seconds."""
        keys = [(topic, rank) for rank in ranks]
        with self._news:
            self._news.wait_for(lambda: all(key in self._inbox for key in keys), patience)
            return {key[1]: self._pop(key) for key in keys if key in self._inbox}

    def subscribe(self, topic: str, handler: Handler) -> None:
        """Hands a topic's messages, early ones included, to a handler that must not block."""
        with self._news:
            self._handlers[topic] = handler
            for key in [key for key in self._inbox if key[0] == topic]:
                for body in self._inbox.pop(key):
                    handler(key[1], body)

    def forget(self, prefix: str) -> None:
        with self._news:
            self._handlers = {t: h for t, h in self._handlers.items() if not t.startswith(prefix)}
            self._inbox = {k: q for k, q in self._inbox.items() if not k[0].startswith(prefix)}

    def close(self) -> None:
        if not self.inherited:
            self._bell.shutdown(socket.SHUT_WR)
            self._reader.join()
            self._release()
            forking.holders.discard(self)

    def after_fork(self) -> None:
        self.inherited = True
        self._release()
        forking.holders.discard(self)

    def _release(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._bell.close()

    def _pop(self, key: tuple[str, int]) -> Any:
        body = self._inbox[key].popleft()
        if not self._inbox[key]:
            del self._inbox[key]
        return body

    def _adopt(self, connection: socket.socket, rank: int | None) -> _Link:
        connection.settimeout(self._timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        addresses.keep_alive(connection)
        link = _Link(connection, rank)
        self._selector.register(connection, selectors.EVENT_READ, link)
        return link

    def _read(self) -> None:
        chores_due = 0.0
        while True:
            for key, _ in self._selector.select(_CHORE_INTERVAL):
                if key.fileobj is self._alarm:
                    return
                if key.data is None:
                    self._accept()
                else:
                    self._receive(key.data)
            if time.monotonic() >= chores_due:
                chores_due = time.monotonic() + _CHORE_INTERVAL
                for chore in tuple(self.chores):
                    chore()

    def _accept(self) -> None:
        with self._news, contextlib.suppress(OSError):
            if self._listener is not None:
                self._adopt(self._listener.accept()[0], None)

    def _receive(self, link: _Link) -> None:
        try:
            data = link.connection.recv(1 << 16)
            *lines, link.unread = (link.unread + data).split(b"\n")
            for line in lines:
                topic, body = json.loads(line)
                if link.rank is not None:
                    self._deliver(link.rank, topic, body)
                elif topic == self.token and body in self.unlinked():
                    link.rank, self._links[body] = body, link
                else:
                    raise ValueError("not a rank of this job")
            if data and (link.rank is not None or len(link.unread) <= _LONGEST_GREETING):
                return
        except (OSError, ValueError, TypeError, RecursionError):
            pass
        self._selector.unregister(link.connection)
        link.connection.close()
        if link.rank is not None:
            self.lost[link.rank] = time.monotonic()

    def _deliver(self, sender: int, topic: str, body: Any) -> None:
        with self._news:
            handler = self._handlers.get(topic)
            if handler is None:
                self._inbox.setdefault((topic, sender), deque()).append(body)
                self._news.notify_all()
                return
        handler(sender, body)
