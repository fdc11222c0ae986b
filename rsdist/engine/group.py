"""What stands behind a process group: its job, its members, and a communicator per backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rsdist.backends import config as backend_configs
from rsdist.backends.config import BackendConfig
from rsdist.engine.communicator import Communicator
from rsdist.errors import NotInitializedError
from rsdist.runtime.job import Job


@dataclass(eq=False)
class Connection:
    """Some ranks of a job. If it `owns_job`, the job ends with it."""

    job: Job
    members: Sequence[int]
    timeout: float
    owns_job: bool = False
    closed: bool = False
    _communicators: dict[BackendConfig, Communicator] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.job.groups.append(self._close_communicators)

    def communicator(self, backend_config: BackendConfig) -> Communicator:
        """Starts the backend on first use, which all members must then do."""
        if self.closed:
            raise NotInitializedError("This group has been destroyed. Create a new one.")
        if backend_config not in self._communicators:
            if backend_config.name == "nccl" and len(self.members) == self.job.peers.size:
                self.job.span_jax()
            peers = self.job.view("group", self.members, self.timeout)
            try:
                with peers.abandoning("creating a group"):
                    self._communicators[backend_config] = Communicator(
                        backend_configs.start(peers, backend_config)
                    )
            except BaseException:
                peers.close()
                raise
        return self._communicators[backend_config]

    def close(self) -> None:
        if self.owns_job:
            self.job.close()
        elif not self.closed:
            self.job.groups.remove(self._close_communicators)
            self._close_communicators(self.timeout)

    def _close_communicators(self, patience: float) -> None:
        self.closed = True
        while self._communicators:
            self._communicators.popitem()[1].close(patience)
