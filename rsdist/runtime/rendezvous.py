"""Gives the ranks of a job a fresh key space on a store that they all reach.

Each rank counts its own openings in the store, and the n-th openings of all ranks share a key
space. So a job can init, destroy and init again, or hold several groups at once.
"""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rsdist import identity as identities
from rsdist.control.address import is_loopback
from rsdist.control.blame import name_ranks
from rsdist.control.deadline import Countdown, Suspects
from rsdist.errors import DistError, DistTimeoutError, PeerLostError
from rsdist.identity import Identity, integer_variable, under_rsdist
from rsdist.runtime import places
from rsdist.stores import HashStore, PrefixStore, Store, TCPStore
from rsdist.stores.base import attempts
from rsdist.stores.file import JobFileStore
from rsdist.stores.server import EVERY_INTERFACE, Server

# Where rsdist's launcher lists the ranks that have ended, each as "rank:status ".
_EXITS_KEY = "rsdist/exits"
_PORT_KEY = "rsdist/port"
# How long rank 0 goes on serving ranks that are slower to close.
_LINGER_SECONDS = 2.0
# A long wait is cut into turns, between which a rank looks for news.
_TURN_SECONDS = 1.0


def open_store(init_method: str | None, identity: Identity, timeout: float) -> Store:
    """The job's store, without keys. Its `close` releases all that was opened.

    This waits for rank 0 where rank 0 serves, and for no other rank. The store keeps the `timeout`.
    """
    place = places.locate(init_method, identity)
    if place is None:
        store = HashStore()
        store.set_timeout(timeout)
        return store
    if isinstance(place, Path):
        return _Opening(JobFileStore(str(place), timeout), identity.rank)
    if place.port == 0:
        return _open_beside_jax(place.host, identity.rank, timeout)
    if not place.by_launcher:
        if identity.rank == 0:
            places.await_name(place.host, timeout)
            return _serve(places.listening_host(place.host), place.port, timeout)
        return _join(place.host, lambda _: place.port, identity.rank, timeout)
    agent = TCPStore(place.host, place.port, timeout=timeout)
    if under_rsdist():
        whole_job = identity.world_size == integer_variable("WORLD_SIZE")
        return (_SupervisedOpening if whole_job else _Opening)(agent, identity.rank)
    if places.on_one_machine(identity):
        return _Opening(agent, identity.rank, scope=_this_attempt())
    with agent:
        return _open_beside_agent(agent, identity.rank, timeout)


def without_stale_keys(store: Store, identity: Identity, timeout: float) -> Store | None:
    """A store to use instead of the program's, if that is torchrun's, whose keys outlive restarts.

    The caller closes it.
    """
    base = store
    while isinstance(base, PrefixStore):
        base = base.underlying_store
    if not places.is_torchruns(base.host, getattr(base, "port", None)):
        return None
    launched = identities.from_environment()
    if places.on_one_machine(launched):
        return PrefixStore(_this_attempt(), store)
    # The agents' counts of restarts may differ, and only the whole job has a rank 0 at the master.
    is_whole = (launched.rank, launched.world_size) == (identity.rank, identity.world_size)
    return _open_beside_agent(store, identity.rank, timeout) if is_whole else None


def _this_attempt() -> str:
    return f"rsdist/restart {integer_variable('TORCHELASTIC_RESTART_COUNT') or 0}"


def report_exit(store: Store, rank: int, code: int) -> None:
    """For a launcher: tells ranks that wait on its store that one of them has ended."""
    store.append(_EXITS_KEY, f"{rank}:{code} ")


class _Opening(PrefixStore):
    """The key space of a rank's next opening of `base`, which it then owns."""

    def __init__(self, base: Store, rank: int, scope: str = "rsdist") -> None:
        try:
            self.number = base.add(f"{scope}/openings/{rank}", 1)
        except BaseException:
            base.close()
            raise
        super().__init__(f"{scope}/{self.number}", base)

    def close(self) -> None:
        self.underlying_store.close()


