"""DDP for torch modules against one process, and against torch's DDP on its own Gloo."""

import contextlib
import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import rsdist.compat as dist
from rsdist.compat import DistributedDataParallel as DDP
from tests.checks import Checks
from tests.torch_setup import ON_CPU, seeded

check = Checks()
STEPS = 20


class Net(nn.Module):
    def __init__(self, seed, branches=False, norm=False):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.wide = nn.Linear(6, 2).double()
        self.narrow = nn.Parameter(torch.randn(2).bfloat16())
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()
        self.rare, self.unused = (nn.Linear(6, 6), nn.Linear(1, 1)) if branches else (None, None)

    def forward(self, x):
        hidden = self.norm(self.frozen(self.second(self.first(x).tanh()).tanh()))
        if self.rare and (rows := x[:, :1] > 1).any():
            hidden = hidden + rows * self.rare(x)
        return torch.cat([self.wide(hidden.double()), x[:, :2] * self.narrow], 1)


def batch(step, rank):
    return torch.randn(4, 6, generator=seeded(100 * step + rank))


def whole_batch(step):
    return torch.cat([batch(step, rank) for rank in range(SIZE)])


def train(model, data=lambda step: batch(step, RANK), steps=STEPS, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(parts):
            quiet = part < parts - 1 and hasattr(model, "no_sync")
            with model.no_sync() if quiet else contextlib.nullcontext():
                (model(data(step * parts + part)) - 1).square().mean().backward()
        optimizer.step()
    return model


def on_gloo(module, **settings):
    return nn.parallel.DistributedDataParallel(module, process_group=GLOO, **settings)


def versions(tensors):
    return len(set(dist.all_gather_object(None, str([tensor.tolist() for tensor in tensors]))))


def assert_close(ddp, other):
    theirs = getattr(other, "module", other).state_dict()
    for name, tensor in ddp.module.state_dict().items():
        tolerance = 4e-2 if tensor.dtype == torch.bfloat16 else 1e-5
        torch.testing.assert_close(tensor, theirs[name], rtol=0, atol=tolerance)
    assert versions(ddp.parameters()) == 1


@check
def modules_train_like_one_process_and_like_gloo():
    for shape, settings, parts in [
        ({}, {}, 1),
        ({}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, 3),
        ({}, {"static_graph": True}, 1),
        ({"branches": True}, {"find_unused_parameters": True}, 1),
        ({"branches": True}, {"find_unused_parameters": True}, 2),
    ]:
        ddp = train(DDP(Net(RANK, **shape), check_reduction=True, **settings), parts=parts)
        assert_close(ddp, train(Net(0, **shape), whole_batch, parts=parts))
        assert_close(ddp, train(on_gloo(Net(RANK, **shape), **settings), parts=parts))
        grad = ddp.module.first.bias.grad
        assert (grad.untyped_storage().nbytes() > grad.nbytes) <= ddp.gradient_as_bucket_view
        assert ddp.static_graph == ("static_graph" in settings)


@check
def buffers_follow_broadcast_buffers():
    for follows in (True, False):
        ddp = train(DDP(Net(RANK, norm=True), broadcast_buffers=follows))
        theirs = on_gloo(Net(RANK, norm=True))
        theirs.broadcast_buffers = follows
        assert_close(ddp, train(theirs))
        ddp.eval()(batch(0, RANK))
        assert versions(ddp.buffers()) == (1 if follows else SIZE)
        (module := Net(RANK, norm=True)).norm.running_mean.fill_(RANK)
        wrapped = DDP(module, broadcast_buffers=follows)
        assert versions(wrapped.buffers()) == (1 if follows else SIZE)


@check
def uneven_inputs_finish_under_join():
    """Rank 0 has 5 batches, rank 1 has 6, and so on."""
    for shape, settings in [
        ({"norm": True}, {}),
        ({"branches": True}, {"find_unused_parameters": True}),
    ]:
        ours = DDP(Net(RANK, **shape), check_reduction=True, **settings)
        theirs = on_gloo(Net(RANK, **shape), **settings)
        for ddp in (ours, theirs):
            with ddp.join():
                train(ddp, steps=5 + RANK)
        assert_close(ours, theirs)


@check
def synchronised_batch_norm_sees_the_whole_batch():
    if ON_CPU:
        return  # torch has it for GPUs only.
    ddp = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(Net(RANK, norm=True)))
    assert_close(train(ddp), train(Net(0, norm=True), whole_batch))


