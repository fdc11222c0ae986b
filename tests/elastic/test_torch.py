"""Elastic jobs that call torch.distributed themselves."""

import os
import signal
import warnings

import pytest

from rsdist.elastic.snapshot import Snapshot
from tests.launch.jobs import launch
from tests.worlds import call

pytestmark = pytest.mark.torch


def first_state():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def take_step(state, model, rank=0, size=1):
    import torch

    rows = torch.arange(18.0).reshape(6, 3).add(state["step"]).sin()[rank::size]
    state["optimizer"].zero_grad()
    model(rows).square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()
    state["step"] += 1


def lose_rank_0_twice():
    import torch
    import torch.distributed as dist

    import rsdist.torch

    def train(state, commit):
        dist.init_process_group("rsdist")
        rank, size = dist.get_rank(), dist.get_world_size()
        model = torch.nn.parallel.DistributedDataParallel(
            state["model"], process_group=dist.new_group() if size == 2 else None
        )
        while state["step"] < 8:
            if rank == 0 and (size, state["step"]) in [(3, 3), (2, 5)]:
                os.kill(os.getpid(), signal.SIGKILL)
            take_step(state, model, rank, size)
            if state["step"] % 2 == 0:
                commit(state)
        return state["model"]

    trained, alone = rsdist.elastic.run(train, first_state()), first_state()
    for _ in range(8):
        take_step(alone, alone["model"])
    torch.testing.assert_close(trained.state_dict(), alone["model"].state_dict())
    print("equal in a world of", dist.get_world_size())


@pytest.mark.slow
@pytest.mark.ci
def test_torchs_default_group_ends_with_its_world():
    with launch("-n", 3, "--min-ranks", 1, *call(lose_rank_0_twice)) as launcher:
        assert launcher.finish(200) == 0, launcher.output
        assert "equal in a world of 1" in launcher.output and "Warning" not in launcher.output


def make_a_group(backend, when):
    import torch.distributed as dist

    import rsdist.torch

    def train(state, commit):
        if when == "inside":
            dist.init_process_group(backend)
        commit(state)

    if when == "before":
        dist.init_process_group(backend)
    rsdist.elastic.run(train, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "when"),
    [pytest.param("gloo", "inside", marks=pytest.mark.ci), ("rsdist", "before")],
)
def test_a_group_that_would_not_survive_a_loss_is_refused_before_any(backend, when):
    with launch("--min-ranks", 1, *call(make_a_group, backend, when)) as launcher:
        assert launcher.finish() == 1
        assert 'init_process_group("rsdist") inside `train`' in launcher.output, launcher.output


def test_a_scheduler_in_the_state_warns_only_where_it_would_outside():
    snapshot = Snapshot(first_state())
    state = snapshot.restore()
    with warnings.catch_warnings(action="error"):
        state["optimizer"].step()
        assert state["optimizer"].param_groups[0]["lr"] == 0.1
        Snapshot(state).restore()["scheduler"].step()
        take_step(state, state["model"])
    with pytest.warns(UserWarning, match=r"Detected call of `lr_scheduler.step\(\)` before"):
        snapshot.restore()["scheduler"].step()
