import fcntl
import os
import time

import pytest

from rsdist.errors import DistError, DistTimeoutError
from rsdist.stores import FileStore

# Frozen: every release must read this.
FORMAT_1 = (
    b"rsdist store 1\n"
    b"\x04\x00\x00\x00\x00\x00\x00\x00\x00"
    b"\x01\x01\x00\x00\x00\x02\x00\x00\x00ahi"
    b"\x02\x01\x00\x00\x00\x01\x00\x00\x00a!"
    b"\x01\x01\x00\x00\x00\x02\x00\x00\x00n42"
    b"\x01\x01\x00\x00\x00\x00\x00\x00\x00x"
    b"\x03\x01\x00\x00\x00\x00\x00\x00\x00x"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def test_format_1_is_written_and_read(path):
    with FileStore(path) as store:
        store.set("a", "hi")
        store.append("a", "!")
        store.add("n", 42)
        store.set("x", "")
        store.delete_key("x")
    assert path.read_bytes() == FORMAT_1
    assert path.stat().st_mode & 0o777 == 0o600
    with FileStore(path) as store:
        assert store.multi_get(store.list_keys()) == [b"hi!", b"42"]


def test_a_record_that_its_writer_did_not_finish_is_dropped(path):
    for size in range(len(b"rsdist store 1\n"), len(FORMAT_1)):
        path.write_bytes(FORMAT_1[:size])
        with FileStore(path) as first, FileStore(path) as second:
            first.append("a", "?")
            assert second.get("a") in (b"?", b"hi?", b"hi!?")


def test_an_unfinished_record_is_cut_off_though_the_next_are_shorter(path):
    with FileStore(path) as store:
        store.set("long", b"\xff" * 200)
    path.write_bytes(path.read_bytes()[:-1])
    with FileStore(path) as first, FileStore(path) as second:
        first.set("a", "hi")
        assert second.list_keys() == ["a"]


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        (b"my thesis", ValueError, "not an rsdist store"),
        (b"rsdist store 2\nnew things", ValueError, "format 2"),
        (FORMAT_1 + b"\xff" * 20, DistError, "damaged"),
    ],
)
def test_other_files_are_refused_and_left_alone(path, contents, error, message):
    path.write_bytes(contents)
    with pytest.raises(error, match=message):
        FileStore(path, 1)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == contents


def test_the_file_lasts_until_all_of_its_world_have_come_and_gone(path):
    with FileStore(path, 3) as early:
        early.set("k", "v")
    with FileStore(path, 3) as second:
        FileStore(path, 3).close()
        assert second.get("k") == b"v" and path.exists()
    assert not list(path.parent.iterdir())


def test_a_file_that_a_whole_world_opened_and_abandoned_starts_empty(path):
    path.write_bytes(FORMAT_1)
    with FileStore(path, 1) as store:
        assert store.num_keys() == 0


def test_a_lock_that_is_never_released_ends_in_a_timeout(path):
    with FileStore(path) as store, open(path) as holder:
        store.set_timeout(0.1)
        fcntl.flock(holder, fcntl.LOCK_EX)
        start = time.monotonic()
        with pytest.raises(DistTimeoutError, match="locked"):
            store.add("n", 1)
        assert time.monotonic() - start < 10
        fcntl.flock(holder, fcntl.LOCK_UN)
        assert store.add("n", 1) == 1


def test_closing_frees_the_descriptors(path):
    before = os.listdir("/dev/fd")
    store = FileStore(path)
    store.close()
    store.close()
    assert os.listdir("/dev/fd") == before
    with pytest.raises(DistError, match="closed"):
        store.set("k", "v")


@pytest.mark.parametrize("header", [b"rsdist store 1", b"rsdist st", b"rsdist store 1\r\n"])
def test_a_cut_or_resaved_header_is_called_damaged(header, tmp_path):
    (tmp_path / "store").write_bytes(header)
    with pytest.raises(ValueError, match="is damaged"):
        FileStore(str(tmp_path / "store"))
    assert (tmp_path / "store").read_bytes() == header