@check
def sync_gradients_averages_by_hand():
    ddp, expected = dist.wrap_simple(Net(RANK)), Net(0)
    ddp.set_gradient_sync(False)
    ddp.distributed_forward(batch(0, RANK)).mean().backward()
    ddp.sync_gradients()
    assert versions([ddp.module.first.weight.grad]) == SIZE
    ddp.set_gradient_sync(True)
    ddp.sync_gradients()
    expected(whole_batch(0)).mean().backward()
    torch.testing.assert_close(ddp.module.first.weight.grad, expected.first.weight.grad)


def deep(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 32), *(nn.Linear(32, 32) for _ in range(4)))


@check
def torchs_other_arguments_are_passed_on():
    ddp = DDP(deep(RANK), dim=1, init_sync=False, skip_all_reduce_unused_params=True)
    assert (ddp.dim, ddp.skip_all_reduce_unused_params) == (1, True)
    assert versions(ddp.parameters()) == SIZE
    (module := deep(RANK))._ddp_params_and_buffers_to_ignore = ["0.bias"]
    DDP(module)
    assert (versions([module[0].weight]), versions([module[0].bias])) == (1, SIZE)


@check
def hooks_compress_as_on_gloo():
    ours, theirs = DDP(deep(RANK)), on_gloo(deep(RANK))
    ours.register_comm_hook(None, default_hooks.fp16_compress_hook)
    theirs.register_comm_hook(GLOO, default_hooks.fp16_compress_hook)
    for mine, other in zip(train(ours).parameters(), train(theirs).parameters(), strict=True):
        torch.testing.assert_close(mine, other, rtol=0, atol=1e-3)


