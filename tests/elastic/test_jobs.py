"""Elastic jobs of real processes."""

import os
import random
import re
import signal
import time

import jax
import numpy as np
import psutil
import pytest

import rsdist
from tests.elastic import campaign
from tests.launch.jobs import launch
from tests.worlds import call

slow, ci, netns, newest = pytest.mark.slow, pytest.mark.ci, pytest.mark.netns, pytest.mark.newest
NEEDS = {"torch": [pytest.mark.torch], "nnx": [pytest.mark.nnx]}


@slow
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(
            seed,
            marks=[ci] * (seed == 2)
            + [newest] * (seed == 1)
            + [netns] * (machines > 1)
            + NEEDS.get(holder, []),
        )
        for seed, (_, holder, machines, _) in enumerate(campaign.SETTINGS)
    ],
)
def test_faults_leave_the_result_unchanged(seed):
    assert campaign.play(seed, 3) >= 3


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("steps", [pytest.param([5], marks=ci), range(1, 14)], ids=["one", "all"])
def test_a_second_loss_at_each_step_of_a_recovery(steps):
    with campaign.running("shard_map") as job:
        ranks = job.await_world(3, 0)
        for at in steps:
            since = time.time()
            job.strike("in a recovery", ranks, random.Random(at), at)
            ranks = job.await_world(3, since)
        assert len(job.finish()) == 3


@slow
@ci
def test_the_only_survivor_keeps_its_state_though_it_cannot_be_woken():
    with campaign.running("pmap", variables={"RSDIST_COMPILED_SHM": 0}, flags=()) as job:
        survivor, *others = job.await_world(3, 0)
        (request := job.folder / f"hang {survivor}").touch()
        campaign.eventually(lambda: not request.exists())
        for pid in others:
            os.kill(pid, signal.SIGKILL)
        assert job.await_world(1, 0) == [survivor] and len(job.finish()) == 1
        output = job.launchers[0].output
        assert (job.folder / "unflushed").read_text() == "kept"
    assert re.search(r"starts again.*world size 1, [\d.]+ s lost", output, re.S)


@slow
@ci
def test_a_survivor_that_is_only_slow_goes_on_and_one_that_returns_early_is_named():
    with campaign.running("pmap", flags=()) as job:
        slow_one, victim, early = job.await_world(3, 0)
        (request := job.folder / f"dawdle {slow_one}").touch()
        campaign.eventually(lambda: not request.exists())
        os.kill(victim, signal.SIGKILL)
        job.await_world(2, 0)
        (job.folder / f"return {early}").touch()
        assert job.await_world(1, 0) == [slow_one] and len(job.finish()) == 1
        output = job.launchers[0].output
    assert "tidied up" in output and "starts again" not in output
    assert re.search(r"MismatchError: `train` has returned on rank \d, which is awaited", output)


@slow
def test_a_rank_that_returns_early_from_eager_calls_is_named():
    with campaign.running("ddp", flags=()) as job:
        (job.folder / f"return {job.await_world(3, 0)[0]}").touch()
        campaign.eventually(lambda: "it raised MismatchError" in job.launchers[0].output, 30)
        assert len(job.finish()) == 2


@slow
def test_survivors_start_again_for_each_world_as_on_gpus():
    with campaign.running("pmap", "flax", variables={"AS_ON_GPUS": 1}) as job:
        victim, *survivors = job.await_world(3, 0)
        since = time.time()
        os.kill(victim, signal.SIGKILL)
        assert set(survivors) < set(job.await_world(3, since + 1)) and len(job.finish()) == 3
        output = job.launchers[0].output
    assert output.count("on the same GPUs, so it starts again") >= 2
    assert "from the start" not in output


@slow
@netns
@pytest.mark.parametrize("saves", [0, 1])
def test_a_machine_that_is_cut_off_inside_a_transfer_saves(saves):
    variables = {"RSDIST_COMPILED_SHM": 0, "BALLAST": 2**20, "SAVES": saves}
    with campaign.running("shard_map", "dataclass", 2, variables) as job:
        job.machines.limit("100mbit")
        job.strike("link is cut", job.await_world(3, 0), random.Random(0))
        job.await_world(3, time.time())
        assert [each["how"] for each in job.finish()].count("saved") == 1


@slow
@ci
def test_a_save_that_waits_for_rank_0s_folder_ends_with_its_world():
    with campaign.running("shard_map", variables={"SAVES": 1}, flags=()) as job:
        job.strike("before a save's folder", job.await_world(3, 0), random.Random(0))
        job.await_world(2, 0)
        assert len(job.finish()) == 2 and "starts again" not in job.launchers[0].output


