"""How the launchers of one job, one on each machine, keep in step through the job's store."""

import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Self

from rsdist.control.address import LOOPBACK, UnknownHostError
from rsdist.errors import DistError, DistTimeoutError
from rsdist.launch.failures import Failure
from rsdist.launch.output import say
from rsdist.launch.supervisor import Layout
from rsdist.runtime import places
from rsdist.runtime.rendezvous import report_exit
from rsdist.stores import PrefixStore, Store, TCPStore
from rsdist.stores.base import attempts
from rsdist.timeouts import DEFAULT_TIMEOUT, Stopwatch

_BEAT_SECONDS = 0.25
_NOTICE_SECONDS = 5.0
_PREFIX = "rsdist launcher"


@dataclass(frozen=True)
class JobSpec:
    """What one launcher was told.

    Attributes:
        node: Without it, nodes are numbered as they arrive.
        may_serve: Whether a node without a number may become node 0.
        timeout: How long the nodes wait to meet.
        silence: A launcher that gives no sign of life for this long is lost.
        min_ranks: If set, the job is elastic, and goes on with that many ranks.
        min_nodes: If set, `nodes` is the most that it takes.
        last_call: How long its first world waits for more nodes than that.
    """

    ranks: int
    host: str
    port: int
    nodes: int = 1
    node: int | None = 0
    max_restarts: int = 0
    run_id: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    silence: float = 20.0
    may_serve: bool = True
    min_ranks: int | None = None
    min_nodes: int | None = None
    last_call: float = 2.0

    @property
    def address(self) -> str:
        """Node 0 may be told to listen on every interface, which is no address to call."""
        return LOOPBACK if self.host == "0.0.0.0" else self.host

    def agree(self, store: Store, is_node_0: bool) -> None:
        """Raises unless this launcher was told the same as node 0."""
        nodes = f"{self.min_nodes}:{self.nodes}" if self.min_nodes else self.nodes
        terms = f"--nnodes {nodes} --max-restarts {self.max_restarts}"
        terms += " --min-ranks" * bool(self.min_ranks)
        terms += f" --rdzv-id {self.run_id}" if self.run_id else ""
        if is_node_0:
            store.set(f"{_PREFIX}/terms", terms)
        elif (agreed := store.get(f"{_PREFIX}/terms").decode()) != terms:
            raise DistError(f"node 0 was started with `{agreed}`, and this node with `{terms}`")


