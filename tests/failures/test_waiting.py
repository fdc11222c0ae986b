"""Ranks that are late, stuck or gone."""

import ctypes
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.extend
import numpy as np
import pytest

import rsdist
import rsdist.compat as dist
from harness.processes import run, tool
from rsdist import _jax_private
from rsdist.control import bootstrap
from rsdist.control.deadline import Countdown, Deadline
from rsdist.elastic.member import interrupt
from tests.worlds import launch

slow, gpu = pytest.mark.slow, pytest.mark.gpu
AT = r"at \S+test_waiting.py:\d+ in "


def rank_one_stops_calling(backend):
    rank = dist.init_process_group(backend).rank
    group, other = dist.new_group(), dist.new_group([0, 2])
    for _ in range(5):
        group.all_reduce(np.ones(3))
    group._comm.peers.timeout = 3
    start = time.monotonic()
    if rank != 1:
        with pytest.raises(
            dist.DistTimeoutError, match=rf"all_reduce.*rank 1.*5 of 6 calls.*Rank 1 .*{AT}"
        ) as raised:
            group.all_reduce(np.ones(3))
        assert raised.value.ranks == (1,) and 1 < time.monotonic() - start < 15
    dist.barrier()
    with pytest.raises(dist.DistTimeoutError, match="rank 1"):
        group.barrier()

    if rank == 0:
        other._comm.peers.timeout = 0.5
        with pytest.raises(
            dist.DistTimeoutError, match=rf"recv with tag 3 timed out.*rank 2.*Rank 2 .*{AT}"
        ):
            dist.recv(None, 2, other, tag=3)
    dist.barrier()
    last = dist.new_group()
    if rank == 0:
        with pytest.raises(
            dist.DistTimeoutError, match=r"barrier.* 0.5 s waiting for ranks 1 and 2"
        ):
            dist.monitored_barrier(last, timeout=0.5)
    dist.barrier()


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("shm", marks=pytest.mark.long),
        pytest.param("tcp", marks=[slow, pytest.mark.ci]),
        pytest.param("nccl", marks=gpu),
    ],
)
def test_a_rank_that_stops_calling_is_named_first_in_a_warning(backend):
    output = launch(3, rank_one_stops_calling, backend).stdout
    assert re.search(r"all_reduce has waited \d s for rank 1 \(rank 1 is alive", output)
    assert re.search(rf"It gives up at 3 s. Rank 1 is .* {AT}rank_one_stops", output)


@slow
@pytest.mark.ci
@pytest.mark.mpi
def test_mpi_names_a_rank_that_stops_calling():
    launch(3, rank_one_stops_calling, "mpi", launcher=[tool("mpiexec"), "-n", 3, sys.executable])


def both_ranks_send_first():
    rank = dist.init_process_group("shm").rank
    dist.group.WORLD._comm.peers.timeout = 100 if rank else 1
    time.sleep(0.5 * rank)
    words = "on rank 0, " * rank + "send timed out .* for rank 1 .*both ranks send first, use isend"
    with pytest.raises(dist.DistTimeoutError, match=words):
        dist.send(np.ones(2), 1 - rank)


@pytest.mark.long
def test_two_blocking_sends_are_told_of_isend():
    launch(2, both_ranks_send_first)


def rank_one_is_late():
    rank = dist.init_process_group("tcp", timeout=3600).rank
    used, fresh, x = dist.new_group(), dist.new_group(), np.arange(4.0)
    dist.reduce_scatter_single(None, x)
    used.all_reduce(x + 0)
    time.sleep(40 * rank)
    piece = dist.reduce_scatter_single(None, x, async_op=True)
    totals = [group.all_reduce(x + 0, async_op=True) for group in (used, fresh)]
    assert piece.result().tolist() == [4 * rank, 4 * rank + 2]
    assert [work.result().tolist() for work in totals] == [[0, 2, 4, 6]] * 2


@slow
@pytest.mark.parametrize("checks", [pytest.param("1", marks=pytest.mark.ci), "Off"])
def test_forty_seconds_late_is_no_failure(checks):
    launch(2, rank_one_is_late, RSDIST_CHECK_CALLS=checks)


