"""Every rank runs this: all the checks, a second init, and last a rank's death."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rsdist.torch
from rsdist.runtime import job
from tests.checks import Checks
from tests.torch_backend import clients, collectives, training

check = Checks([*collectives.check, *training.check, *clients.check])


def init():
    dist.init_process_group(
        "rsdist", timeout=timedelta(seconds=90), pg_options=os.getenv("BACKEND")
    )


@check
def init_works_again_and_beside_gloo():
    dist.destroy_process_group()
    assert job.current() is None
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="rsdist"))
    assert total == dist.get_world_size()
    dist.destroy_process_group()
    init()
    dist.all_reduce(total)
    assert total == dist.get_world_size() ** 2


def lose_a_rank():
    ddp = torch.nn.parallel.DistributedDataParallel(training.make(0))
    loss = ddp(training.WHOLE[0]).sum()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="rank 1 died"):
        loss.backward()
    with pytest.raises(rsdist.PeerLostError, match="rank 1 died"):
        dist.all_reduce(torch.ones(1))
    assert time.monotonic() - start < 30


if __name__ == "__main__":
    init()
    check.run(dist.get_rank())
    lose_a_rank()
    dist.destroy_process_group()
