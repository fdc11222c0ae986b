"""A launcher's link to node 0, which serves the job's store and runs its `Membership`."""

import json
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any, Self

from rsdist.control.address import LOOPBACK, UnknownHostError, is_loopback
from rsdist.errors import DistError, DistTimeoutError
from rsdist.launch import protocol
from rsdist.launch.failures import Failure
from rsdist.launch.membership import FixedMembership, Membership
from rsdist.launch.output import say
from rsdist.launch.protocol import PREFIX, JobSpec, View, Views, node_of
from rsdist.launch.supervisor import POLL_SECONDS
from rsdist.runtime import places
from rsdist.runtime.rendezvous import report_exit
from rsdist.stores import Store, TCPStore
from rsdist.stores.base import attempts
from rsdist.timeouts import Stopwatch

_BEAT_SECONDS = 0.25
_NOTICE_SECONDS = 5.0


class Nodes:
    """A thread does all the talking, so that neither a cut network nor output stalls the other.

    Args:
        spec: What this launcher was told. In a fixed job, entering waits for all nodes.
        check: Called during every wait; it raises to end the wait.

    Attributes:
        name: This launcher's name in the protocol.
        view: The latest.
    """

    def __init__(self, spec: JobSpec, check: Callable[[], None]) -> None:
        self._spec, self._check = spec, check
        self.view = View()
        self._outbox: deque[Sequence[Sequence[Any]]] = deque()
        self._wake, self._is_closing = threading.Event(), False

    def __enter__(self) -> Self:
        spec, start = self._spec, time.monotonic()
        self._store, serving = _reach_store(spec, self._check)
        with ExitStack() as undo:
            undo.callback(self._store.close)
            self._run_id = _agree(spec, self._store, serving)
            self.name = str(0 if serving else self._store.add(f"{PREFIX}/nodes", 1))
            if not serving:
                self._store._keep_waiting(f"{PREFIX}/alive/{self.name}")
            master = _Master(self._store, spec) if serving else None
            self._thread = threading.Thread(target=self._talk, args=[master], daemon=True)
            self._thread.start()
            undo.push(self)
            if not spec.min_ranks:
                self._meet(start)
            undo.pop_all()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.post(["node_went", self.name, "gave up" if kind else "has left"])
        self._is_closing = True
        self._wake.set()
        self._thread.join(4 * _BEAT_SECONDS)
        if self._spec.nodes > 1:  # The other launchers have yet to hear.
            self._store._linger(4 * _BEAT_SECONDS if kind else _NOTICE_SECONDS)
        self._store.close()

    def post(self, *events: Sequence[Any]) -> None:
        """Node 0 gets these at once, with no decision between them."""
        self._outbox.append(events)
        self._wake.set()

    def environments(self) -> dict[int, dict[str, str]]:
        """For each of this node's ranks: what torchrun sets, and where rsdist finds the store.

        In an elastic job the numbers are provisional, until `rsdist.elastic.run` has a world.
        """
        spec, view, port = self._spec, self.view, self._store.port
        sizes, node, restart = [spec.ranks] * spec.nodes, min(int(self.name), spec.nodes - 1), 0
        if not spec.min_ranks:
            counts = Counter(map(node_of, view.members))
            sizes, node = [*counts.values()], [*counts].index(self.name)
            restart = view.generation - 1
        master_port, first = spec.master_port or port, sum(sizes[:node])
        common = {
            "WORLD_SIZE": sum(sizes),
            "LOCAL_WORLD_SIZE": spec.ranks,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": len(sizes),
            "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": sum(sizes),
            # Node 0 may be told to listen on every interface, which is no address to call.
            "MASTER_ADDR": LOOPBACK if spec.host == "0.0.0.0" else spec.host,
            "MASTER_PORT": master_port,
            "TORCHELASTIC_RUN_ID": self._run_id,
            "TORCHELASTIC_RESTART_COUNT": restart,
            "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": port == master_port,
            "RSDIST_RUN_ID": self._run_id,
            "RSDIST_MASTER_PORT": master_port,
            "RSDIST_STORE_PORT": port,
        }
        texts = {name: str(value) for name, value in common.items()}
        return {
            rank: {**texts, "RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local)}
            for local, rank in enumerate(range(first, first + spec.ranks))
        }

    def settle(self, failures: Sequence[Failure]) -> None:
        """Says that this node's ranks are gone, and waits for as long as the job needs it."""
        if self._spec.min_ranks:
            self._await(lambda view: self.name != "0" or (view.outcome and len(view.nodes) < 2))
        else:
            before = self.view.generation
            self.post(["settled", self.name, [asdict(failure) for failure in failures[:1]]])
            self._await(lambda view: view.outcome or view.generation > before)

    def _meet(self, start: float) -> None:
        spec, told = self._spec, False
        self.post(["node_came", self.name, spec.node, spec.ranks])

        def have_met(view: View) -> bool:
            nonlocal told
            if self.name in view.dropped:
                taken = f"a node {spec.node}" if spec.node else f"{spec.nodes} nodes"
                raise DistError(f"the job at {spec.host}:{spec.port} already has {taken}")
            if self.name not in view.nodes or view.generation:
                return self.name in view.nodes
            absent = ", ".join(map(str, sorted({*range(spec.nodes)} - {*view.nodes.values()})))
            if (waited := time.monotonic() - start) > spec.timeout:
                raise DistTimeoutError(f"node {absent} did not come in {spec.timeout:g} s")
            if not told and (told := waited > _NOTICE_SECONDS):
                hint = f" on {spec.host}, which other machines cannot reach"
                say(f"waiting for node {absent}{hint * is_loopback(spec.host)}")
            return False

        self._await(lambda view: have_met(view) or view.outcome)
        if self.view.outcome:
            raise DistError(self.view.outcome)

    def _await(self, is_over: Callable[[View], object]) -> None:
        start = time.monotonic()
        while not is_over(self.view):
            self._check()
            self._wake.set()
            time.sleep(min(0.0005 + (time.monotonic() - start) / 20, POLL_SECONDS))

    def _talk(self, master: "_Master | None") -> None:
        is_last, store = False, self._store
        try:
            views = Views(store)
            while not is_last:
                # An elastic job's ranks post events too, and a recovery waits for the answer.
                self._wake.wait(POLL_SECONDS if self._spec.min_ranks else _BEAT_SECONDS)
                self._wake.clear()
                is_last = self._is_closing
                while self._outbox:
                    protocol.post(store, *self._outbox.popleft())
                if master:
                    master.step()
                else:
                    store.add(f"{PREFIX}/beat/{self.name}", 1)
                while view := views.next(0):
                    for line in view.lines:
                        say(line)
                    self.view = view
        except Exception as error:
            if not self.view.outcome:  # Node 0 may go once it has told the outcome.
                self.view = replace(self.view, outcome=f"node 0 is lost ({error})", status=1)


class _Master:
    """Feeds the events and the nodes' heartbeats to the membership, and publishes its views."""

    def __init__(self, store: TCPStore, spec: JobSpec) -> None:
        self._store, self._spec, self._clock = store, spec, Stopwatch()
        self._membership = (Membership if spec.min_ranks else FixedMembership)(spec)
        self._view, self._offset = View(), 0
        self._heard: dict[str, tuple[int, float]] = {}
        store.append(protocol.EVENTS, "")

    def step(self) -> None:
        store, spec, before, now = self._store, self._spec, self._view, self._clock.read()
        # Before the events, since a launcher that leaves in order says so before it is gone.
        others = before.nodes.keys() - {"0"}
        gone = {node for node in others if not store._is_awaited(f"{PREFIX}/alive/{node}")}
        if events := store.get(protocol.EVENTS):
            for name, *arguments in map(json.loads, events[self._offset :].splitlines()):
                getattr(self._membership, name)(*arguments)
                if name == "ended" and not spec.min_ranks:
                    report_exit(store, before.members.index(arguments[0]), arguments[2])
            # It is emptied only if nothing has been appended since.
            self._offset = len(events) if store.compare_set(protocol.EVENTS, events, "") else 0
        for node in others:
            beat = store.add(f"{PREFIX}/beat/{node}", 0)
            if node in gone:
                self._membership.node_went(node, "is lost: its launcher has died")
            elif node not in self._heard or self._heard[node][0] != beat:
                self._heard[node] = beat, now
            elif now - self._heard[node][1] > spec.silence:
                self._membership.node_went(node, f"is lost, after {spec.silence:g} s of silence")
        if (view := self._membership.advance(now)) != before:
            if view.generation > before.generation:
                # A fixed job's ranks meet among all keys, as they would in torchrun's store.
                stale = f"{protocol.world_prefix(before.generation)}/" if spec.min_ranks else ""
                for key in store.list_keys():
                    if key.startswith(stale) and not key.startswith(PREFIX):
                        store.delete_key(key)
            protocol.publish(store, view)
            self._view = replace(view, lines=())


def _agree(spec: JobSpec, store: Store, is_node_0: bool) -> str:
    """The job's id. It raises unless this launcher was told the same as node 0."""
    nodes = f"{spec.min_nodes}:{spec.nodes}" if spec.min_nodes else spec.nodes
    terms = f"--nnodes {nodes} --max-restarts {spec.max_restarts}"
    terms += " --min-ranks" * bool(spec.min_ranks) + f" --rdzv-id {spec.run_id}" * bool(spec.run_id)
    if is_node_0:
        store.set(f"{PREFIX}/terms", json.dumps([terms, spec.run_id or secrets.token_hex(8)]))
    agreed, run_id = json.loads(store.get(f"{PREFIX}/terms"))
    if agreed != terms:
        raise DistError(f"node 0 was started with `{agreed}`, and this node with `{terms}`")
    return run_id


def _reach_store(spec: JobSpec, check: Callable[[], None]) -> tuple[TCPStore, bool]:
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