def test_a_long_timeout_still_warns_after_a_minute():
    assert 30 < Countdown("all_reduce", 1800).until_due() <= 60


def test_time_in_which_a_rank_was_suspended_does_not_count(monkeypatch):
    deadline = Deadline(dist.init_process_group(timeout=600)._comm.peers, "all_reduce")
    an_hour_later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
    try:
        monkeypatch.setattr("rsdist.control.deadline.time", an_hour_later)
        deadline.check()
        assert deadline.until_due() > 30
    finally:
        monkeypatch.undo()
        dist.destroy_process_group()


def test_start_up_names_the_ranks_that_did_not_come(caplog):
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(dist.ProcessGroupGloo, store, rank, 4, 1) for rank in (0, 2)]
    for attempt in tries:
        assert isinstance(attempt.exception(), dist.DistTimeoutError)
        assert attempt.exception().ranks == (1, 3)
    assert "for ranks 1 and 3. It gives up at 1 s" in caplog.text


@pytest.mark.parametrize(
    ("seats", "words"), [([(0, 2), (1, 3)], "world size"), ([(0, 2), (0, 2)], "the same rank")]
)
def test_start_up_refuses_ranks_that_do_not_fit(seats, words):
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(bootstrap.report, store, *seat, 20) for seat in seats]
    for attempt in tries:
        with pytest.raises(dist.MismatchError, match=words):
            attempt.result()


def parent_dies_and_its_fork_lives():
    if dist.init_process_group("shm").rank == 1:
        if os.fork() == 0:
            time.sleep(20)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(dist.PeerLostError, match="barrier failed: rank 1 died"):
        dist.barrier()
    print(f"noticed in time: {time.monotonic() - start < 5}")


@pytest.mark.long
def test_a_forked_child_does_not_hide_a_death():
    assert "noticed in time: True" in launch(2, parent_dies_and_its_fork_lives, check=False).stdout


def rank_one_exits_between_initialize_and_init():
    rsdist.initialize()
    if jax.process_index() == 0:
        with pytest.raises(dist.PeerLostError, match="rank 1 left"):
            dist.init_process_group("gloo", timeout=60)


@pytest.mark.long
def test_a_rank_that_exits_before_a_group_is_made_is_named():
    launch(2, rank_one_exits_between_initialize_and_init)


def rank_one_dies_while_jax_starts():
    if dist.get_rank() == 1:
        _jax_private.default_cpu_client = lambda _: (time.sleep(1), os._exit(0))
    with pytest.raises(dist.PeerLostError, match="rank 1 died"):
        dist.init_process_group("gloo")
    print(f"computed {jax.numpy.arange(4).sum()} on {jax.device_count()} device")


@pytest.mark.long
def test_jax_works_alone_after_a_rank_died_while_it_started():
    assert "computed 6 on 1 device" in launch(2, rank_one_dies_while_jax_starts, deadline=60).stdout


def rank_one_dies_while_a_slow_backend_starts():
    """A GPU's client waits for every rank, for minutes."""

    def start():
        if dist.get_rank() == 1:
            os._exit(0)
        time.sleep(300)

    jax.config.update("jax_platforms", "cpu,slow")
    jax.extend.backend.register_backend_factory("slow", start)
    with pytest.raises(dist.PeerLostError, match="rank 1 died"):
        dist.init_process_group("gloo")
    jax.config.update("jax_platforms", "cpu")
    print(f"computed {jax.numpy.arange(4).sum()} on {jax.device_count()} device")


@pytest.mark.long
def test_a_death_is_named_while_a_backend_is_still_starting():
    output = launch(2, rank_one_dies_while_a_slow_backend_starts, deadline=60).stdout
    assert "computed 6 on 1 device" in output


def a_loss_cancels_a_backends_wait_at_the_coordinator():
    """The backend's own error is then there before the waiting thread has looked for a loss."""

    def start():
        if dist.get_rank() == 1:
            os._exit(0)
        client = _jax_private.joined_world()[0]
        interrupt(dist.PeerLostError("rank 1 died.", [1]))
        client.blocking_key_value_get("never set", 10)

    jax.config.update("jax_platforms", "cpu,cancelled")
    jax.extend.backend.register_backend_factory("cancelled", start)
    with pytest.raises(dist.PeerLostError, match="rank 1 died"):
        dist.init_process_group("gloo")
    print("named the loss")


