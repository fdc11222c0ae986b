"""Lets torch's stores stand in for rsdist's, without importing torch."""

from datetime import timedelta
from typing import Any

from rsdist.errors import PeerLostError
from rsdist.stores.base import STORE_TIMEOUT, Store
from rsdist.timeouts import as_seconds


def as_store(store: Any) -> Store:
    """Returns an rsdist store as it is, and wraps a torch store.

    Raises:
        TypeError: It is neither.
    """
    if isinstance(store, Store):
        return store
    if all(hasattr(store, name) for name in ("multi_set", "add", "compare_set", "timeout")):
        return TorchStore(store)
    raise TypeError(f"expected an rsdist or torch store, not {type(store).__name__}")


class TorchStore(Store):
    """A torch store with rsdist's checks and errors.

    It waits by polling: torch's own wait ignores Ctrl-C, and blocks the store for other threads.
    """

    def __init__(self, store: Any) -> None:
        self.wrapped = store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.host, self.port = getattr(store, "host", None), getattr(store, "port", None)

    @property
    def timeout(self) -> timedelta:
        # To torch, zero means no limit.
        return self.wrapped.timeout or timedelta.max

    def set_timeout(self, timeout: float | timedelta) -> None:
        self.wrapped.set_timeout(timedelta(seconds=as_seconds(timeout, STORE_TIMEOUT)))

    def num_keys(self) -> int:
        return self._call("num_keys")

    def list_keys(self) -> list[str]:
        return self._call("list_keys")

    def close(self) -> None:
        """Does nothing: torch frees a store when nothing refers to it."""

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self.wrapped, method)(*arguments)
        except RuntimeError as error:
            if type(error).__name__ == "DistNetworkError":
                raise PeerLostError(f"lost the store at {self.host} during {method}") from error
            raise

    def _set(self, keys: list[str], values: list[bytes]) -> None:
        self._call("multi_set", keys, values)
        # torch does not wait for its server to confirm a write; the answer to a read does that.
        self._check([])

    def _get(self, keys: list[str]) -> list[bytes]:
        return self._call("multi_get", keys)

    def _add(self, key: str, amount: int) -> int:
        return self._call("add", key, amount)

    def _append(self, key: str, value: bytes) -> None:
        self._call("append", key, value)
        self._check([])

    def _compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        return self._call("compare_set", key, expected, desired)

    def _delete(self, key: str) -> bool:
        return self._call("delete_key", key)

    def _check(self, keys: list[str]) -> bool:
        return self._call("check", keys)