@slow
@ci
@netns
def test_survivors_on_gloo_go_on_though_no_launcher_reports_the_loss():
    with campaign.running("pmap", "dataclass", 2, {"RSDIST_COMPILED_SHM": 0}, ()) as job:
        ranks = job.await_world(3, 0)
        job.launchers[1].process.send_signal(signal.SIGSTOP)
        os.kill(max(ranks, key=job._rank_order), signal.SIGKILL)
        assert set(job.await_world(2, 0)) < set(ranks)


def be_late_once():
    def train(state, commit):
        worlds.append(jax.process_index())
        if worlds == [1]:
            time.sleep(36)
        return jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(1))

    worlds = []
    print("total", *rsdist.elastic.run(train, {}), "in world", len(worlds))


@slow
def test_a_world_in_which_gloo_gave_up_on_a_late_rank_is_tried_again():
    with launch("-n", 2, "--min-ranks", 2, *call(be_late_once), RSDIST_COMPILED_SHM=0) as launcher:
        assert launcher.finish(120) == 0 and launcher.output.count("total 2.0 in world 2") == 2


def run_twice():
    assert rsdist.elastic.run(lambda state, commit: state, 7) == 7
    with pytest.raises(RuntimeError, match="can be called once"):
        rsdist.elastic.run(lambda state, commit: state, 8)
    print("the script goes on")


def test_a_second_run_in_an_elastic_job_is_refused():
    with launch("--min-ranks", 1, *call(run_twice)) as launcher:
        assert launcher.finish() == 0 and "the script goes on" in launcher.output, launcher.output


def open_a_missing_file():
    def train(state, commit):
        commit({"step": 1})
        open("igloo.jpg")  # noqa: SIM115

    rsdist.elastic.run(train, {"step": 0})


@slow
@ci
def test_the_programs_own_error_passes_through():
    with launch("-n", 2, "--min-ranks", 1, *call(open_a_missing_file)) as launcher:
        assert launcher.finish() == 1
        assert launcher.output.count("] FileNotFoundError: [Errno 2]") == 2


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("pmap", marks=pytest.mark.long),
        pytest.param("shard_map", marks=pytest.mark.gpu),
    ],
)
def test_the_job_goes_on_down_to_its_minimum_and_then_the_survivors_save(mode):
    with campaign.running(mode, flags=("--min-ranks", 2)) as job:
        for size in (3, 2):
            os.kill(job.await_world(size, 0)[0], signal.SIGKILL)
        assert job.launchers[0].finish() == 137
        output = job.launchers[0].output
        assert len(job.check_results()) == 1 and "saving after the loss of 0 2.0" in output
    change = r"rsdist: rank 0 left \(it was killed by SIGKILL\); world size 2, \d+\.\d s lost\n"
    assert len(re.findall(change, output)) == 1 and "too few ranks remain" in output


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("mode", "shared_memory"), [("pmap", 1), ("ddp-tcp", 0)])
def test_fifty_recoveries_leave_nothing_behind(mode, shared_memory):
    counts, since = [], 0
    with campaign.running(mode, variables={"RSDIST_COMPILED_SHM": shared_memory}) as job:
        survivor = job.await_world(3, since)[0]
        while len(counts) < 2 or job.launchers[0].output.count("world size") < 50:
            ranks, since = job.await_world(3, since), time.time()
            counts.append(sum(not campaign.are_gone([pid]) for pid in helpers(job)))
            job.strike(
                "kill", [pid for pid in ranks if pid != survivor], random.Random(len(counts))
            )
        job.await_world(3, since)
        own = [each for each in job.progress() if (each["pid"], each["size"]) == (survivor, 3)]
        job.finish()
    early, late = own[3:8], own[-5:]
    print(early, late, counts, sep="\n")
    for what, slack in {
        "threads": 4,
        "python threads": 0,
        "descriptors": 2,
        "bytes": 2**25,
    }.items():
        assert min(e[what] for e in late) <= max(e[what] for e in early) + slack, what
    assert min(counts[-5:]) <= counts[0]


def helpers(job):
    """Every process that has the job's mark, also those that have lost their parent."""
    launcher = job.launchers[0].process.pid
    (mark,) = {n for p in campaign.children(launcher)[-1:] for n in p.environ() if "_JOB_" in n}
    return [p.pid for p in psutil.process_iter(["environ"]) if mark in (p.info["environ"] or ())]
