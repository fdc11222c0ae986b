"""Decides who is in each world of a job, and when the job is over. It does no input or output."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from math import inf
from typing import Any

from rsdist.control.blame import name_ranks
from rsdist.launch.failures import Failure
from rsdist.launch.protocol import FINISHED, JobSpec, View, node_of

_PATIENCE_WITH_RETURNS = 5.0
_BEGUN_AGAIN = (
    "all ranks were lost at once, and the committed state with them: "
    "training began again from the state that the script passes to rsdist.elastic.run"
)


class Membership:
    """Takes events by its methods, and the time by `advance`, which gives the view.

    Its own policy is an elastic job's, which goes on with the ranks that remain.
    """

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._view, self._now = spec, View(), 0.0
        self.alive: list[str] = []
        self._ready: dict[str, float] = {}
        self._blamed: set[str] = set()
        self._leaving: set[str] = set()
        self._done: dict[str, float] = {}
        self._trained: Sequence[str] = ()
        self._broken_at, self._last_words = 0.0, list[str]()
        self._patience, self._last_arrival, self._status = spec.timeout, 0.0, 0

    def node_came(self, node: str, number: int | None = None) -> None:
        view, number = self._view, int(node) if number is None else number
        # Node 0 serves the store, so others can be heard before it. Its place is kept.
        is_full = len({"0", node, *view.nodes}) > self._spec.nodes
        if is_full or number in view.nodes.values() or view.outcome:
            self._update(dropped=[*view.dropped, node])
        else:
            self._update(nodes={**view.nodes, node: number})
            self._last_arrival = self._now

    def node_went(self, node: str, why: str) -> None:
        if node == "0":
            self.end(f"node 0 {why}", 1)
        elif node in (nodes := dict(self._view.nodes)):
            del nodes[node]
            self._update(nodes=nodes, dropped=[*self._view.dropped, node])
            for member in [each for each in self.alive if node_of(each) == node]:
                self.ended(member, f"node {node} {why}", 1)

    def started(self, member: str) -> None:
        if node_of(member) in self._view.nodes:
            self.alive.append(member)
            if self._view.outcome:
                self._drop(member, "it came too late")

    def ready(self, member: str, generation: int, blamed: Sequence[int], timeout: float) -> None:
        """It has left the world of that generation, or never had one, and asks for the next."""
        view = self._view
        if member in self.alive:
            self._ready[member], self._patience = self._now, timeout
            if member in view.members and generation == view.generation:
                self._blamed |= {each for rank, each in enumerate(view.members) if rank in blamed}
                self._update(broken=True)

    def training(self, generation: int, seconds_lost: float | None) -> None:
        """That world has agreed on a state. Without `seconds_lost`, no rank had kept one."""
        view = self._view
        if generation != view.generation:
            return
        joined = [rank for rank, each in enumerate(view.members) if each not in self._trained]
        changes = [*view.causes, *[f"{name_ranks(joined or [0])} joined"] * bool(joined)]
        cost = "from the start" if seconds_lost is None else f"{seconds_lost:.1f} s lost"
        if view.causes or (self._trained and joined):
            line = f"{', '.join(changes)}; world size {len(view.members)}, {cost}"
            self._say(line)
        if self._trained and seconds_lost is None:
            self._say(_BEGUN_AGAIN)
            self._last_words = [_BEGUN_AGAIN]
        if not view.broken:
            self._update(lost=())
        self._trained, self._status = view.members, self._status * view.broken
        self._update(causes=())

    def done(self, member: str, generation: int) -> None:
        """Its training function has returned."""
        if generation == self._view.generation:
            self._done[member] = self._now

    def leaving(self, member: str, why: str) -> None:
        """It will not train again. Its launcher may yet replace it."""
        if member in self.alive and member not in self._leaving:
            self._leaving.add(member)
            self._note_loss(member, why)

    def ended(self, member: str, why: str, status: int) -> None:
        if member in self.alive:
            self.leaving(member, why)
            self.alive.remove(member)
            self._leaving.discard(member)
            # Those that end once the job is over do so for that reason.
            self._status = self._status if self._view.outcome else status or self._status

    def end(self, outcome: str, status: int) -> None:
        if not self._view.outcome:
            self._update(outcome=outcome, status=status)
            self._say(*self._last_words)
            for member in self.alive[:] if self._view.generation else ():
                if member not in self._view.members:
                    self._drop(member, "it came too late")

    def advance(self, now: float) -> View:
        """The view at that time. Its lines are given once."""
        self._now, view = now, self._view
        self._broken_at = self._broken_at if view.broken else now
        if not view.outcome:
            self._decide()
        self._update(joining=any(each not in self._view.members for each in self._ready))
        view = self._view
        self._update(lines=())
        return view

    def _decide(self) -> None:
        view = self._view
        if view.broken or (not view.generation and self._nodes_have_come()):
            self._try_to_form()
        elif view.members and self._done.keys() >= set(view.members):
            self.end(FINISHED, 0)
        elif self._now - max(self._done.values(), default=inf) > _PATIENCE_WITH_RETURNS:
            ranks = name_ranks(map(view.members.index, self._done))
            self._say(f"train has returned on {ranks}, and not yet on the others")
            self._done = dict.fromkeys(self._done, inf)

    def _nodes_have_come(self) -> bool:
        spec, count = self._spec, len(self._view.nodes)
        if count >= (spec.min_nodes or spec.nodes) and self._suffice(self.alive):
            return count == spec.nodes or self._now - self._last_arrival > spec.last_call
        if self._now > spec.timeout:
            self.end(f"too few nodes came in {spec.timeout:g} s", 1)
        return count == spec.nodes or (count > 0 and not self.alive)

    def _try_to_form(self) -> None:
        view, ready = self._view, self._ready
        if not self._suffice(self.alive):
            return self.end(", ".join([*view.causes, "too few ranks remain"]), self._status)
        awaited = self.alive
        if self._suffice(ready):
            awaited = [each for each in view.members or self.alive if each not in self._leaving]
        absent = [each for each in awaited if each in self.alive and each not in ready]
        if not absent:
            return self._form()
        waited = self._now - (self._broken_at if view.members else min(ready.values(), default=inf))
        for member in absent:
            is_suspect = member in self._blamed and member not in self._leaving
            if waited > (limit := self._spec.silence if is_suspect else self._patience):
                self._drop(member, f"it did not answer for {limit:g} s")

    def _form(self) -> None:
        view = self._view
        survivors = [each for each in view.members if each in self._ready]
        newcomers = [each for each in self.alive if each in self._ready and each not in survivors]
        # Rank 0 starts JAX's coordinator, whose loss is fatal; the job needs node 0 anyway.
        members = sorted(survivors + newcomers, key=lambda each: view.nodes[node_of(each)])
        self._update(generation=view.generation + 1, members=members, broken=False)
        self._ready, self._blamed, self._done = {}, set(), {}

    def _suffice(self, members: Collection[str]) -> bool:
        spec, nodes = self._spec, len(set(map(node_of, members)))
        return len(members) >= (spec.min_ranks or 1) and nodes >= (spec.min_nodes or 1)

    def _note_loss(self, member: str, why: str) -> None:
        view = self._view
        self._ready.pop(member, None)
        if view.outcome:
            return
        if member in view.members:
            rank = view.members.index(member)
            cause = f"rank {rank} left ({why})"
            self._update(broken=True, lost=[*view.lost, rank], causes=[*view.causes, cause])
        else:
            self._say(f"a process on node {node_of(member)} left before it had joined ({why})")

    def _drop(self, member: str, why: str) -> None:
        self._update(dropped=[*self._view.dropped, member])
        self.ended(member, why, 1)

    def _say(self, *lines: str) -> None:
        self._update(lines=[*self._view.lines, *lines])

    def _update(self, **changes: object) -> None:
        self._view = replace(self._view, **changes)  # type: ignore[arg-type]


class FixedMembership(Membership):
    """The policy of a job that needs every rank: once all have ended, all may start again."""

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self._settled: dict[str, list[Failure]] = {}

    def node_came(self, node: str, number: int | None = None, ranks: int = 1) -> None:
        free = {*range(node != "0", self._spec.nodes + 1)} - {*self._view.nodes.values()}
        super().node_came(node, min(free) if number is None else number)
        for slot in range(ranks):
            self.started(f"{node}.{slot}")

    def node_went(self, node: str, why: str) -> None:
        if self._view.generation and node in self._view.nodes:
            self.end(f"node {self._view.nodes[node]} {why}", 1)
        self.alive = [member for member in self.alive if node_of(member) != node]
        super().node_went(node, why)

    def ended(self, member: str, why: str, status: int) -> None:
        if status and not (view := self._view).outcome:
            lost = [*view.lost, view.members.index(member)]
            self._update(broken=True, lost=lost, causes=view.causes or [why])

    def settled(self, node: str, failures: Sequence[Mapping[str, Any]]) -> None:
        """All ranks of that node are gone, and these had failed before they were told to stop."""
        self._settled[node] = [Failure(**each) for each in failures]

    def _decide(self) -> None:
        view, most = self._view, self._spec.max_restarts
        if len(self._settled if view.generation else view.nodes) < self._spec.nodes:
            return
        if failures := [each for found in self._settled.values() for each in found]:
            first = min(failures, key=lambda each: (each.is_secondary, view.lost.index(each.rank)))
            if view.generation > most:
                self._update(failure=asdict(first))
                return self.end(str(first), first.status)
            self._say(f"{first}; restart {view.generation} of {most}")
        elif view.generation:
            return self.end(FINISHED, 0)
        self._ready, self._settled = dict.fromkeys(self.alive, self._now), {}
        self._update(lost=(), causes=())
        self._form()
