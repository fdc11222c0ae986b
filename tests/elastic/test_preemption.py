"""SIGTERM makes all ranks save at one step, if the program asks about preemption."""

import multiprocessing
import os
import re
import signal
import sys
import time

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import reached_preemption_sync_point

import rsdist
from harness.processes import run
from rsdist.runtime.jax import orbax
from tests.launch.jobs import eventually, launch
from tests.worlds import call


def save_with_orbax(folder):
    import orbax.checkpoint as ocp

    rsdist.initialize(60)
    total = jax.pmap(lambda x: rsdist.all_reduce(x, "i"), "i")
    options = ocp.CheckpointManagerOptions(save_interval_steps=10**9)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in range(10**9):
            total(np.ones(1)).block_until_ready()
            manager.save(step, args=ocp.args.StandardSave({"step": np.array([step])}))
            if manager.reached_preemption(step):
                manager.wait_until_finished()
                return print(f"saved at {step}, and has {manager.all_steps()}")
            if step == 3:
                print("training in", os.getpid())


def ask_or_not(asks):
    rsdist.initialize(60)
    for step in range(0, 10**9, 10):
        if asks == "yes" and reached_preemption_sync_point(step):
            return print(f"saved at {step}, and has [0, {step}]")
        if step == 30:
            print("training in", os.getpid())
        time.sleep(0.01 * (1 + 3 * jax.process_index()))


def preempt(size, whom, *program):
    with launch("-n", size, "--grace-period", 40, *call(*program)) as launcher:
        eventually(lambda: launcher.output.count("training in") == size)
        rank = int(re.findall(r"training in (\d+)", launcher.output)[-1])
        os.kill(launcher.process.pid if whom == "launcher" else rank, signal.SIGTERM)
        return launcher.finish(), re.findall(r"saved at (\d+), and has (.*)", launcher.output)


@pytest.mark.parametrize(
    ("size", "whom"),
    [
        pytest.param(2, "rank", marks=[pytest.mark.slow, pytest.mark.ci, pytest.mark.newest]),
        pytest.param(2, "launcher", marks=pytest.mark.slow),
        pytest.param(1, "rank", marks=pytest.mark.slow),
    ],
)
def test_orbax_saves_on_all_ranks(size, whom, tmp_path):
    status, saved = preempt(size, whom, save_with_orbax, tmp_path)
    step = saved[0][0]
    assert saved == [(step, f"[0, {step}]")] * size and (tmp_path / step).exists()
    assert status == (143 if whom == "launcher" else 0)


@pytest.mark.long
def test_ranks_that_are_far_apart_agree_on_one_step():
    status, saved = preempt(2, "launcher", ask_or_not, "yes")
    assert status == 143 and len(saved) == 2 and saved[0] == saved[1]


def test_a_program_that_never_asks_ends():
    assert preempt(1, "rank", ask_or_not, "no") == (143, [])


def fork_after_asking():
    rsdist.initialize(60)
    reached_preemption_sync_point(0)
    for pause in (0, 0.2):
        child = multiprocessing.get_context("fork").Process(
            target=time.sleep, args=[50], daemon=True
        )
        child.start(), time.sleep(pause), child.terminate(), child.join(20)
        assert child.exitcode == -signal.SIGTERM
    os.kill(os.getpid(), signal.SIGTERM)
    assert reached_preemption_sync_point(1)


def test_a_forked_child_still_ends_on_sigterm():
    run(sys.executable, *call(fork_after_asking))


def ask_beside_a_handler():
    seen = []
    signal.signal(signal.SIGTERM, own := lambda signum, _: seen.append(signum))
    rsdist.initialize(60)
    reached_preemption_sync_point(0)
    os.kill(os.getpid(), signal.SIGTERM)
    assert reached_preemption_sync_point(1) and seen == [signal.SIGTERM]
    rsdist.shutdown()
    assert signal.getsignal(signal.SIGTERM) is own


def test_the_programs_own_handler_still_runs_and_is_put_back():
    run(sys.executable, *call(ask_beside_a_handler))


def save_in_three_worlds(folder):
    import orbax.checkpoint as ocp

    for step in range(3):
        if step != 1:
            rsdist.initialize(60)
        # Alone, one rank saves more often than the other, as a survivor has beside a newcomer.
        if step != 1 or os.environ["RANK"] == "0":
            with ocp.CheckpointManager(folder) as manager:
                manager.save(step, args=ocp.args.StandardSave({"step": np.array([step])}))
                names = {thread.name for thread in orbax.saves()}
            assert manager.latest_step() == step
            print("saving on", sorted(names))
        rsdist.shutdown()


@pytest.mark.slow
@pytest.mark.ci
def test_orbax_saves_in_later_worlds_and_its_threads_are_known(tmp_path):
    with launch("-n", 2, *call(save_in_three_worlds, tmp_path)) as launcher:
        assert launcher.finish() == 0, launcher.output
        assert "saving on ['async_save', 'save_finalize']" in launcher.output
