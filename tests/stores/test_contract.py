"""What every store does, whichever way it keeps its keys."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from rsdist.errors import DistTimeoutError
from rsdist.stores import FileStore, HashStore, PrefixStore, TCPStore, as_store

OWN = ["hash", "file", "tcp", "prefix"]
TORCH = ["torch server", "torch client", "torch hash", "torch file"]


@pytest.fixture(params=[*OWN, *(pytest.param(kind, marks=pytest.mark.torch) for kind in TORCH)])
def kind(request):
    return request.param


@pytest.fixture
def store(kind, tmp_path, remote_server):
    if kind in TORCH:
        import torch.distributed as torch
    with TCPStore("127.0.0.1", 0, is_master=True) as server:
        if kind == "torch server":
            theirs = torch.TCPStore("127.0.0.1", 0, is_master=True)
        makers = {
            "hash": HashStore,
            "file": lambda: FileStore(tmp_path / "store"),
            "tcp": lambda: TCPStore("127.0.0.1", server.port),
            "prefix": lambda: PrefixStore("outer", PrefixStore("inner", server)),
            "torch server": lambda: TCPStore("127.0.0.1", theirs.port),
            # Some of torch's calls hold the GIL, which a server in this process would need.
            "torch client": lambda: as_store(torch.TCPStore("127.0.0.1", next(remote_server()))),
            "torch hash": lambda: as_store(torch.HashStore()),
            "torch file": lambda: as_store(torch.FileStore(str(tmp_path / "store"))),
        }
        with makers[kind]() as store:
            store.set_timeout(30)
            yield store


def test_values_come_back_as_bytes(store):
    values = ["grüß", b"", bytes(range(256)), bytearray(b"a"), memoryview(b"b")]
    keys = ["text", "", "ключ/with space", "array", "view"]
    store.multi_set(keys, values)
    assert store.multi_get(keys) == ["grüß".encode(), b"", bytes(range(256)), b"a", b"b"]
    assert store.get("array") == b"a"
    assert store.multi_get([]) == []


def test_add_counts_in_decimal_text(store):
    assert store.add("n", 2**40) == 2**40
    assert store.add("n", -(2**41)) == -(2**40)
    assert store.get("n") == b"-1099511627776"
    store.set("n", "7")
    assert store.add("n", 1) == 8


def test_compare_set(store):
    assert store.compare_set("k", "old", "new") == b"old"
    assert not store.check(["k"])
    assert store.compare_set("k", "", "first") == b"first"
    assert store.compare_set("k", "wrong", "second") == b"first"
    assert store.compare_set("k", "first", "second") == b"second"


def test_append_delete_and_count(store):
    before = store.num_keys()
    store.append("log", "a")
    store.append("log", b"b")
    assert store.get("log") == b"ab"
    assert store.num_keys() == before + 1
    assert "log" in store.list_keys()
    assert store.delete_key("log")
    assert not store.check(["log"])


def test_timeout_names_only_the_missing_keys_and_spoils_nothing(store):
    store.set("here", "1")
    start = time.monotonic()
    with pytest.raises(DistTimeoutError, match="'gone', 'lost'") as caught:
        store.wait(["gone", "here", "lost"], timedelta(milliseconds=50))
    assert 0.05 <= time.monotonic() - start < 10
    assert "here" not in str(caught.value)
    store.set("gone", "2")
    assert store.get("gone") == b"2"


def test_get_obeys_set_timeout(store):
    store.set_timeout(timedelta(milliseconds=200))
    assert store.timeout == timedelta(milliseconds=200)
    with pytest.raises(DistTimeoutError, match="never"):
        store.get("never")


def test_a_waiting_thread_holds_up_no_other(store):
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(store.multi_get, ["a", "b", "a"])
        time.sleep(0.03)
        store.set("a", "1")
        assert not waiter.done()
        store.add("b", 2)
        assert waiter.result(20) == [b"1", b"2", b"1"]


def test_threads_lose_no_add(store):
    start = threading.Barrier(4)

    def count():
        start.wait()
        return [store.add("n", 1) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        tickets = [n for future in [pool.submit(count) for _ in range(4)] for n in future.result()]
    assert sorted(tickets) == list(range(1, 201))


@pytest.mark.parametrize("kind", OWN)
def test_bad_input_is_refused_and_changes_nothing(store):
    store.multi_set(["text", "most", "full"], ["abc", str(2**63 - 1), bytes(8 * 2**20)])
    refusals = [
        (TypeError, "key must be a str", lambda: store.set(1, "v")),
        (TypeError, "str or bytes", lambda: store.set("k", 1)),
        (TypeError, r"write \['k'\]", lambda: store.wait("k")),
        (TypeError, "integer", lambda: store.add("k", 1.5)),
        (ValueError, "2 keys but 1 values", lambda: store.multi_set(["k", "l"], ["v"])),
        (ValueError, "8,191 bytes in a key", lambda: store.get("k" * 8192)),
        (ValueError, "8,388,608 bytes", lambda: store.set("k", bytes(8 * 2**20 + 1))),
        (ValueError, "8,388,608 bytes", lambda: store.append("full", "x")),
        (ValueError, "keys in a call", lambda: store.check(["k"] * (2**17 + 1))),
        (ValueError, "in a call", lambda: store.multi_set(["k"] * 9, [bytes(8 * 2**20)] * 9)),
        (ValueError, "holds b'abc'", lambda: store.add("text", 1)),
        (ValueError, "64 bits", lambda: store.add("most", 1)),
        (ValueError, "64 bits", lambda: store.add("k", 2**63)),
        (ValueError, "above zero", lambda: store.wait(["k"], -1)),
    ]
    for error, message, call in refusals:
        with pytest.raises(error, match=message):
            call()
    assert sorted(store.list_keys()) == ["full", "most", "text"]
    assert store.multi_get(["text", "full"]) == [b"abc", bytes(8 * 2**20)]


@pytest.mark.torch
@pytest.mark.parametrize("kind", [*OWN, "torch server", "torch client"])
def test_random_programs_match_torchs_own_store(store):
    import torch.distributed as torch

    reference, rng = torch.TCPStore("127.0.0.1", 0, is_master=True), random.Random(0)
    for _ in range(600):
        key, other = rng.choices("abcd", k=2)
        old, new = rng.choices(["", "1", "22", "x"], k=2)
        name, *arguments = rng.choice(
            [
                ("set", key, new),
                ("append", key, new),
                ("compare_set", key, old, new),
                ("add", "count", rng.randint(-5, 5)),
                ("delete_key", rng.choice([key, "count"])),
                ("check", [key, other]),
                ("multi_set", [key, other], [old, new]),
                ("multi_get", [k for k in "abcd" if reference.check([k])]),
                ("num_keys",),
            ]
        )
        assert getattr(store, name)(*arguments) == getattr(reference, name)(*arguments), name


def test_prefixes_keep_keys_apart_and_leave_the_store_open():
    with TCPStore("127.0.0.1", 0, True) as base:
        with PrefixStore("a", base) as first:
            first.set("k", "1")
        assert not PrefixStore("b", base).check(["k"])
        assert (first.list_keys(), PrefixStore("b", base).list_keys()) == (["k"], [])
        PrefixStore("ab", base).set("other", "2")
        assert first.list_keys() == ["k"]
        assert base.get("a/k") == b"1"
        assert first.host == "127.0.0.1"


def test_as_store_refuses_other_things():
    with pytest.raises(TypeError, match="not dict"):
        as_store({})


@pytest.mark.torch
def test_a_wrapped_torch_store_tells_its_host():
    import torch.distributed as torch

    server = torch.TCPStore("127.0.0.1", 0, is_master=True)
    assert as_store(torch.PrefixStore("p", server)).host == "127.0.0.1"
    assert as_store(torch.HashStore()).host is None
