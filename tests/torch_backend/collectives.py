"""torch.distributed's collectives on the rsdist backend. Every rank runs these."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import rsdist
from rsdist.engine import operands
from tests.checks import Checks
from tests.torch_setup import DEVICE, IS_CURRENT, seeded

check = Checks()
Op = dist.ReduceOp


def place():
    return dist.get_rank(), dist.get_world_size()


def values(rank, *shape, dtype=torch.float32):
    return torch.randint(1, 5, shape, generator=seeded(1000 * rank + sum(shape))).to(dtype)


def stacked(*shape, dtype=torch.float32):
    return torch.stack([values(rank, *shape, dtype=dtype) for rank in range(place()[1])])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def both_ways(function):
    """Runs a check with blocking calls, and with `async_op` and a wait."""

    def blocking(collective, *args, **kwargs):
        assert collective(*args, **kwargs) is None

    def in_background(collective, *args, **kwargs):
        work = collective(*args, **kwargs, async_op=True)
        assert work.wait() and work.is_completed() and work.exception() is None

    def run():
        function(blocking, *place())
        function(in_background, *place())

    run.__name__ = function.__name__
    return check(run)


def fold(combine, rows):
    return rows[0] if len(rows) == 1 else combine(rows[0], fold(combine, rows[1:]))


@both_ways
def reductions(call, rank, size):
    arithmetic = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.min, Op.MAX: torch.max}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    for dtype, ops in [
        (torch.float32, arithmetic),
        (torch.bfloat16, arithmetic),
        (torch.int64, arithmetic | bitwise),
        (torch.complex64, {Op.SUM: torch.add}),
    ]:
        for op, combine in ops.items():
            call(dist.all_reduce, mine := values(rank, 2, 3, dtype=dtype), op)
            same(mine, fold(combine, stacked(2, 3, dtype=dtype)))
    for shape in [(), (0,), (300_001,)]:
        call(dist.all_reduce, mine := values(rank, *shape), Op.AVG)
        torch.testing.assert_close(mine, stacked(*shape).mean(0))
    call(dist.all_reduce, (mine := values(rank, 3, 4))[:, 1])
    same(mine[:, :2], torch.stack([values(rank, 3, 4)[:, 0], stacked(3, 4).sum(0)[:, 1]], 1))
    call(dist.all_reduce, sparse := values(rank, 3, 4).sub(1).to_sparse())
    same(sparse.to_dense(), stacked(3, 4).sub(1).sum(0))
    call(dist.reduce, mine := values(rank, 5), size - 1, Op.MAX)
    same(mine, stacked(5).amax(0) if rank == size - 1 else values(rank, 5))
    call(dist.reduce_scatter, out := torch.empty(2), list(values(rank, size, 2)))
    same(out, stacked(size, 2).sum(0)[rank])
    call(dist.reduce_scatter_single, out := torch.empty(2), values(rank, size * 2), Op.MIN)
    same(out, stacked(size * 2).amin(0).view(size, 2)[rank])


@both_ways
def moves(call, rank, size):
    call(dist.broadcast, mine := values(rank, 4), 1)
    same(mine, values(1, 4))
    call(dist.all_gather, outs := [torch.empty(r + 1) for r in range(size)], values(rank, rank + 1))
    same(outs, [values(r, r + 1) for r in range(size)])
    call(dist.all_gather_single, out := torch.empty(size, 3), values(rank, 3))
    same(out, stacked(3))
    out = torch.zeros(size, 3)
    call(dist.gather, values(rank, 3), list(out) if rank == 1 else None, 1)
    same(out, stacked(3) * (rank == 1))
    call(dist.scatter, out := torch.empty(3), list(stacked(3)) if rank == 1 else None, 1)
    same(out, values(rank, 3))
    call(dist.all_to_all, list(out := torch.empty(size, 2)), list(values(rank, size, 2)))
    same(out, stacked(size, 2)[:, rank])
    call(dist.all_to_all_single, out := torch.empty(size, 2), values(rank, size, 2))
    same(out, stacked(size, 2)[:, rank])
    rows = [r + 1 for r in range(size)]
    out = torch.empty(sum(rows))
    call(
        dist.all_to_all_single, out, values(rank, size, rank + 1).flatten(), rows, [rank + 1] * size
    )
    same(out, torch.cat([values(r, size, r + 1)[rank] for r in range(size)]))
    call(dist.barrier)


@check
def methods_and_coalesced_forms():
    (rank, size), world = place(), dist.group.WORLD
    world.allreduce(mine := values(rank, 2), Op.MAX).wait()
    same(mine, stacked(2).amax(0))
    world.broadcast(mine := values(rank, 2), 1).wait()
    same(mine, values(1, 2))
    world.allgather(list(out := torch.empty(size, 2)), values(rank, 2)).wait()
    same(out, stacked(2))
    world.barrier().wait()
    for device in (None, DEVICE):
        pair = [values(rank, 2), values(rank, 3)]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for tensor in pair:
                dist.all_reduce(tensor)
        manager.wait()
        same(pair, [stacked(2).sum(0), stacked(3).sum(0)])
    pair = functional.all_reduce_coalesced([values(rank, 2), values(rank, 3)], "max", world)
    same([x + 0 for x in pair], [stacked(2).amax(0), stacked(3).amax(0)])
    outs = [[torch.empty(2), torch.empty(3)] for _ in range(size)]
    world.allgather_coalesced(outs, [values(rank, 2), values(rank, 3)]).wait()
    same(outs, [[values(r, 2), values(r, 3)] for r in range(size)])
    pair = [values(rank, size), values(rank, 2 * size)]
    whole = functional.all_gather_single_coalesced(pair, world)
    same([x + 0 for x in whole], [stacked(size).flatten(), stacked(2 * size).flatten()])
    parts = functional.reduce_scatter_single_coalesced(pair, "sum", [0, 0], world)
    same([x + 0 for x in parts], [stacked(n * size).sum(0).view(size, n)[rank] for n in (1, 2)])
    same(functional.all_reduce(values(rank, 2), "sum", world) + 0, stacked(2).sum(0))
    mine = values(rank, 2).requires_grad_()
    (functional.all_reduce(mine, "sum", world) * (rank + 1)).sum().backward()
    same(mine.grad, torch.full((2,), size * (size + 1) / 2))


@check
def tensors_are_used_in_place_and_stay_resizable():
    mine = values(place()[0], 4).cpu()
    assert operands.wrap(mine).storage.ctypes.data == mine.data_ptr()
    dist.all_reduce(mine)
    dist.broadcast(mine, 0)
    same(mine.resize_(1000)[:4], stacked(4).sum(0).cpu())


@check
def futures_give_results_and_may_chain_collectives():
    rank, size = place()

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    first = [dist.all_reduce(values(rank, n), async_op=True) for n in (1, 2)]
    futures = [first[0].get_future().then(again)]
    futures += [
        dist.all_reduce(values(rank, n), async_op=True).get_future().then(again) for n in (3, 4)
    ]
    same(torch.futures.wait_all(futures), [stacked(n).sum(0) * size for n in (1, 3, 4)])
    same(first[1].result(), [stacked(2).sum(0)])


@check
def objects():
    rank, size = place()
    items = [{"rank": r, "text": "x" * 50 * r} for r in range(size)]
    dist.all_gather_object(found := [None] * size, items[rank])
    assert found == items
    dist.gather_object(items[rank], found := [None] * size if rank == 1 else None, 1)
    assert found == (items if rank == 1 else None)
    dist.broadcast_object_list(found := [items[rank], rank], 1)
    assert found == [items[1], 1]
    dist.scatter_object_list(found := [None], items if rank == 1 else None, 1)
    assert found == [items[rank]]
    if rank == 0:
        dist.send_object_list(items, 1)
    elif rank == 1:
        found = [None] * size
        assert dist.recv_object_list(found, 0) == 0 and found == items


@check
def sends_and_receives():
    rank, size = place()
    right, left = (rank + 1) % size, (rank - 1) % size
    sends = [dist.isend(values(rank, n), right, tag=n) for n in (2, 3)]
    for n in (3, 2):
        out = torch.empty(n)
        assert dist.recv(out, tag=n) == left
        same(out, values(left, n))
    assert all(send.wait() for send in sends)
    out = torch.empty(300_001)
    ops = [dist.P2POp(dist.isend, values(rank, 300_001), right), dist.P2POp(dist.irecv, out, left)]
    same(dist.batch_isend_irecv(ops)[1].get_future().wait(), [values(left, 300_001)])
    dist.barrier()


@check
def subgroups():
    rank, size = place()
    members = sorted([size - 1, size - 2], reverse=IS_CURRENT)
    pair = dist.new_group(members, group_desc="pair", **{"sort_ranks": False} if IS_CURRENT else {})
    if rank in members:
        assert (dist.get_rank(pair), pair.group_desc) == (members.index(rank), "pair")
        assert dist.get_backend(pair) == pair.name() == "rsdist"
        dist.all_gather_single(out := torch.empty(2, 3), values(rank, 3), pair)
        same(out, stacked(3)[members])
        if rank == size - 1:
            dist.send(values(rank, 3), size - 2, pair)
        else:
            assert dist.recv(out[1], group=pair) == size - 1
            same(out[1], values(size - 1, 3))
        with pytest.raises(rsdist.MismatchError, match=rf"rank {size - 1}: all_reduce"):
            dist.all_reduce(torch.ones(rank + 1), group=pair)
    dist.destroy_process_group(pair)
    dist.monitored_barrier(dist.new_group(backend="gloo"))


@check
def the_sampler_and_the_watchdog_know_the_world():
    rank, size = place()
    assert list(rsdist.DistributedSampler(6, shuffle=False)) == list(range(rank, 6, size))
    assert rsdist.runtime.job.current().steps.size == size


@check
def a_failed_collective_raises_and_changes_nothing():
    rank = dist.get_rank()
    mine = values(rank, 3 + (rank == 1))
    with pytest.raises(
        rsdist.MismatchError, match=r"rank 1: all_reduce\(float32\[4\].*collectives"
    ):
        dist.all_reduce(mine)
    work = dist.all_reduce(mine, async_op=True)
    with pytest.raises(RuntimeError, match="do not fit together"):
        work.get_future().wait()
    with pytest.raises(rsdist.MismatchError):
        work.wait()
    assert work.is_completed() and not work.is_success() and work.exception()
    with pytest.raises(RuntimeError, match="do not fit together"):
        functional.all_reduce(mine, "sum", dist.group.WORLD) + 0
    same(mine, values(rank, 3 + (rank == 1)))
    with pytest.raises(TypeError, match="cannot hold a MEAN"):
        dist.all_reduce(torch.ones(1, dtype=torch.bool), Op.AVG)
    with pytest.raises(ValueError, match="PREMUL_SUM"):
        dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))
    with pytest.raises(rsdist.MismatchError, match="sparse tensors have the shapes"):
        dist.all_reduce(mine.to_sparse())
    with pytest.raises(ValueError, match="can only be summed"):
        dist.all_reduce(torch.ones(2).to_sparse(), Op.MAX)


@check
def a_rank_that_stops_calling_is_named():
    hasty, patience = dist.new_group(), timedelta(seconds=2)
    if dist.get_rank() != 1:
        with pytest.raises(rsdist.DistTimeoutError, match="waiting for rank 1"):
            dist.barrier(hasty, timeout=patience) if IS_CURRENT else hasty.barrier(patience).wait()
    dist.barrier()
    with pytest.raises(rsdist.DistTimeoutError):
        dist.all_reduce(torch.ones(1).cpu(), group=hasty)
    dist.destroy_process_group(hasty)


@check
def expanded_outputs_get_the_result():
    rank, size = place()
    for async_op in (False, True):
        for collective, expected in [
            (dist.all_reduce, sum(range(size + 1))),
            (lambda x, async_op: dist.broadcast(x, 0, async_op=async_op), 1),
        ]:
            if work := collective(x := torch.tensor([rank + 1.0]).expand(2), async_op=async_op):
                work.wait()
            assert x.tolist() == [expected] * 2
    if rank == 0:
        dist.send(torch.tensor([7.0, 7.0]), 1)
        dist.broadcast(torch.tensor([1.0, 2.0]), 0)
        return
    if rank == 1:
        dist.recv(x, 0)
        assert x.tolist() == [7, 7]
    with pytest.raises(ValueError, match="expanded tensor"):
        dist.broadcast(x, 0)
