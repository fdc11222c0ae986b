"""`rsdist status` on running jobs, under each launcher and on two machines."""

import contextlib
import os
import shlex
import signal
import socket
import stat
import sys

import psutil
import pytest

from harness.network import ADDRESSES, HOSTNAMES, Machines
from harness.processes import free_port, tool
from tests.launch.jobs import are_gone, eventually
from tests.status.job import SECRET
from tests.status.running import RUN, SCRIPT, line_of, running

long, slow, ci, gpu = pytest.mark.long, pytest.mark.slow, pytest.mark.ci, pytest.mark.gpu

STATES = {
    "loading": "in user code",
    "lock": "in user code",
    "compiling": "compiling",
    "elsewhere": "waiting in barrier",
    "gil": "not answering",
    "stopped": "stopped",
}
PACES = ["slow", "busy", "even"]


def show(job, case, **where):
    """Checks that rank 1 is named with its line, and that the job goes on afterwards."""
    with job.order("loading" if case == "stopped" else case) as pids:
        if case == "stopped":
            os.kill(pids[1], signal.SIGSTOP)
        is_silent = case in ("gil", "stopped")
        words = ["--signal"] if case == "gil" else ["--seconds", 3] if case == "even" else []
        report = job.report(*words, silent=[1] * is_silent, **where)
        os.kill(pids[1], signal.SIGCONT)
    summary, row = report["summary"], report["ranks"][1]
    if case == "even":
        assert summary == "The ranks are even." or "into which it cannot see" in summary
    elif case in (*PACES, "copying"):
        assert (" in spin" if case == "busy" else line_of(case)) in summary
        # On a loaded machine one step can last for all of the sampling.
        assert (report["slowest"], report["waiting_for"]) in [(1, []), (None, [1])], summary
    else:
        assert (report["waiting_for"], row["state"]) == ([1], STATES.get(case, "in user code")), (
            summary
        )
        # A signal reaches only the ranks of the machine where the command runs.
        if not (case == "stopped" or (case == "gil" and where)):
            line = line_of(case if case in STATES else "lock")
            assert line in summary and any(line in each for each in row["stack"])
    assert [(row["rank"], row["pid"]) for row in report["ranks"]] == list(enumerate(pids))
    assert SECRET not in str(report)
    return report


@pytest.mark.long
def test_an_eager_job_is_seen_and_leaves_nothing():
    with running(3) as job:
        job.start(*RUN, "-n", 3, "--rdzv-id", "Digits", SCRIPT, "shm")
        for case in ("elsewhere", "gil", "slow"):
            assert show(job, case)["id"] == "Digits"
        with job.order("lock") as pids:
            words = f"Ranks 0 and 2 wait for rank 1. Rank 1 is in user code at {SCRIPT.parent}/"
            text = job.status(" dig", "--stacks").stdout
            assert words + line_of("lock") in text
            for path in [job.entries(), *job.entries().iterdir()]:
                assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
            listening = [c for pid in pids for c in psutil.Process(pid).net_connections("inet")]
            assert all(each.status != psutil.CONN_LISTEN for each in listening)
        table, odd, rest = text.split("\n\n")
        assert table.splitlines()[4].split()[:3] == ["1", socket.gethostname(), str(pids[1])]
        assert odd.startswith("Rank 1:") and f"{line_of('lock')}lock\n  Thread holder" in odd
        assert rest.startswith("Ranks 0 and 2:") and rest.endswith("in all_reduce\n")
        job.end()
        assert not list(job.entries().iterdir())
        ended = job.status(check=False)
        assert ended.returncode == 1 and "no job of yours" in ended.stdout


SPAWN = "import rsdist, tests.status.job as j; rsdist.spawn(lambda _: j.main('{}'), nprocs=3)"
IN_STEPS = [case for case in [*STATES, *PACES] if case != "elsewhere"]


def launchers():
    def under(name, kind):
        return {
            "run": [*RUN, "-n", 3, SCRIPT, kind],
            "spawn": [sys.executable, "-c", SPAWN.format(kind)],
            "mpiexec": [tool("mpiexec"), "-n", 3, sys.executable, SCRIPT, kind],
            "torchrun": [tool("torchrun"), "--standalone", "--nproc-per-node", 3, SCRIPT, kind],
        }[name]

    def case(name, kind, cases, marks, shared="1"):
        label = f"{name}-{kind}-{'gloo-' * (shared == '0')}{len(cases)}"
        return pytest.param(under(name, kind), cases, shared, marks=marks, id=label)

    yield case("run", "compiled", IN_STEPS, [slow], shared="0")
    yield case("run", "compiled", ["loading", "barrier", "orbax", "copying"], [long], shared="0")
    yield case("run", "compiled", ["loading", "slow"], [slow, ci])
    yield case("run", "compiled", ["loading", "lock", "gil", "stopped", "slow", "even"], [gpu])
    yield case("run", "nccl", ["loading", "elsewhere", "stopped", "slow"], [gpu])
    yield case("run", "tcp", [*STATES, *PACES], [slow])
    needs = {"mpiexec": [pytest.mark.mpi], "torchrun": [pytest.mark.torch]}
    for name in ("run", "spawn", "mpiexec", "torchrun"):
        marks = [slow, *needs.get(name, [])]
        yield case(name, "shm", [*STATES, *PACES], marks)
        yield case(name, "compiled", IN_STEPS, marks)
        if name != "run":
            yield case(name, "shm", ["stopped"], [*marks, ci])