class _SupervisedOpening(_Opening):
    """Under rsdist's launcher, a wait ends as soon as a rank has died, even one that never came."""

    def _wait(self, keys: list[str], seconds: float) -> list[str]:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > _TURN_SECONDS:
            # A launcher that is slow to answer has until the deadline.
            with suppress(DistTimeoutError):
                if not super()._wait(keys, _TURN_SECONDS):
                    return []
                # A rank may have set the keys just before its end.
                if (lost := self._lost_ranks()) and not self.check(keys):
                    raise PeerLostError(f"start-up failed: {name_ranks(lost)} has ended.", lost)
        return super()._wait(keys, max(left, 0.001))

    def _lost_ranks(self) -> list[int]:
        base = self.underlying_store
        exits = base.get(_EXITS_KEY).split() if base.check([_EXITS_KEY]) else []
        for rank, status in (map(int, entry.split(b":")) for entry in exits):
            # Only the first: those that follow ended because of it.
            if status or base.add(f"rsdist/openings/{rank}", 0) < self.number:
                return [rank]
        return []


def _serve(host: str, port: int, timeout: float) -> Store:
    try:
        base = TCPStore(host, port, is_master=True, timeout=timeout, multi_tenant=True)
    except DistError:
        # The program may have set up torch.distributed, or a store of its own, on this port.
        mine = psutil.Process().net_connections("tcp")
        if not any(each.status == "LISTEN" and each.laddr.port == port for each in mine):
            raise
        base = TCPStore(host, port, timeout=timeout)
    base._linger(_LINGER_SECONDS)
    return _Opening(base, rank=0)


def _join(host: str, find_port: Callable[[float], int], rank: int, timeout: float) -> Store:
    """Reaches rank 0's store, passing over one that is closing and waiting for the next."""
    countdown, reason = Countdown("start-up", timeout), ""

    def suspects() -> Suspects:
        return Suspects([0], f"at {host}{reason}")

    for _ in attempts(timeout, longest_pause=0.1):
        countdown.tick(suspects)
        waited = time.monotonic() - countdown.start
        # Short at first, since the port may be stale; then longer, since the server may be busy.
        turn = max(0.05, min(waited / 2, timeout - waited, 5 * _TURN_SECONDS))
        try:
            if store := _try_to_join(TCPStore(host, find_port(turn), timeout=turn), rank, timeout):
                return store
        except (PeerLostError, DistTimeoutError) as error:
            reason = f"; last: {error}"
    raise countdown.timed_out(suspects())


def _try_to_join(base: TCPStore, rank: int, timeout: float) -> Store | None:
    """Unless rank 0 has yet to make this opening. It may close this store first, so none waits."""
    with ExitStack() as undo:
        undo.enter_context(base).set_timeout(timeout)
        base._blame(0)
        if base.add("rsdist/openings/0", 0) <= base.add(f"rsdist/openings/{rank}", 0):
            return None
        undo.pop_all()
    return _Opening(base, rank)


def _open_beside_agent(agent: Store, rank: int, timeout: float) -> Store:
    """Has rank 0 serve a store of its own, and uses torchrun's only to publish the port.

    The agent's keys outlive a restart, and on several machines the agents' restart counts can
    differ, so nothing in that store tells old keys from new. A dead rank's port refuses.
    """

    def find_port(seconds: float) -> int:
        agent.wait([_PORT_KEY], seconds)
        return int(agent.get(_PORT_KEY))

    if rank != 0:
        return _join(str(agent.host), find_port, rank, timeout)
    host = str(agent.host) if is_loopback(str(agent.host)) else EVERY_INTERFACE
    return _serve_anywhere(host, timeout, agent.set)


def _open_beside_jax(host: str, rank: int, timeout: float) -> Store:
    """Likewise with the coordinator of a world that `jax.distributed.initialize` made."""
    from rsdist import _jax_private

    coordinator = _jax_private.joined_world()[0]

    def find_port(seconds: float) -> int:
        try:
            return int(coordinator.blocking_key_value_get(_PORT_KEY, int(1000 * seconds)))
        except RuntimeError:
            raise DistTimeoutError("it has not published its port") from None

    if rank != 0:
        return _join(host, find_port, rank, timeout)
    publish = functools.partial(coordinator.key_value_set, allow_overwrite=True)
    return _serve_anywhere(places.listening_host(host), timeout, publish)


def _serve_anywhere(host: str, timeout: float, publish: Callable[[str, str], None]) -> Store:
    """Openings that overlap share a server, as only the latest port is published."""
    store = _serve(host, Server.shared_port(host), timeout)
    publish(_PORT_KEY, str(Server.shared_port(host)))
    return store
