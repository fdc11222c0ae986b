"""Runs a command as one machine's ranks of a job, as the views of node 0 direct."""

import itertools
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from rsdist.backends.xla import gpus
from rsdist.errors import DistError
from rsdist.identity import MEMBER_VARIABLE
from rsdist.launch.failures import Failure, report, signal_name
from rsdist.launch.nodes import Nodes
from rsdist.launch.output import console, say
from rsdist.launch.protocol import FINISHED, SILENCE_VARIABLE, JobSpec
from rsdist.launch.signals import Signals, Stopped
from rsdist.launch.supervisor import Supervision, Supervisor
from rsdist.system import require_unix
from rsdist.timeouts import Stopwatch


def run(command: Sequence[str], spec: JobSpec, supervision: Supervision) -> int:
    """Runs this machine's ranks until the job is over, and returns its exit status."""
    require_unix("rsdist run")
    _allow_many_files()
    runner = Runner(command, spec, supervision)
    with (signals := runner.signals).caught():
        try:
            with runner.nodes:
                runner.run(signals.pass_on)
                return runner.conclude()
        except Stopped:
            if signals.stopped_by != signal.SIGPIPE:
                say(f"stopped by {signal_name(signals.stopped_by)}")
            return 128 + signals.stopped_by
        except DistError as error:
            say(str(error))
            return 1


class Runner:
    """A *slot* is a rank's place on this machine. In an elastic job its replacement takes it."""

    def __init__(self, command: Sequence[str], spec: JobSpec, supervision: Supervision) -> None:
        self._command, self._spec, self.signals = command, spec, Signals()
        self.nodes = Nodes(spec, self.signals.check)
        self._is_elastic = bool(spec.min_ranks)
        self._supervision = replace(supervision, winds_down=not self._is_elastic)
        self._clock, self._numbers = Stopwatch(), itertools.count()
        self._members: dict[int, str] = {}
        self._stopped_at: dict[int, float] = {}
        self._given_up: dict[int, str] = {}
        self._replacements = 0
        # The latest to cost the job a rank; and those after an elastic job's training.
        self.failures, self._late = list[Failure](), list[Failure]()

    def run(self, attend: Callable[[Supervisor], None]) -> None:
        """Inside `with nodes`, runs the job to its end, and keeps calling `attend` meanwhile."""
        try:
            while not self.nodes.view.outcome:
                self._attempt(attend)
                self.signals.check()
                self.nodes.settle(self.failures)
                if self._is_elastic:
                    break
        finally:
            self._leave_if_stopped()

    def _attempt(self, attend: Callable[[Supervisor], None]) -> None:
        nodes, told, self._environments = self.nodes, False, self.nodes.environments()
        with Supervisor(self._spec.ranks, self._supervision, self._after_exit) as self._ranks:
            ranks, started = self._ranks, [*map(self._start, self._environments)]
            if self._is_elastic:
                nodes.post(["node_came", nodes.name], *started)
            while ranks.step():
                attend(ranks)
                view = nodes.view
                if self._is_elastic:
                    self._follow_members()
                news = view.causes[0] if view.broken and not self._is_elastic else view.outcome
                if console.has_no_reader and self._supervision.is_command:
                    self.signals.stopped_by = self.signals.stopped_by or signal.SIGPIPE
                    ranks.wind_down()  # As after `| head`. The ranks may be saving.
                if told or not self._members:
                    continue
                if told := bool(self.signals.stopped_by):
                    if not self._is_elastic:  # An elastic job's ranks need their world to save.
                        self._leave_if_stopped()
                elif told := self._supervision.is_command and news not in (None, FINISHED):
                    say(f"{news}; the other ranks have {self._supervision.grace:g} s to end")
                    ranks.wind_down()
        if not self._is_elastic:
            self.failures = ranks.failures

    def _leave_if_stopped(self) -> None:
        if signum := self.signals.stopped_by:
            self.nodes.post(["node_went", self.nodes.name, f"got {signal_name(signum)}"])

    def _start(self, slot: int) -> list[str]:
        variables, spec, view = {**self._environments[slot]}, self._spec, self.nodes.view
        if self._is_elastic:
            member = f"{self.nodes.name}.{next(self._numbers)}"
            variables |= {MEMBER_VARIABLE: member, SILENCE_VARIABLE: str(spec.silence)}
            variables["TORCHELASTIC_RESTART_COUNT"] = str(self._replacements)
            variables |= gpus.variables_for(slot % spec.ranks, spec.ranks)
        self._members[slot] = member if self._is_elastic else view.members[slot]
        self._ranks.start(self._command, variables)
        return ["started", self._members[slot]]

    def _after_exit(self, failure: Failure) -> None:
        nodes, view, slot = self.nodes, self.nodes.view, failure.rank
        member, why = self._members.pop(slot), self._given_up.pop(slot, f"it {failure.how}")
        self._stopped_at.pop(slot, None)
        why = why if self._is_elastic else str(failure)
        events: list[list] = [["ended", member, why, failure.status]]
        # Without its verdict, which an elastic rank may have given many worlds ago.
        rank = view.members.index(member) if member in view.members else slot
        failure = Failure(rank, failure.code, failure.last_words)
        is_over = view.outcome or self.signals.stopped_by or nodes.name in view.dropped
        if failure.code and self._is_elastic and not is_over:
            self.failures = [failure]
            if self._replacements < self._spec.max_restarts:
                self._replacements += 1
                events.append(self._start(slot))
        elif failure.code and view.outcome == FINISHED and member in view.members:
            self._late.append(failure)
            self._ranks.wind_down()
        nodes.post(*events)

    def _follow_members(self) -> None:
        """Labels an elastic job's processes, and kills those that must not go on."""
        ranks, view, now = self._ranks, self.nodes.view, self._clock.read()
        self._stopped_at = {slot: self._stopped_at.get(slot, now) for slot in ranks.stopped()}
        for slot, member in self._members.items():
            if now - self._stopped_at.get(slot, now) > self._spec.silence:
                self._given_up.setdefault(slot, f"it was stopped for {self._spec.silence:g} s")
            if member in view.dropped or self.nodes.name in view.dropped:
                self._given_up.setdefault(slot, "it was given up")
            elif view.generation:
                is_in = member in view.members
                ranks.label(slot, f"rank {view.members.index(member)}" if is_in else "joining")
            if slot in self._given_up:
                ranks.send(signal.SIGKILL, slot)

    def conclude(self) -> int:
        """Says how the job has ended, and returns the exit status."""
        view = self.nodes.view
        if view.failure:
            return report(Failure(**view.failure))
        if view.outcome and not view.status:
            return report(self._late[0]) if self._late else 0
        if self.nodes.name in view.dropped and not view.outcome:
            say("the job goes on without this node, which was silent, or one too many")
            return 1
        if view.outcome:
            say(view.outcome)
        status = report(self.failures[0]) if self.failures else 0
        return (view.status or status) if self._is_elastic else (status or view.status)


def _allow_many_files() -> None:
    """Node 0 holds a connection from every rank, and the usual limit is 1,024 descriptors."""
    import resource  # Windows lacks it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