class Nodes:
    """This launcher's link to the others. Node 0 serves the store, which the ranks use too.

    Args:
        spec: What this launcher was told.
        check: Called during every wait; it raises to end the wait.

    Attributes:
        trouble: What has failed in the current attempt, on any node.
        ending: Why the job must end without a restart, if it must.
    """

    def __init__(self, spec: JobSpec, check: Callable[[], None]) -> None:
        self._spec, self._check = spec, check
        self.trouble: str | None = None
        self.ending: str | None = None
        self._attempt = 0
        self._news = threading.Lock()
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="rsdist-nodes", daemon=True)

    def __enter__(self) -> Self:
        deadline = time.monotonic() + self._spec.timeout
        self._base, self._serving = reach_store(self._spec, self._check)
        self._store = PrefixStore(_PREFIX, self._base)
        try:
            self._node = self._register()
            with ExitStack() as undo:
                # A launcher that stops waiting can then be started again.
                undo.callback(self._tell, lambda: self._store.delete_key(f"node/{self._node}"))
                self._meet(deadline)
                undo.pop_all()
        except BaseException:
            self._base.close()
            raise
        if self._spec.nodes > 1:
            self._heart.start()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._closing.set()
        if self._spec.nodes > 1:
            # The other launchers have yet to read the outcome, or only that the job is ending.
            self._base._linger(_NOTICE_SECONDS if kind is None else 4 * _BEAT_SECONDS)
        self._base.close()

    def layout(self) -> Layout:
        spec, port = self._spec, self._base.port
        place = (self._sizes, self._node, spec.address, port, port)
        return Layout(*place, self._run_id, self._attempt, spec.max_restarts)

    def on_exit(self, rank: int, code: int) -> None:
        self._tell(lambda: report_exit(self._base, rank, code))

    def announce(self, failure: Failure) -> None:
        """Has every node wind down this attempt."""
        self._tell(lambda: self._store.compare_set(f"trouble/{self._attempt}", "", str(failure)))
        self.trouble = self.trouble or str(failure)

    def end(self, reason: str) -> None:
        """Has every node wind down for good."""
        self._tell(lambda: self._store.compare_set("ending", "", f"node {self._node} {reason}"))

    def settle(self, failures: list[Failure]) -> Failure | None:
        """Waits until every node's ranks are gone, and returns the job's first failure.

        Raises:
            DistError: The job is ending, and not every node will report.
        """
        here = f"outcome/{self._attempt}"
        self._tell(lambda: self._store.set(f"{here}/{self._node}", _encode(failures[:1])))
        keys = [f"{here}/{node}" for node in range(self._spec.nodes)]
        self._await(keys)
        found = [Failure(**f) for text in self._store.multi_get(keys) for f in json.loads(text)]
        if not found:
            return None
        first = self._store.get(f"trouble/{self._attempt}").decode()
        return min(found, key=lambda failure: (failure.is_secondary, str(failure) != first))

    def restart(self) -> None:
        """Begins the next attempt, on a store without the last one's keys."""
        self._attempt += 1
        if self._node == 0:
            for key in self._base.list_keys():
                if not key.startswith(f"{_PREFIX}/"):
                    self._base.delete_key(key)
            self._store.set(f"cleared/{self._attempt}", "")
        self._await([f"cleared/{self._attempt}"])
        with self._news:
            self.trouble = None

    def _register(self) -> int:
        spec = self._spec
        spec.agree(self._base, self._serving)
        entry = json.dumps([spec.ranks, secrets.token_hex(8)])
        for node in self._possible_numbers():
            if self._store.compare_set(f"node/{node}", "", entry).decode() == entry:
                return node
        taken = f"a node {spec.node}" if spec.node else f"{spec.nodes} nodes"
        raise DistError(f"the job at {spec.host}:{spec.port} already has {taken}")

    def _possible_numbers(self) -> list[int]:
        if self._serving or self._spec.node:
            return [self._spec.node or 0]
        others, arrival = self._spec.nodes - 1, self._store.add("arrivals", 1) - 1
        return [1 + (arrival + step) % others for step in range(others)]

    def _meet(self, deadline: float) -> None:
        keys = [f"node/{node}" for node in range(self._spec.nodes)]
        start, told = time.monotonic(), False
        while not self._came(keys):
            self._check()
            late = time.monotonic() > deadline
            if late or (not told and (told := time.monotonic() - start > _NOTICE_SECONDS)):
                absent = ", ".join(k[5:] for k in keys if not self._store.check([k]))
                if late:
                    raise DistTimeoutError(
                        f"node {absent} did not come in {self._spec.timeout:g} s"
                    )
                hint = f" on {self._spec.host}, which other machines cannot reach"
                say(f"waiting for node {absent}{hint * places.names_loopback(self._spec.host)}")
        entries = [json.loads(entry) for entry in self._store.multi_get(keys)]
        self._sizes = [ranks for ranks, _ in entries]
        self._run_id = self._spec.run_id or entries[0][1]

    def _came(self, keys: list[str]) -> bool:
        return any(self._store.check(keys) for _ in attempts(_BEAT_SECONDS, longest_pause=0.1))

    def _await(self, keys: list[str]) -> None:
        while not self.ending:
            if self._came(keys):
                return
            self._check()
        raise DistError(self.ending)

    def _tell(self, write: Callable[[], object]) -> None:
        """Writes to the store, unless that is lost: this node's ranks still need attention."""
        try:
            if not self.ending:
                write()
        except DistError as error:
            self.ending = f"node 0 is lost ({error})"

    def _beat(self) -> None:
        # On a thread, so that a launcher whose output is held up still counts as alive.
        heard: dict[int, tuple[int, float]] = {}
        clock = Stopwatch()
        while not self._closing.wait(_BEAT_SECONDS) and not self.ending:
            self._tell(lambda: self._exchange_news(heard, clock.read()))

    def _exchange_news(self, heard: dict[int, tuple[int, float]], now: float) -> None:
        store = self._store
        store.add(f"beat/{self._node}", 1)
        for node in range(1, self._spec.nodes) if self._node == 0 else ():
            beat = store.add(f"beat/{node}", 0)
            if node not in heard or heard[node][0] != beat:
                heard[node] = (beat, now)
            elif now - heard[node][1] > self._spec.silence:
                store.compare_set("ending", "", f"node {node} is lost")
        with self._news:
            if store.check([key := f"trouble/{self._attempt}"]):
                self.trouble = store.get(key).decode()
        if store.check(["ending"]):
            self.ending = store.get("ending").decode()


def reach_store(spec: JobSpec, check: Callable[[], None]) -> tuple[TCPStore, bool]:
    """The job's store, and whether this launcher serves it and so is node 0."""
    start, told, why = time.monotonic(), False, ""
    for _ in attempts(spec.timeout, longest_pause=0.25):
        check()
        try:
            if spec.node == 0 or (spec.node is None and spec.may_serve):
                return TCPStore(places.listening_host(spec.host), spec.port, is_master=True), True
        except UnknownHostError:
            # In a container even the machine's own name may resolve only after some seconds.
            why = ", whose name has no address"
        except (DistError, ValueError):
            # Unless it was told so, this is node 0 only if the address is its own and free.
            if spec.node == 0:
                raise
        if spec.node != 0:
            with suppress(DistTimeoutError):
                store = TCPStore(spec.host, spec.port, timeout=1)
                store.set_timeout(spec.silence)
                return store, False
        if not told and (told := time.monotonic() - start > _NOTICE_SECONDS):
            say(f"waiting for node 0 at {spec.host}:{spec.port}{why}")
    raise DistTimeoutError(f"node 0 was not at {spec.host}:{spec.port}{why} in {spec.timeout:g} s")


def _encode(failures: list[Failure]) -> str:
    return json.dumps([asdict(failure) for failure in failures])
