"""What libraries built on torch.distributed ask of a backend. Every rank runs these."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import rsdist
from tests.checks import Checks
from tests.torch_backend.collectives import Op, place, same

check = Checks()


@check
def the_mean_of_integers_rounds_toward_zero():
    rank, size = place()
    rows = torch.tensor([[5 * r + 2, -5 * r - 2, 2**60 + r] for r in range(size)])
    mean = rows.sum(0).div(size, rounding_mode="trunc")
    for async_op in (False, True):
        everywhere, rooted, part = rows[rank].clone(), rows[rank].clone(), torch.zeros_like(mean)
        works = [
            dist.all_reduce(everywhere, Op.AVG, async_op=async_op),
            dist.reduce(rooted, 1, Op.AVG, async_op=async_op),
            dist.reduce_scatter(part, [rows[rank]] * size, Op.AVG, async_op=async_op),
        ]
        while async_op and not all(work.is_completed() for work in works):
            time.sleep(0.01)
        same([everywhere, rooted, part], [mean, mean if rank == 1 else rows[rank], mean])


@check
def the_result_of_a_functional_collective_is_an_operand():
    size = place()[1]
    for tracked in (False, True):
        total = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        assert isinstance(total, functional.AsyncCollectiveTensor)
        dist.all_reduce(total.requires_grad_(tracked).detach())
        assert total.tolist() == [size**2] * 2


@check
def a_row_parallel_output_can_be_reduced():
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    size = place()[1]
    mesh = dist.init_device_mesh(torch.get_default_device().type, (size,))
    output = parallelize_module(torch.nn.Linear(size, 2), mesh, RowwiseParallel())(torch.ones(1, 1))
    before = output.detach().clone()
    dist.all_reduce(output)
    torch.testing.assert_close(output.detach() + 0, before * size)


@check
def a_mismatch_inside_torch_points_at_the_users_line():
    from torch.distributed.tensor import DTensor, Shard

    rank, size = place()
    mesh = dist.init_device_mesh(torch.get_default_device().type, (size,))
    part = DTensor.from_local(torch.ones(2), mesh, [Shard(0)], run_check=False)
    with pytest.raises(RuntimeError, match=r"rank 0: all_gather.* at \S+clients.py:\d+ in a_mis"):
        part.full_tensor() if rank == 0 else dist.barrier()


@check
def the_profiler_shows_each_call_with_its_shapes():
    rank = place()[0]
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        dist.all_reduce(torch.ones(3, 2))
        time.sleep(0.3 * (rank == 1))
        dist.broadcast(torch.ones(5), 1, async_op=True).wait()
        if rank < 2:
            (dist.recv if rank else dist.send)(torch.ones(4), 1 - rank)
        dist.barrier()
    events = {e.name: e for e in profile.events() if e.name.startswith("rsdist:")}
    assert events["rsdist:all_reduce"].input_shapes == [[3, 2]]
    assert events["rsdist:broadcast"].input_shapes == [[5]] and "rsdist:barrier" in events
    if rank == 0:
        assert events["rsdist:send"].input_shapes == [[4]]
        assert 1e5 < events["rsdist:broadcast"].time_range.elapsed_us() < 1e8


@check
def a_monitored_barrier_and_a_new_timeout_name_the_late_rank():
    rank = place()[0]
    dist.monitored_barrier()
    waits = [
        lambda group: dist.monitored_barrier(group, timedelta(seconds=0.3)),
        lambda group: group.set_timeout(timedelta(seconds=0.3)) or dist.barrier(group),
    ]
    for wait in waits:
        group = dist.new_group()
        if rank != 1:
            with pytest.raises(rsdist.DistTimeoutError, match="waiting for rank 1"):
                wait(group)
        dist.barrier()
        dist.destroy_process_group(group)


@check
def a_breakpoint_holds_all_ranks():
    dist.breakpoint(rank=place()[1], timeout_s=91)  # No rank has that number, so none stops.
    assert dist.group.WORLD.__rsdist_group__.timeout == 91


@check
def the_groups_store_is_shared():
    store = dist.group.WORLD.get_group_store()
    store.add("arrived", 1)
    dist.barrier()
    assert store.add("arrived", 0) == place()[1]


@check
def the_out_form_of_all_gather():
    rank, size = place()
    operators, own = torch.ops._c10d_functional, torch.tensor([rank + 0.0])
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        operators.all_gather_into_tensor_out(
            own, size, group.group_name, out=(out := own.repeat(size))
        )
        assert operators.wait_tensor(out).tolist() == list(range(size))


@check
def the_built_in_hooks_average():
    rank, size = place()
    for kind in (dist.BuiltinCommHookType.FP16_COMPRESS, dist.BuiltinCommHookType.ALLREDUCE):
        ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
        ddp._register_builtin_comm_hook(kind)
        ddp(torch.tensor([[6.0 * rank]])).sum().backward()
        assert ddp.module.weight.grad.item() == 3 * (size - 1)


@check
def a_sharded_tensor_is_gathered():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    rank, size = place()
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(size)])
    whole = torch.zeros(size, 2) if rank == 0 else None
    sharded_tensor.full(spec, (size, 2), rank + 1.0).gather(0, whole)
    assert rank or whole[:, 0].tolist() == list(range(1, size + 1))


@check
def a_backend_that_torch_drops_is_pointed_out():
    with pytest.warns(UserWarning, match="cuda:nccl is not used"):
        group = dist.new_group(backend="cpu:rsdist,cuda:nccl")
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == place()[1]


@check
def a_subgroup_has_the_carrier_that_it_is_given_or_else_the_worlds():
    def carriers(group):
        rsdist.stats(reset=True)
        dist.all_reduce(total := torch.ones(1, device="cpu"), group=group)
        assert total == place()[1]
        return [row.transport for row in rsdist.stats()]

    inherited, given = dist.new_group(), dist.new_group(pg_options="shm")
    assert carriers(inherited) == carriers(dist.group.WORLD)
    assert carriers(given) == ["shared memory"]
    dist.destroy_process_group(inherited), dist.destroy_process_group(given)


@check
def a_group_can_be_bound_to_a_device():
    device = torch.device("cuda", 0)
    group = dist.new_group(device_id=device)
    dist.all_reduce(total := torch.ones(1), group=group)
    assert (total, group.bound_device_id) == (place()[1], device)


@check
def a_world_that_is_bound_to_a_device_can_be_split_into_a_mesh():
    rank, size = place()
    world = dist.group.WORLD
    world.bound_device_id = torch.device("cuda", 0)
    # Where there is an accelerator, torch makes a mesh's groups with split_group.
    with mock.patch("torch.accelerator.is_available", return_value=True):
        mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("rows", "columns"))
    backwards = dist.split_group(split_ranks=[[*reversed(range(size))]])
    first = dist.split_group(backwards, [[0]])
    world.bound_device_id = None
    for name, expected in [("rows", rank + 1), ("columns", size * (size + 1) / 2)]:
        dist.all_reduce(total := torch.tensor([rank + 1.0]), group=mesh.get_group(name))
        assert total == expected
    assert backwards.rank() == size - 1 - rank and (first is None) == (rank < size - 1)


@check
def gather_single_fills_one_tensor_on_the_root():
    """torch calls this method from 2.14 on."""
    rank, size = place()
    options = dist.distributed_c10d.GatherOptions()
    options.rootRank = 1
    output = torch.zeros(2 * size if rank == 1 else 0)
    dist.group.WORLD.gather_single(output, torch.tensor([rank, -rank - 1.0]), options).wait()
    assert output.tolist() == [x for r in range(size) for x in (r, -r - 1) if rank == 1]
