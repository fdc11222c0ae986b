"""Passes the ranks' output on, each line tagged with its rank and kept whole."""

import codecs
import locale
import os
import re
import select
import selectors
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

# An unfinished line, such as a prompt, is shown after this long or at this length.
_UNFINISHED_SECONDS = 0.5
_UNFINISHED_CHARACTERS = 1 << 20
_TAIL_LINES = 60
# With this many characters unwritten, the ranks wait for the reader, as they would by themselves.
_MOST_UNWRITTEN = 1 << 22


class Console:
    """Writes on a thread, so that no reader can hold the launcher up or end it.

    Attributes:
        unwritten: How many characters are queued.
        has_no_reader: Whether standard output is a pipe whose reader has gone.
    """

    def __init__(self) -> None:
        self.unwritten, self.has_no_reader = 0, False
        self._queue: deque[tuple[IO[str], str]] = deque()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        # The source whose line is open, and whether that line was just returned to its start.
        self._open: Source | None = None
        self._returned = False

    def show(self, source: "Source", pieces: list[str]) -> None:
        with self._lock:
            if self._open is not source:
                self.end_line()
            text = []
            for piece in pieces:
                # A progress bar returns to the start of its line, and so needs its tag again.
                fresh = self._open is None or (self._returned and piece.strip("\r\n"))
                text.append(source.tag + piece if fresh else piece)
                self._open = None if piece[-1] == "\n" else source
                self._returned = piece[-1] == "\r"
            self._put(getattr(sys, source.stream), "".join(text))

    def say(self, message: str) -> None:
        """Writes a line of the launcher's own, from any thread."""
        with self._lock:
            self.end_line()
            self._put(sys.stderr, f"rsdist: {message}\n")

    def end_line(self) -> None:
        with self._lock:
            if self._open is not None:
                self._put(getattr(sys, self._open.stream), "\n")
                self._open = None

    def flush(self) -> None:
        while thread := self._thread:
            thread.join()

    def _put(self, stream: IO[str] | None, text: str) -> None:
        if stream is not None:
            self._queue.append((stream, text))
            self.unwritten += len(text)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
                stream, text = self._queue.popleft()
            try:
                _write(stream, text)
            except (OSError, ValueError) as error:  # Such as a full disk, which may empty again.
                self.has_no_reader |= isinstance(error, BrokenPipeError) and stream is sys.stdout
            with self._lock:
                self.unwritten -= len(text)


def _write(stream: IO[str], text: str) -> None:
    if stream not in (sys.__stdout__, sys.__stderr__):
        return print(text, end="", file=stream, flush=True)
    # Past Python's buffer, which would keep what failed, and raise again at the exit.
    stream.flush()
    data = memoryview(text.encode(stream.encoding, "backslashreplace"))
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [])


console = Console()
say = console.say


class Source:
    """One output stream of one rank.

    Attributes:
        tag: What each of its lines starts with on the console.
        tail: Its last lines.
    """

    def __init__(
        self, pipe: IO[bytes], rank: int, stream: str, hidden: bool, log: Path | None
    ) -> None:
        self.pipe, self.tag, self.stream, self.hidden = pipe, f"[rank {rank}] ", stream, hidden
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        self.log = log.open("ab", buffering=0) if log else None
        self.decoder = codecs.getincrementaldecoder(locale.getencoding())("backslashreplace")
        self.unfinished, self.since = "", 0.0
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)

    def close(self) -> None:
        self.pipe.close()
        if self.log:
            self.log.close()


class Relay:
    """Copies from pipes to whatever `sys.stdout` and `sys.stderr` are, so also into a notebook."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, source: Source) -> None:
        self._selector.register(source.pipe, selectors.EVENT_READ, source)

    def pump(self, seconds: float, may_hold_up: bool = False) -> bool:
        """Waits that long for output, passes on what there is, and says if there was any."""
        if may_hold_up and console.unwritten > _MOST_UNWRITTEN:
            time.sleep(seconds)
            return False
        events = self._selector.select(seconds)
        for key, _ in events:
            self._read(key.data)
        for key in self._selector.get_map().values():
            source = key.data
            overdue = time.monotonic() - source.since > _UNFINISHED_SECONDS
            if overdue or len(source.unfinished) > _UNFINISHED_CHARACTERS:
                self._show_unfinished(source)
        return bool(events)

    def drain(self) -> None:
        """Passes on what the pipes hold now. A process that writes without end cannot keep it."""
        for _ in range(32):
            if not self.pump(0):
                return

    def close(self) -> None:
        try:
            self.drain()
            for key in self._selector.get_map().values():
                self._show_unfinished(key.data)
            console.end_line()
        finally:
            for key in self._selector.get_map().values():
                key.data.close()
            self._selector.close()

    def _read(self, source: Source) -> None:
        data = os.read(source.pipe.fileno(), 1 << 16)
        if source.log:
            with suppress(OSError):
                source.log.write(data)
        text = source.decoder.decode(data, final=not data)
        if not source.unfinished:
            source.since = time.monotonic()
        *lines, source.unfinished = re.split(r"(?<=\n)|(?<=\r)(?!\n)", source.unfinished + text)
        if lines:
            source.since = time.monotonic()
            self._show(source, lines)
        if not data:
            self._show_unfinished(source)
            self._selector.unregister(source.pipe)
            source.close()

    def _show_unfinished(self, source: Source) -> None:
        if source.unfinished:
            piece, source.unfinished = source.unfinished, ""
            self._show(source, [piece])

    def _show(self, source: Source, pieces: list[str]) -> None:
        source.tail.extend(piece[:1000] for piece in pieces[-_TAIL_LINES:])
        if not source.hidden:
            console.show(source, pieces)
