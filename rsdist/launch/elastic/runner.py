"""Runs one machine's ranks of an elastic job, and replaces those that are lost."""

import itertools
import secrets
import signal
from collections.abc import Sequence
from dataclasses import replace

from rsdist.identity import MEMBER_VARIABLE
from rsdist.launch.elastic.link import Link
from rsdist.launch.elastic.protocol import FINISHED, SILENCE_VARIABLE, View
from rsdist.launch.failures import Failure, report, signal_name
from rsdist.launch.nodes import JobSpec
from rsdist.launch.output import say
from rsdist.launch.signals import Signals
from rsdist.launch.supervisor import Layout, Supervision, Supervisor
from rsdist.timeouts import Stopwatch


class ElasticRunner:
    """A *slot* is a rank's place on this machine, which its replacement takes over.

    Attributes:
        failures: Of the latest rank that was lost here, if any was.
    """

    def __init__(
        self, command: Sequence[str], spec: JobSpec, supervision: Supervision, signals: Signals
    ) -> None:
        self._command, self._spec, self._signals = command, spec, signals
        self._supervision = replace(supervision, winds_down=False)
        self.failures: list[Failure] = []
        self._view, self._clock, self._numbers = View(), Stopwatch(), itertools.count()
        self._members: dict[int, str] = {}
        self._exits: list[tuple[int, int]] = []
        self._stopped_at: dict[int, float] = {}
        self._given_up: dict[int, str] = {}
        self._replacements = 0

    def run(self) -> int:
        spec = self._spec
        with Link(spec, self._signals.check) as self._link:
            node, port = self._link.node, self._link.port
            # The ranks' variables are a guess, until `rsdist.elastic.run` has a world.
            place = [spec.ranks] * spec.nodes, min(node, spec.nodes - 1), spec.address, port, port
            layout = Layout(*place, spec.run_id or secrets.token_hex(8), 0, spec.max_restarts)
            with Supervisor(layout, self._supervision, lambda *e: self._exits.append(e)) as ranks:
                self._ranks = ranks
                self._link.post(["node_came", str(node)], *map(self._start, layout.ranks))
                while self._step():
                    pass
            self._link.post(["node_went", str(node), "has left"])
        self._signals.check()
        return self._conclude()

    def _step(self) -> bool:
        """Attends to the ranks for a moment, and says whether this launcher has more to do."""
        ranks, link = self._ranks, self._link
        ranks.step()
        self._signals.pass_on(ranks)
        while link.views:
            self._follow(link.views.popleft())
        while self._exits:
            self._after_exit(*self._exits.pop(0))
        self._give_up_stopped_ranks()
        if self._members:
            return True
        if link.node == 0 and (signum := self._signals.stopped_by) and not self._view.outcome:
            link.post(["end", f"node 0 got {signal_name(signum)}", 1])
        if self._signals.stopped_by:
            return link.node == 0 and not self._view.outcome
        if link.node == 0:
            return link.is_needed or not self._view.outcome
        return False

    def _start(self, slot: int) -> list[str]:
        self._members[slot] = member = f"{self._link.node}.{next(self._numbers)}"
        variables = {MEMBER_VARIABLE: member, SILENCE_VARIABLE: str(self._spec.silence)}
        variables["TORCHELASTIC_RESTART_COUNT"] = str(self._replacements)
        self._ranks.start(slot, self._command, reads_input=True, variables=variables)
        if self._view.generation:
            self._ranks.label(slot, "joining")
        return ["started", member]

    def _follow(self, view: View) -> None:
        ranks, before = self._ranks, self._view
        for line in view.lines:
            ranks.relay.say(line)
        for slot, member in self._members.items():
            if member in view.members:
                ranks.label(slot, f"rank {view.members.index(member)}")
            elif view.generation and member not in before.members:
                ranks.label(slot, "joining")
            if member in view.dropped or str(self._link.node) in view.dropped:
                self._give_up(slot, "it was given up")
        if view.outcome not in (None, FINISHED) and not before.outcome and self._members:
            grace = self._supervision.grace
            ranks.relay.say(f"{view.outcome}; the other ranks have {grace:g} s to end")
            ranks.wind_down()
        # Node 0 may go once it has told the outcome.
        self._view = before if before.outcome and not view.members else view

    def _after_exit(self, slot: int, code: int) -> None:
        view, member = self._view, self._members.pop(slot)
        rank = view.members.index(member) if member in view.members else slot
        failure = Failure(rank, code, self._ranks.last_words(slot))
        why = self._given_up.pop(slot, None) or f"it {failure.how}"
        self._stopped_at.pop(slot, None)
        events: list[list] = [["ended", member, why, failure.status if code else 0]]
        is_over = view.outcome or self._signals.stopped_by or str(self._link.node) in view.dropped
        if code and view.outcome == FINISHED and member in view.members:
            self._view = replace(view, status=view.status or failure.status)
            self.failures = [failure] if not view.status else self.failures
            self._ranks.wind_down()
        elif code and not is_over:
            self.failures = [failure]
            if self._replacements < self._spec.max_restarts:
                self._replacements += 1
                events.append(self._start(slot))
        self._link.post(*events)

    def _give_up_stopped_ranks(self) -> None:
        now, silence = self._clock.read(), self._spec.silence
        self._stopped_at = {slot: self._stopped_at.get(slot, now) for slot in self._ranks.stopped()}
        for slot, since in self._stopped_at.items():
            if now - since > silence:
                self._give_up(slot, f"it was stopped for {silence:g} s")

    def _give_up(self, slot: int, why: str) -> None:
        self._given_up.setdefault(slot, why)
        self._ranks.send(signal.SIGKILL, slot)

    def _conclude(self) -> int:
        view = self._view
        if view.outcome and not view.status:
            return 0
        if str(self._link.node) in view.dropped and not view.outcome:
            say("the job goes on without this node, which was silent, or one too many")
            return 1
        if view.outcome not in (None, FINISHED):
            say(str(view.outcome))
        status = report(self.failures[0]) if self.failures else 0
        return view.status or status