@pytest.mark.parametrize(("command", "cases", "shared"), list(launchers()))
def test_the_rank_and_its_line_are_named(command, cases, shared):
    with running(3) as job:
        job.start(*command, RSDIST_COMPILED_SHM=shared)
        for case in cases:
            show(job, case)
        job.end()


@slow
@ci
def test_bad_clients_odd_names_and_ranks_that_cannot_answer():
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with running(2) as job, contextlib.ExitStack() as clients:
        for rank in range(2):  # By hand, so that no launcher ends the survivor.
            job.start(sys.executable, SCRIPT, "shm", RANK=rank, WORLD_SIZE=2, **master)
            if rank == 0:
                report = job.until(lambda report: report["ranks"][0]["place"])
                assert "joining" in report["summary"] and report["ranks"][1]["pid"] is None
        with job.order("escapes"):
            for path in [*job.entries().glob("*.socket")] * 40:
                client = clients.enter_context(socket.socket(socket.AF_UNIX))
                client.connect(str(path))
                with contextlib.suppress(OSError):
                    client.send(os.urandom(1 << 16), socket.MSG_DONTWAIT)
            text = job.status("--stacks").stdout
            assert "Rank 0 waits for rank 1." in text
            assert text.index("\nRank 1:") < text.index("\nRank 0:")
            assert "\x1b" not in text and text.count(r"\x1b[2J<b>.py:1 in <module>") == 3
        with job.order("all gil"):
            assert job.report(silent=[0, 1])["summary"] == "Ranks 0 and 1 are not answering."
            assert not any("Thread" in path.read_text() for path in job.entries().glob("*.record"))
            report = job.report("--signal")
            assert all(line_of("gil") in row["place"] for row in report["ranks"])

        first, second = job.pids()
        os.kill(second, signal.SIGKILL)
        report = job.until(lambda report: report["summary"] == "Rank 1 is dead or cut off.")
        assert report["ranks"][1]["pid"] == second
        os.kill(first, signal.SIGKILL)
        eventually(lambda: are_gone([first]))
        assert "no job of yours" in job.status(check=False).stdout
        assert not list(job.entries().iterdir())


@long
def test_a_thread_may_train_and_a_long_wait_on_gloo_is_logged_unasked():
    with running(2) as job:
        variables = {"RSDIST_COMPILED_SHM": 0, "ON_A_THREAD": 1, "WARNING_SECONDS": 2}
        job.start(*RUN, "-n", 2, SCRIPT, "compiled", **variables)
        with job.order("lock"):
            eventually(lambda: "has waited 2 s" in (job.folder / "log").read_text(), 30)
        words = f"Rank 0 waits for rank 1. Rank 1 is in user code at {SCRIPT.parent}/"
        assert words + line_of("lock") in (job.folder / "log").read_text()
        show(job, "slow")
        job.end()


UNWATCHED = """
import threading, rsdist
from rsdist.status import entries, stacks
stacks.look = None
rsdist.initialize()
assert not entries.living() and "rsdist-status" not in str(threading.enumerate())
"""


def test_one_setting_turns_it_all_off():
    with running(1) as job:
        job.start(sys.executable, "-c", UNWATCHED, RSDIST_STATUS=0)
        assert job.processes[0].wait(60) == 0


WORLD_OF_ONE = (
    "import time, rsdist; rsdist.initialize(); print('joined', flush=True); time.sleep(99)"
)


@pytest.mark.long
def test_several_jobs_are_listed_and_chosen():
    with running(1) as job:
        for _ in range(2):
            job.start(sys.executable, "-c", WORLD_OF_ONE)
        eventually(lambda: (job.folder / "log").read_text().count("joined") == 2)
        several, pid = job.status(check=False), job.processes[1].pid
        assert several.returncode == 1 and "Write `rsdist status JOB`" in several.stdout
        assert several.stdout.count("on 1 rank, with process") == 2
        assert f"  {pid}  " in job.status(pid).stdout
        assert "there is no job 'other'. Choose from" in job.status("other", check=False).stdout
        job.entries().chmod(0o770)
        assert "only this user can open" in job.status(check=False).stdout


