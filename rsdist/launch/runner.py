"""Runs a command as the ranks of a job, with its signals and restarts."""

from collections.abc import Sequence
from contextlib import suppress

from rsdist.errors import DistError
from rsdist.launch.elastic.runner import ElasticRunner
from rsdist.launch.failures import Failure, report, signal_name
from rsdist.launch.nodes import JobSpec, Nodes
from rsdist.launch.output import say
from rsdist.launch.signals import Signals, Stopped
from rsdist.launch.supervisor import Supervision, Supervisor
from rsdist.system import require_unix


def run(command: Sequence[str], spec: JobSpec, supervision: Supervision) -> int:
    """Runs this machine's ranks until the job is over, and returns its exit status."""
    require_unix("rsdist run")
    _allow_many_files()
    with Signals() as signals:
        runner = (ElasticRunner if spec.min_ranks else _Runner)(command, spec, supervision, signals)
        try:
            return runner.run()
        except Stopped:
            say(f"stopped by {signal_name(signals.stopped_by)}")
            return 128 + signals.stopped_by
        except DistError as error:
            say(str(error))
            return report(runner.failures[0]) if runner.failures else 1


class _Runner:
    def __init__(
        self, command: Sequence[str], spec: JobSpec, supervision: Supervision, signals: Signals
    ) -> None:
        self._command, self._spec = command, spec
        self._supervision, self._signals = supervision, signals
        self.failures: list[Failure] = []

    def run(self) -> int:
        with Nodes(self._spec, self._signals.check) as nodes:
            try:
                return self._run_with_restarts(nodes)
            except BaseException:
                self._end(nodes)
                raise

    def _run_with_restarts(self, nodes: Nodes) -> int:
        restarts, most = 0, self._spec.max_restarts
        while True:
            self._attempt(nodes)
            self._signals.check()
            failure = nodes.settle(self.failures)
            if failure is None:
                return 0
            if restarts == most:
                return report(failure)
            restarts += 1
            say(f"{failure}; restart {restarts} of {most}")
            nodes.restart()

    def _attempt(self, nodes: Nodes) -> None:
        layout, told = nodes.layout(), False
        with Supervisor(layout, self._supervision, nodes.on_exit) as ranks:
            for rank in layout.ranks:
                ranks.start(rank, self._command, reads_input=True)
            running = True
            while running:
                running = ranks.step()
                self._signals.pass_on(ranks)
                if not nodes.trouble and (failures := ranks.failures):
                    nodes.announce(failures[0])
                if told or not running:
                    continue
                if told := bool(self._signals.stopped_by):
                    self._end(nodes)
                elif told := bool(news := nodes.trouble or nodes.ending):
                    grace = self._supervision.grace
                    ranks.relay.say(f"{news}; the other ranks have {grace:g} s to end")
                    ranks.wind_down()
        self.failures = ranks.failures

    def _end(self, nodes: Nodes) -> None:
        signum = self._signals.stopped_by
        nodes.end(f"got {signal_name(signum)}" if signum else "gave up")


def _allow_many_files() -> None:
    """Node 0 holds a connection from every rank, and the usual limit is 1,024 descriptors."""
    import resource  # Windows lacks it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