@check
def hooks_chain_collectives_across_many_buckets():
    results = []
    for cores in (1, 999):  # With a core to spare, the callbacks run on threads of their own.
        ddp = DDP(deep(RANK), bucket_cap_mb=1e-3)
        ddp.process_group._cores = cores
        state = powerSGD_hook.PowerSGDState(ddp.process_group, 2, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        results.append(train(ddp))
        assert len(state.q_memory_dict) >= 4
    assert_close(*results)
    before, after = ((net(whole_batch(0)) - 1).square().mean() for net in (deep(0), ddp))
    assert after < before * 0.75, (before, after)


@check
def check_reduction_catches_a_hook_that_skips_the_average():
    def keep(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    ddp = DDP(deep(RANK), check_reduction=True)
    ddp.register_comm_hook(None, keep)
    with pytest.raises(dist.MismatchError, match=r"(?s)check_reduction.*rank 1: 0\.weight"):
        train(ddp, steps=1)


@check
def sparse_embeddings_train():
    def make(seed):
        torch.manual_seed(seed)
        return nn.Embedding(9, 2, sparse=True)

    def tokens(rows):
        return rows.mul(3).abs().long().clamp(max=8)

    ddp = train(DDP(make(RANK)), lambda step: tokens(batch(step, RANK)), steps=4)
    assert_close(ddp, train(make(0), lambda step: tokens(whole_batch(step)), steps=4))


@check
def different_modules_are_refused_by_name():
    odd = RANK == 1
    for layer, words in [
        (nn.Linear(2, 2 + odd), r"rank 1: parameter 1\.weight: float32\[3, 2\]"),
        (nn.Linear(2, 2, dtype=torch.double if odd else None), r"1\.weight: float64"),
        (nn.Linear(2, 2, bias=odd), r"(?s)nothing more.*rank 1: parameter 1\.bias"),
        (nn.Linear(2, 2).requires_grad_(not odd), r"rank 1: frozen parameter 1\.weight"),
        (nn.BatchNorm1d(2, track_running_stats=odd), r"rank 1: buffer 1\.running_mean"),
    ]:
        with pytest.raises(dist.MismatchError, match=words):
            DDP(nn.Sequential(nn.Linear(2, 2), layer))


@check
def the_wrapper_is_a_torch_module():
    own = 0 if ON_CPU else torch.cuda.current_device()
    ddp = DDP(module := deep(RANK), [own], "meta")
    assert isinstance(ddp, nn.Module) and isinstance(ddp, DDP) and ddp.module is module
    assert list(ddp.state_dict()) == list(on_gloo(deep(RANK)).state_dict())
    assert ddp.device_ids == [own] and repr(ddp).startswith("DistributedDataParallel(")
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.extend(args))
    assert ddp(x := batch(0, RANK)).is_meta and seen[0] is x
    assert not ddp.eval().module.training and ddp.train().module.training
    assert dist.get_rank(ddp.process_group) == ddp.process_group.rank() == RANK
    assert dist.all_reduce(torch.ones(1), group=ddp.process_group) == SIZE
    assert_close(train(copy.deepcopy(DDP(deep(RANK)))), train(deep(0), whole_batch))
    for call, error, words in [
        (lambda: DDP(module, [0, 1]), ValueError, "one device"),
        (lambda: DDP(deep(RANK).cpu(), ["cuda:0"]), ValueError, "on the CPU"),
        (lambda: DDP(module, process_group=GLOO), TypeError, "rsdist's process groups"),
        (lambda: ddp.value_and_grad(sum), TypeError, "backward"),
    ]:
        with pytest.raises(error, match=words):
            call()


@check
def a_wrapper_saved_by_release_e08c2fa_loads_and_trains():
    path = Path(__file__).with_name("stored") / "torch_wrapper_1.pt"
    ddp = torch.load(path, weights_only=False)
    (output := ddp(torch.full((2,), float(RANK)))).backward()
    assert output == 4 * RANK + 1
    assert ddp.module.weight.grad.tolist() == [[(SIZE - 1) / 2] * 2]


@check
def a_subgroup_trains_and_joins():
    pair = dist.new_group([SIZE - 2, SIZE - 1])
    if RANK >= SIZE - 2:
        ddp = DDP(deep(RANK), process_group=pair)
        with ddp.join():
            train(ddp, steps=2 + RANK)
        first, second = dist.all_gather(None, ddp.module[0].weight, group=pair)
        assert torch.equal(first, second) and not torch.equal(first, deep(SIZE - 2)[0].weight)


@check
def torchs_default_group_comes_and_goes_with_the_world():
    assert torch.distributed.get_backend() == "rsdist" and sys.excepthook is sys.__excepthook__
    sampler = torch.utils.data.DistributedSampler(range(6), shuffle=False)
    assert list(sampler) == list(range(RANK, 6, SIZE))
    dist.destroy_process_group()
    assert not torch.distributed.is_initialized()

    torch.distributed.init_process_group("gloo")
    own = torch.distributed.group.WORLD
    dist.init_process_group("shm", timeout=90)
    ddp = DDP(deep(RANK))
    with ddp.join():
        train(ddp, steps=1 + RANK)
    assert versions(ddp.parameters()) == 1
    dist.destroy_process_group()
    assert torch.distributed.group.WORLD is own
    torch.distributed.destroy_process_group()

    hidden = sys.modules.pop("torch")  # As if the program imported it only later.
    dist.init_process_group("shm", timeout=90)
    sys.modules["torch"] = hidden
    assert not torch.distributed.is_initialized()
    DDP(deep(RANK))
    assert torch.distributed.get_world_size() == SIZE


if __name__ == "__main__":
    world = dist.init_process_group(os.environ.get("BACKEND"), timeout=90)
    RANK, SIZE = world.rank(), world.size()
    GLOO = torch.distributed.new_group(backend="gloo")
    check.run(RANK)
    dist.destroy_process_group()