ELASTIC = """
import time, numpy as np, rsdist

def train(state, commit):
    while True:
        time.sleep(0.05)
        commit(state)

rsdist.elastic.run(train, {"w": np.zeros(1)})
"""


@slow
@ci
def test_an_elastic_job_keeps_its_id_through_its_worlds():
    def has(size):
        return lambda report: [row["in_steps"] is None for row in report["ranks"]] == [False] * size

    with running(3) as job:
        (script := job.folder / "elastic.py").write_text(ELASTIC)
        job.start(*RUN, "-n", 3, "--min-ranks", 2, script)
        eventually(lambda: len(list(job.entries().glob("*.record"))) == 3)
        before = job.until(lambda r: has(3)(r) and "in train" in r["ranks"][0]["place"])
        os.kill(before["ranks"][0]["pid"], signal.SIGKILL)
        after = job.until(has(2))
    assert after["id"] == before["id"]
    assert [row["pid"] for row in after["ranks"]] == [row["pid"] for row in before["ranks"][1:]]


def on_two_machines(name, node, kind, ranks=2):
    flags = (
        "--nnodes",
        2,
        "--node-rank",
        node,
        "--master-addr",
        ADDRESSES[0],
        "--master-port",
        29500,
    )
    launcher = RUN if name == "run" else [tool("torchrun")]
    return *launcher, *flags, "--nproc-per-node", ranks, SCRIPT, kind


@slow
@pytest.mark.netns
@pytest.mark.parametrize(
    ("name", "kind", "cases"),
    [
        pytest.param("run", "gloo", ["gil", "stopped"], marks=ci),
        ("run", "gloo", [*STATES, *PACES]),
        ("run", "compiled", IN_STEPS),
        pytest.param("torchrun", "gloo", [*STATES, *PACES], marks=pytest.mark.torch),
    ],
)
def test_the_whole_job_is_seen_from_the_other_machine(name, kind, cases):
    with Machines() as machines, running(4) as job:
        for node in (0, 1):
            job.start(*machines.prefix(node), *on_two_machines(name, node, kind), machine=node)
        where = {"machine": 1, "on": machines.prefix(1)}
        for case in cases:
            report = show(job, case, **where)
        assert [row["host"] for row in report["ranks"]] == sorted(HOSTNAMES[:2] * 2)
        machines.cut()
        job.until(lambda r: r["summary"] == "Ranks 0 and 1 are not answering.", **where)


@slow
@ci
@pytest.mark.netns
def test_a_stopped_rank_alone_on_its_machine_is_seen_there():
    with Machines() as machines, running(2) as job:
        for node in (0, 1):
            command = on_two_machines("run", node, "tcp", ranks=1)
            job.start(*machines.prefix(node), *command, machine=node)
        where, line = {"on": machines.prefix(0)}, line_of("lock")
        with job.order("lock") as pids:
            job.until(lambda report: line in report["summary"], **where)
            os.kill(pids[1], signal.SIGSTOP)
            report = job.until(lambda report: "not answering" in report["summary"], **where)
            assert report["waiting_for"] == [1]
            own = job.status(machine=1, on=machines.prefix(1)).stdout
            assert "Rank 0 is not seen from this machine. Rank 1 is stopped." in own
            os.kill(pids[1], signal.SIGCONT)
        job.end()


@slow
@pytest.mark.netns
@pytest.mark.mpi
def test_an_mpiexec_job_is_seen_from_the_other_machine():
    with Machines() as machines, running(4) as job:
        # In place of ssh, which is given "-x", the host and a command.
        remote = shlex.join(map(str, machines.prefix(1)))
        (shell := job.folder / "shell").write_text(f'#!/bin/sh\nshift 2\nexec {remote} sh -c "$*"')
        shell.chmod(0o700)
        flags = "-launcher", "ssh", "-launcher-exec", shell, "-iface", "wire"
        first, second = (
            [
                "-n",
                2,
                "-env",
                "RSDIST_STATUS_DIR",
                job.entries(node),
                sys.executable,
                SCRIPT,
                "gloo",
            ]
            for node in (0, 1)
        )
        command = tool("mpiexec"), *flags, "-hosts", "alpha:2,beta:2", *first, ":", *second
        job.start(*machines.prefix(0), *command, MASTER_ADDR=ADDRESSES[0], MASTER_PORT=29500)
        for case in STATES:
            report = show(job, case, machine=1, on=machines.prefix(1))
        assert [row["host"] for row in report["ranks"]] == ["alpha", "alpha", "beta", "beta"]
        job.end()
