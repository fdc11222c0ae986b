"""DDP for Flax NNX modules against one process on the whole batch. Every rank runs this."""

import os

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import rsdist.compat as dist
from rsdist.compat import DistributedDataParallel as DDP
from tests.checks import Checks
from tests.ddp.jax_setup import STEPS, assert_close, batch, descend, versions, whole_batch

check = Checks()


class Tied(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.second = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.out, self.unused = nnx.Linear(3, 2, rngs=rngs), nnx.Linear(1, 1, rngs=rngs)
        self.frozen = nnx.Variable(jax.random.normal(rngs(), (3,)))

    def __call__(self, x):
        return self.out(jnp.tanh(self.second(jnp.tanh(self.first(x) + self.frozen[...]))))


def nnx_loss(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def nnx_descend(model, grads):
    nnx.update(model, descend(nnx.state(model, nnx.Param), grads))


@check
def nnx_trains_like_one_process():
    model, expected = Tied(RANK), Tied(0)
    ddp = DDP(model, device_ids=range(jax.local_device_count()))
    step, reference = ddp.value_and_grad(nnx_loss), nnx.jit(nnx.grad(nnx_loss))
    for index in range(STEPS):
        nnx_descend(model, step(model, *batch(index, RANK))[1])
        nnx_descend(expected, reference(expected, *whole_batch(index)))
    assert ddp.module is model and model.first.kernel is model.second.kernel
    assert len(list(ddp.parameters())) == 7
    assert versions(nnx.state(model)) == 1
    assert_close(nnx.state(model), nnx.state(expected))


@check
def nnx_buffers_follow_and_random_state_does_not():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def loss(model, x, rngs):
        return jnp.mean(model(x) ** 2) * jax.random.uniform(rngs())

    for follows in (True, False):
        model, alone, rngs = make(RANK), make(RANK), nnx.Rngs(RANK)
        ddp = DDP(model, broadcast_buffers=follows)
        for index in range(3):
            ddp.value_and_grad(loss)(model, batch(index, RANK)[0], rngs=rngs)
            alone(batch(index, 0 if follows else RANK)[0])
        assert_close(nnx.state(model), nnx.state(alone))
        assert versions(nnx.state(model, nnx.RngKey)) == SIZE and rngs.default.count[...] == 3
        ddp(batch(9, RANK)[0])
        ddp.sync_gradients(nnx.state(model, nnx.Param))
        assert versions(nnx.state(model, nnx.BatchStat)) == (1 if follows else SIZE)
    assert ddp.eval() is ddp and model.layers[1].deterministic and not ddp.training
    assert not ddp.train().module.layers[1].deterministic


@check
def wrapping_copies_buffers_only_if_they_follow():
    for follows in (True, False):
        model = Tied(RANK)
        DDP(model, broadcast_buffers=follows)
        assert_close(model.frozen, Tied(0 if follows else RANK).frozen)
        assert_close(nnx.state(model, nnx.Param), nnx.state(Tied(0), nnx.Param))


@check
def different_models_are_refused_by_name():
    with pytest.raises(dist.MismatchError, match=r"parameter kernel: float32\[3, 2\]") as raised:
        DDP(nnx.Linear(2 + (RANK == SIZE - 1), 2, rngs=nnx.Rngs(0)))
    assert raised.value.ranks == (SIZE - 1,)


if __name__ == "__main__":
    world = dist.init_process_group(os.environ.get("BACKEND"), timeout=90)
    RANK, SIZE = world.rank(), world.size()
    check.run(RANK)
    dist.destroy_process_group()
