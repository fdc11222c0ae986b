"""Seeded faults in elastic jobs: `python -m tests.elastic.campaign FIRST:END FAULTS_A_JOB`.

The seed chooses the kind of step, the transport, and one or two machines. Two need root.
"""

import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.elastic.job import undisturbed
from tests.launch.jobs import are_gone, eventually, launch
from tests.network import Machines, ip

SILENCE = 4
SETTINGS = [
    ("pmap", 1, 1),
    ("shard_map", 0, 1),
    ("ddp", 1, 2),
    ("shard_map", 1, 2),
    ("ddp", 1, 1),
    ("pmap", 0, 2),
    ("ddp-tcp", 1, 1),
    ("shard_map", 1, 1),
]
"""The kind of step, whether compiled steps use shared memory, and the number of machines."""

FAULTS = ["kill", "kill rank 0", "two at once", "in a commit", "in a recovery", "stop", "pause"]
NODE_FAULTS = ["node leaves", "node is killed", "link is cut"]


class Job:
    """Three ranks: on one machine, or two on the first and one on the second."""

    def __init__(self, stack, mode, shared_memory=1, machines=1, flags=("--max-restarts", 1000)):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.machines = stack.enter_context(Machines()) if machines > 1 else None
        self._stack, self._variables = stack, {"RSDIST_COMPILED_SHM": shared_memory}
        nodes = ("--nnodes", "1:3", "--master-addr", "alpha") if self.machines else ()
        self._words = "--min-ranks", 1, "--rdzv-conf", f"read_timeout={SILENCE}", *nodes, *flags
        self._words += "-m", "tests.elastic.job", mode, self.folder
        self.launchers = [self.start(node) for node in range(machines)]
        self.pids = set()

    def start(self, node):
        place = ("-n", 2 - node, "--node-rank", node) if self.machines else ("-n", 3)
        on = self.machines.prefix(node) if self.machines else ()
        return self._stack.enter_context(launch(*place, *self._words, on=on, **self._variables))

    def progress(self):
        with contextlib.suppress(FileNotFoundError):
            return [*map(json.loads, (self.folder / "progress").read_text().splitlines())]
        return []

    def await_world(self, size, since):
        """The processes of the next world of that size that has made some steps."""

        def found():
            assert self.launchers[0].process.poll() is None, "the job has ended"
            latest = self.progress()[-size:]
            pids = {e["pid"] for e in latest if e["size"] == size and e["time"] > since}
            return len(pids) == size and not any(are_gone([pid]) for pid in pids) and sorted(pids)

        eventually(found)
        self.pids |= {p.pid for each in self.launchers for p in children(each.process.pid)}
        return found() or self.await_world(size, since)

    def strike(self, fault, ranks, draw, at=None):
        """Returns how many faults that makes. `at` is the step of a recovery to strike at."""
        victim, other = draw.sample(ranks, 2)
        time.sleep(draw.uniform(0, 0.1))
        if fault == "kill rank 0":
            victim = min(ranks, key=self._rank_order)
        if fault == "in a recovery":
            (self.folder / f"die in recovery {other}").write_text("." * (at or draw.randint(1, 13)))
        if fault == "in a commit":
            (self.folder / f"die in commit {victim}").touch()
        elif fault in ("stop", "pause"):
            os.kill(victim, signal.SIGSTOP)
            if fault == "pause":
                time.sleep(1)
                os.kill(victim, signal.SIGCONT)
                os.kill(victim := other, signal.SIGKILL)
        elif fault in NODE_FAULTS:
            return self._strike_node(fault)
        else:
            os.kill(victim, signal.SIGKILL)
        if fault == "two at once":
            os.kill(other, signal.SIGKILL)
        eventually(lambda: are_gone([victim, other][: 1 + (fault == "in a recovery")]))
        return 1 + (fault in ("two at once", "in a recovery", "pause"))

    def finish(self):
        (self.folder / "enough").touch()
        assert [each.finish() for each in self.launchers] == [0] * len(self.launchers)
        eventually(lambda: are_gone(self.pids), 30)
        return self.check_results()

    def check_results(self):
        results = [json.loads(path.read_text()) for path in self.folder.glob("result *")]
        for result in results:
            w, visits = undisturbed(result["step"])
            np.testing.assert_array_equal(result["visits"], visits)
            np.testing.assert_allclose(result["w"], w, rtol=1e-4, atol=1e-5)
        assert results
        return results

    def _rank_order(self, pid):
        node, number = psutil.Process(pid).environ()["RSDIST_MEMBER"].split(".")
        return int(node), int(number)

    def _strike_node(self, fault):
        node, since = self.launchers[1], time.time()
        if fault == "link is cut":
            self.machines.cut()
        else:
            node.process.send_signal(signal.SIGTERM if fault == "node leaves" else signal.SIGKILL)
        self.await_world(2, since)
        if fault == "link is cut":
            # The node that was given up is heard again, and must disturb nothing.
            ip("-n", self.machines.names[0], "link", "set", "wire", "up")
        assert node.finish() != 0
        self.launchers[1] = self.start(1)
        return 1


def children(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


@contextlib.contextmanager
def running(*arguments, **settings):
    with contextlib.ExitStack() as stack:
        job = Job(stack, *arguments, **settings)
        try:
            yield job
        except BaseException as error:
            for each in job.launchers:
                each.process.send_signal(signal.SIGUSR2)  # The ranks print their stacks.
            time.sleep(1)
            error.add_note("\n".join(each.output[-20000:] for each in job.launchers))
            raise


def play(seed, rounds):
    """Returns the number of faults."""
    draw, (mode, shared_memory, machines) = random.Random(seed), SETTINGS[seed % len(SETTINGS)]
    kinds = [*FAULTS, *NODE_FAULTS * (machines > 1)]
    draw.shuffle(kinds)
    count = since = 0
    with running(mode, shared_memory, machines) as job:
        for fault in (kinds * rounds)[:rounds]:
            ranks, since = job.await_world(3, since), time.time()
            print(f"{time.strftime('%T')} seed {seed}: {fault}", flush=True)
            count += job.strike(fault, ranks, draw)
        job.await_world(3, since)
        job.finish()
    return count


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1].split(":")))
    total = 0
    for seed in seeds:
        total += play(seed, int(sys.argv[2]))
        print(f"seed {seed} {SETTINGS[seed % len(SETTINGS)]} is right; {total} faults so far")