@pytest.mark.long
def test_a_backend_that_fails_because_of_a_loss_raises_the_loss():
    output = launch(2, a_loss_cancels_a_backends_wait_at_the_coordinator, deadline=60).stdout
    assert "named the loss" in output


def rank_one_skips_a_compiled_step():
    rsdist.initialize()
    step = jax.pmap(lambda x: rsdist.all_reduce(x, "rank"), "rank")
    for number in (1, 2, 3):
        if (number, jax.process_index()) == (3, 1):
            time.sleep(100)
        with rsdist.watchdog(2 if number == 3 else 100):
            step(np.ones(1)).block_until_ready()


@pytest.mark.long
@pytest.mark.parametrize("_", ["cpu", pytest.param("gpu", marks=gpu)])
def test_the_watchdog_names_the_rank_and_ends_the_process(_):
    launcher = [sys.executable, "-m", "rsdist", "run", "-n", 2, "--grace-period", 0]
    result = launch(2, rank_one_skips_a_compiled_step, launcher=launcher, check=False, deadline=80)
    assert result.returncode == 124
    assert "It is step 3: rank 1 is alive, and has made 2 of 3 steps." in result.stdout
    assert "in rank_one_skips_a_compiled_step" in result.stdout
    assert "rank 1 held the job up" in result.stdout.splitlines()[-1]
    assert "It is step 3" in result.stdout.splitlines()[-2]
    for line in result.stdout.splitlines()[-2:]:
        assert re.search(rf"\. Rank 1 is .* {AT}rank_one_skips_a_compiled_step", line)


def rank_one_cannot_answer(how):
    rank = dist.init_process_group("shm").rank
    group = dist.new_group()
    group._comm.peers.timeout = 5
    if rank == 0:
        work = group.all_reduce(np.ones(1), async_op=True)
        with pytest.raises(dist.DistTimeoutError, match=r"still waiting for rank 1.*not answer"):
            work.wait(1.5)
        work.wait()
    elif how == "stopped":
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        ctypes.PyDLL(None).sleep(100)


@slow
@pytest.mark.ci
@pytest.mark.parametrize("state", ["stopped", "holding the GIL"])
def test_the_launcher_ends_with_a_rank_that_cannot_answer(state):
    launcher = [sys.executable, "-m", "rsdist", "run", "-n", 2, "--grace-period", 0]
    result = launch(2, rank_one_cannot_answer, state[:7], launcher=launcher, check=False)
    last = result.stdout.splitlines()[-1]
    assert "rank 1 held the job up" in last and ("Rank 1 is stopped." in last) == (
        state == "stopped"
    )


def test_the_watchdog_lets_a_timely_block_pass():
    with rsdist.watchdog(0.2):
        pass
    time.sleep(0.3)
    with pytest.raises(ValueError, match="above zero"), rsdist.watchdog(0):
        pass


@pytest.mark.long
def test_a_group_closes_wherever_an_interrupt_falls():
    command = sys.executable, "-m", "rsdist", "run", "-n", 2, "-m", "tests.failures.interrupts"
    assert run(*command, 40).stdout.count("no hang") == 2


def rank_one_ends_with_a_call_queued():
    rank = dist.init_process_group("shm").rank
    time.sleep(3.5 * (rank == 0))
    work = dist.all_reduce(np.ones(1), async_op=True)
    assert rank == 1 or work.result() == 2


@pytest.mark.long
def test_the_exit_waits_for_a_queued_call():
    launch(2, rank_one_ends_with_a_call_queued)


def test_a_python_with_other_objects_goes_without_the_core():
    lines = [
        "import builtins, ctypes, pathlib, rsdist.backends.shm",
        "builtins.object = type('', (), {'__slots__': ('thread', 'flags')})",
        "from rsdist.backends.shm import core; print(core.why_missing)",
    ]
    assert "a build with the GIL" in run(sys.executable, "-c", "\n".join(lines)).stdout
