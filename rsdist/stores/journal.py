"""A table kept in a file as a log of changes. docs/stores.md describes the format."""

import os
import re
import struct
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from io import FileIO

from rsdist.errors import DistError, DistTimeoutError
from rsdist.stores import forking
from rsdist.stores.base import attempts
from rsdist.stores.table import MAX_KEY_BYTES, MAX_VALUE_BYTES, Table, appended
from rsdist.system import IS_UNIX, require_unix

if IS_UNIX:
    import fcntl

_MAGIC = b"rsdist store "
_HEADER = _MAGIC + b"1\n"
_RECORD = struct.Struct("<BII")


class Record(IntEnum):
    SET = 1
    APPEND = 2
    DELETE = 3
    OPENED = 4


class Journal(Table):
    """Inside `locked`, the table is current, and a change to it is written to the file.

    Each user also holds a shared lock on a second file. The system drops that lock when a
    process dies, so it tells a file in use from one that a killed job left behind.
    """

    def __init__(self, path: str) -> None:
        require_unix("A store in a file")
        super().__init__()
        self.path = path
        self.counts: Counter[int] = Counter()
        self._file: FileIO | None = None
        self._presence: FileIO | None = None
        self._position = 0
        self._closed = False
        self._threads = threading.Lock()
        forking.holders.add(self)

    @contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        with self._threads:
            if self._closed:
                raise DistError(f"the store in {self.path} is closed")
            try:
                self._lock(seconds)
                self._read_news()
                if self._presence is None:
                    self._presence = _open(f"{self.path}.lock")
                    fcntl.flock(self._presence, fcntl.LOCK_SH)
                yield
            finally:
                if self._file is not None:
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    def set(self, key: bytes, value: bytes) -> None:
        self.write(Record.SET, key, value)

    def append(self, key: bytes, value: bytes) -> None:
        appended(self.values.get(key, b""), value)  # Refuses before anything is written.
        self.write(Record.APPEND, key, value)

    def delete(self, key: bytes) -> bool:
        if present := key in self.values:
            self.write(Record.DELETE, key)
        return present

    def write(self, kind: Record, key: bytes = b"", value: bytes = b"") -> None:
        assert self._file is not None
        record = _RECORD.pack(kind, len(key), len(value)) + key + value
        if os.pwrite(self._file.fileno(), record, self._position) < len(record):
            raise OSError(f"no space left for the store in {self.path}")
        self._apply(kind, key, value)

    def alone(self) -> bool:
        """Whether no other living user has the file open."""
        assert self._presence is not None
        alone = _try_lock(self._presence)
        fcntl.flock(self._presence, fcntl.LOCK_SH)
        return alone

    def clear(self) -> None:
        assert self._file is not None
        self._file.truncate(len(_HEADER))
        self._forget()
        self._read_news()

    def leave(self, remove: bool) -> None:
        """Ends this user's presence while the file is locked, so that the last one knows it."""
        assert self._file is not None and self._presence is not None
        with suppress(FileNotFoundError):
            # If someone deleted the file, the path may by now be another store's.
            if self.alone() and os.fstat(self._file.fileno()).st_nlink:
                os.unlink(f"{self.path}.lock")
                if remove:
                    os.unlink(self.path)
        self._presence.close()
        self._closed = True

    def close(self) -> None:
        with self._threads:
            self._closed = True
            self._close_files()

    def after_fork(self) -> None:
        # An inherited descriptor would share its locks with the parent.
        self._threads = threading.Lock()
        self._close_files()
        self._forget()

    def _close_files(self) -> None:
        for file in filter(None, (self._file, self._presence)):
            file.close()
        self._file = self._presence = None

    def _forget(self) -> None:
        self.values.clear()
        self.counts.clear()
        self._position = 0

    def _lock(self, seconds: float) -> None:
        # A blocking flock has no deadline, and the holder may be a stopped process.
        for _ in attempts(seconds, longest_pause=0.005):
            self._file = self._file or _open(self.path)
            if not _try_lock(self._file):
                continue
            if self._presence or os.fstat(self._file.fileno()).st_nlink:
                return
            self._close_files()  # Its last user removed it just after we opened it.
        raise DistTimeoutError(f"another process kept {self.path} locked for {seconds:g} s")

    def _read_news(self) -> None:
        assert self._file is not None
        if self._position == 0:
            self._read_header(self._file)
        self._file.seek(self._position)
        news, start = self._file.readall(), 0
        while start + _RECORD.size <= len(news):
            kind, key_size, value_size = _RECORD.unpack_from(news, start)
            if (
                not 1 <= kind <= max(Record)
                or key_size > MAX_KEY_BYTES
                or value_size > MAX_VALUE_BYTES
            ):
                raise DistError(f"the store file {self.path} is damaged: delete it")
            middle = start + _RECORD.size + key_size
            if middle + value_size > len(news):
                break
            self._apply(kind, news[middle - key_size : middle], news[middle : middle + value_size])
            start = middle + value_size
        if start < len(news):
            self._file.truncate(self._position)  # Its writer died half-way through a record.

    def _read_header(self, file: FileIO) -> None:
        header = os.pread(file.fileno(), 32, 0)
        if not header:
            os.pwrite(file.fileno(), _HEADER, 0)
        elif not (header.startswith(_MAGIC) or _MAGIC.startswith(header)):
            raise ValueError(f"{self.path} is not an rsdist store: delete it or use another path")
        elif not (version := re.match(rb"(\d+)\n", header.removeprefix(_MAGIC))):
            raise ValueError(
                f"the store file {self.path} is damaged, as by cutting it short or saving it as "
                "text: delete it"
            )
        elif not header.startswith(_HEADER):
            raise ValueError(
                f"{self.path} is a store of format {version[1].decode()}, and this rsdist reads "
                "format 1: delete it, or use the same release on all ranks"
            )
        self._position = len(_HEADER)

    def _apply(self, kind: int, key: bytes, value: bytes) -> None:
        if kind == Record.SET:
            self.values[key] = value
        elif kind == Record.APPEND:
            self.values[key] = self.values.get(key, b"") + value
        elif kind == Record.DELETE:
            self.values.pop(key, None)
        self.counts[kind] += 1
        self._position += _RECORD.size + len(key) + len(value)


def _open(path: str) -> FileIO:
    return FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")


def _try_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
