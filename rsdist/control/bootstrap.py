"""Start-up: the ranks report to a store, then connect to each other.

Each rank makes a fixed number of small requests, so the store's traffic grows linearly. The table
of addresses, which every rank needs whole, travels over the new connections.
"""

import contextlib
import secrets
import time
from collections.abc import Callable

from rsdist.control import address as addresses
from rsdist.control.blame import name_ranks
from rsdist.control.channel import TICK, ControlChannel
from rsdist.control.deadline import Countdown, Deadline, Suspects
from rsdist.control.peers import Peers
from rsdist.control.waits import answer_inquiries
from rsdist.errors import DistTimeoutError, MismatchError
from rsdist.stores import PrefixStore, Store

_WHAT = "start-up"


def connect(store: Store, rank: int, size: int, timeout: float, address: str | None) -> Peers:
    """Waits for every rank, and returns all of them as peers on a new control channel."""
    address = address or addresses.from_environment()
    if size > 1:
        # A store that served an earlier group still holds its keys.
        store = PrefixStore(f"rsdist/{store.add(f'rsdist/joined/{rank}', 1)}", store)
        if report(store, rank, size, timeout):
            address = address or _address_between_machines(store)
    control = ControlChannel(rank, size, address or addresses.LOOPBACK, timeout)
    try:
        answer_inquiries(control)
        peers = Peers(control, "job", range(size), timeout)
        if peers.others:
            with peers.abandoning(_WHAT):
                _link(store, peers)
    except BaseException:
        control.troubled = True
        control.close()
        raise
    return peers


def report(store: Store, rank: int, size: int, timeout: float) -> bool:
    """Waits until all ranks have reported, and says whether they are on several machines."""
    claim = f"{addresses.machine_fingerprint()} {size} {rank}"
    machine, its_size, first = store.compare_set("first", "", claim).decode().split()
    if int(its_size) != size:
        _refuse(store, f"rank {first} has world size {its_size}, and rank {rank} has {size}")
    if machine != claim.split()[0]:
        store.set("spread", "")
    if store.host and not addresses.is_loopback(master := addresses.resolve(store.host)):
        store.set("master", master)
    store.append("begun", f"{rank} ")
    if store.add("count", 1) == size:
        if absent := _absent(store, size, "begun"):
            _refuse(store, f"two processes have the same rank, and none has {name_ranks(absent)}")
        store.compare_set("complete", "", "yes")
    # Last, so that a rank that dies on the way counts as absent.
    store.append("present", f"{rank} ")
    if (outcome := _await(store, "complete", timeout, lambda: _absent(store, size))) != "yes":
        raise MismatchError(outcome)
    return store.check(["spread"])


def _refuse(store: Store, reason: str) -> None:
    message = f"{_WHAT} failed: {reason}. Check RANK and WORLD_SIZE of every process."
    store.set("complete", message)
    raise MismatchError(message)


def _absent(store: Store, size: int, key: str = "present") -> list[int]:
    return sorted(set(range(size)) - set(map(int, store.get(key).split())))


def _await(store: Store, key: str, timeout: float, awaited: Callable[[], list[int]]) -> str:
    countdown = Countdown(_WHAT, timeout)
    while True:
        with contextlib.suppress(DistTimeoutError):
            store.wait([key], max(countdown.until_due(), TICK))
            return store.get(key).decode()
        countdown.tick(lambda: Suspects(awaited()))


def _address_between_machines(store: Store) -> str:
    if store.host and not addresses.is_loopback(master := addresses.resolve(store.host)):
        return addresses.route_to(master)
    # On the master's own machine its name often means loopback; the others know better.
    if store.check(["master"]):
        return addresses.route_to(store.get("master").decode())
    return addresses.outward()


def _link(store: Store, peers: Peers) -> None:
    control, deadline = peers.control, Deadline(peers, _WHAT)
    if peers.rank == 0:
        control.token = secrets.token_hex(16)
        store.set("rank 0", f"{control.address} {control.listen()} {control.token}")
        peers.post(peers.others, "table", peers.take(peers.others, "address", deadline))
    else:
        host, port, control.token = _await(store, "rank 0", peers.timeout, lambda: [0]).split()
        control.dial(0, host, int(port))
        peers.post([0], "address", [control.address, control.listen()])
        # Only rank 0 can see who is missing, so its verdict gets time to arrive.
        table = peers.take([0], "table", Deadline(peers, _WHAT, timeout=peers.timeout + 3))[0]
        deadline = Deadline(peers, _WHAT)
        for rank in range(1, peers.rank):
            control.dial(rank, *table[str(rank)])
    while unlinked := control.unlinked():
        deadline.check(unlinked)
        time.sleep(0.002)
    control.stop_listening()
