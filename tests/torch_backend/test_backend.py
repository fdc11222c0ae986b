"""Launches the checks of the torch.distributed backend."""

import functools
import sys

import pytest

from harness.processes import run
from tests.checks import World, on_ranks

pytestmark = pytest.mark.torch
slow = pytest.mark.slow

SOURCES = [f"tests.torch_backend.{name}" for name in ("collectives", "training", "clients")]
OVER_TCP = ["moves", "sends", "futures", "failed", "fully_shard", "carrier"]
world = functools.partial(World, module="tests.torch_backend.world", sources=SOURCES)

test_backend = on_ranks(
    world("shm-2", size=2),
    world("shm-3", size=3, marks=[slow]),
    world("tcp", size=2, marks=[slow, pytest.mark.ci], only=OVER_TCP, BACKEND="tcp"),
    world(
        "nccl", size=2, marks=[pytest.mark.gpu], without=["sharded_tensor", "bound"], DEVICE="cuda"
    ),
)


@pytest.mark.long
def test_a_function_that_torch_has_dropped_is_no_import_error():
    script = "import torch; del torch.distributed.distributed_c10d._set_pg_timeout"
    run(sys.executable, "-c", f"{script}; import rsdist.torch")
