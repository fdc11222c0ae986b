"""Starts the ranks of one machine, watches them, and sees that none is left."""

import math
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rsdist.launch import cores
from rsdist.launch.output import Relay, Source

GRACE_SECONDS = 10.0
# On one machine. More is a typing error, and would exhaust its memory.
MAX_RANKS = 1024

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Layout:
    """Where the ranks of this machine stand in their job.

    Attributes:
        sizes: How many ranks each node has.
        node: Which node this is.
        store_port: Where the launcher serves the store: `master_port`, except under `spawn`.
    """

    sizes: Sequence[int]
    node: int
    master_addr: str
    master_port: int
    store_port: int
    run_id: str
    restart: int = 0
    max_restarts: int = 0

    @property
    def ranks(self) -> range:
        return range(sum(self.sizes[: self.node]), sum(self.sizes[: self.node + 1]))

    def variables(self, rank: int) -> dict[str, str]:
        """What torchrun sets, and where rsdist finds the launcher's store."""
        variables = {
            "RANK": rank,
            "WORLD_SIZE": sum(self.sizes),
            "LOCAL_RANK": rank - self.ranks.start,
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_RANK": self.node,
            "GROUP_WORLD_SIZE": len(self.sizes),
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": sum(self.sizes),
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_RESTART_COUNT": self.restart,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": self.store_port == self.master_port,
            "RSDIST_RUN_ID": self.run_id,
            "RSDIST_MASTER_PORT": self.master_port,
            "RSDIST_STORE_PORT": self.store_port,
        }
        return {name: str(value) for name, value in variables.items()}


@dataclass(frozen=True)
class Failure:
    """A rank that failed by itself.

    Attributes:
        code: Its exit status, or minus the signal that killed it.
        last_words: The end of its standard error.
    """

    rank: int
    code: int
    last_words: str = ""

    @property
    def status(self) -> int:
        """The status as a shell reports it."""
        return self.code if self.code > 0 else 128 - self.code

    @property
    def is_secondary(self) -> bool:
        """Whether it followed another failure. A survivor can be quicker to exit than the cause."""
        return bool(re.search("PeerLostError|Connection (closed|reset) by peer", self.last_words))

    def __str__(self) -> str:
        if self.code > 0:
            return f"rank {self.rank} exited with status {self.code}"
        return f"rank {self.rank} was killed by {signal_name(-self.code)}"


class Supervisor:
    """The running ranks. When its `with` block ends, they and all that they started are gone.

    Args:
        layout: Which ranks to start.
        grace: Seconds that ranks get to end by themselves, once `wind_down` or `interrupt` asks.
        on_exit: Told the rank and exit code of each process that ends.
    """

    def __init__(self, layout: Layout, grace: float, on_exit: Callable[[int, int], None]) -> None:
        self._layout, self._grace, self._on_exit = layout, grace, on_exit
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._errors: dict[int, Source] = {}
        self._failed: dict[int, int] = {}
        self._signalled = False
        self._terminate_at = self._kill_at = math.inf
        self._mark = f"RSDIST_JOB_{secrets.token_hex(8)}"
        self._shares = cores.shares(len(layout.ranks))

    def __enter__(self) -> Self:
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("reaper.py"), self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.relay = Relay()
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self.relay.close)
            for process in self._running.values():
                cleanup.callback(process.wait)
                cleanup.callback(process.kill)
            self._reaper.communicate(b"\n")

    def start(
        self,
        rank: int,
        command: Sequence[str],
        defaults: Mapping[str, str] | None = None,
        reads_input: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Starts a rank. `defaults` are variables that the caller's environment overrides."""
        ranks = self._layout.ranks
        environment = {"PYTHONUNBUFFERED": "1", **(defaults or {}), **os.environ, self._mark: "1"}
        environment |= cores.thread_variables(len(ranks)) | self._layout.variables(rank)
        with cores.inherited(self._shares[rank - ranks.start] if self._shares else None):
            # In a session of its own, a rank gets Ctrl-C once: from the launcher.
            self._running[rank] = process = subprocess.Popen(
                command,
                env=environment,
                stdin=None if reads_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        assert process.stdout and process.stderr and self._reaper.stdin
        self.relay.add(process.stdout, rank, "stdout")
        self._errors[rank] = self.relay.add(process.stderr, rank, "stderr")
        self._reaper.stdin.write(b"%d\n" % process.pid)

    def step(self) -> bool:
        """Attends to the ranks for a moment, and says whether any still runs."""
        self.relay.pump(_POLL_SECONDS)
        ended = {rank: code for rank, p in self._running.items() if (code := p.poll()) is not None}
        # Of ranks found dead together, one that a signal killed is the likelier cause.
        for rank in sorted(ended, key=lambda rank: ended[rank] >= 0):
            del self._running[rank]
            if ended[rank] and not self._signalled:
                self._failed[rank] = ended[rank]
                self.wind_down()
            self._on_exit(rank, ended[rank])
        if ended:
            self.relay.drain()
        self._escalate()
        return bool(self._running)

    @property
    def failures(self) -> list[Failure]:
        """The ranks that failed before they were told to stop, the likeliest cause first."""
        found = [
            Failure(rank, code, "".join(self._errors[rank].tail))
            for rank, code in self._failed.items()
        ]
        return sorted(found, key=lambda failure: failure.is_secondary)

    def wind_down(self) -> None:
        """Lets the ranks save their work during the grace period, and then stops them."""
        if not self._signalled:
            self._terminate_at = min(self._terminate_at, time.monotonic() + self._grace)

    def interrupt(self, signum: int, seconds: float | None = None) -> None:
        """Sends a signal now, and SIGKILL after `seconds`, by default the grace period."""
        self._signalled, self._terminate_at = True, math.inf
        seconds = self._grace if seconds is None else seconds
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self.send(signum)
        self.send(signal.SIGCONT)

    def send(self, signum: int) -> None:
        """Signals each rank's process group, as a terminal would."""
        for process in self._running.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signum)

    def _escalate(self) -> None:
        if time.monotonic() >= self._terminate_at:
            self.interrupt(signal.SIGTERM, seconds=min(max(self._grace, 1), 5))
        if time.monotonic() >= self._kill_at:
            self.send(signal.SIGKILL)


def signal_name(signum: int) -> str:
    with suppress(ValueError):
        return signal.Signals(signum).name
    return f"signal {signum}"
