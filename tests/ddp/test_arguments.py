"""The wrapper's arguments and members, in a world of one."""

from types import SimpleNamespace

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsdist.compat as dist
from rsdist.compat import DistributedDataParallel as DDP


@pytest.fixture
def world():
    yield dist.init_process_group("shm")
    dist.destroy_process_group()


class Echo:
    def __init__(self):
        self.weight = SimpleNamespace(data=np.ones(2), grad=np.ones(2))

    def parameters(self):
        return {"weight": self.weight}

    def forward(self, *args, **kwargs):
        return args, kwargs

    def train(self, mode):
        self.mode = mode


def test_it_needs_a_group():
    with pytest.raises(dist.NotInitializedError, match="init_process_group"):
        DDP(Echo())
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    assert DDP(Echo(), process_group=group).process_group is group
    dist.destroy_process_group(group)


def test_members(world):
    ddp, token = dist.wrap_simple(echo := Echo(), [0]), object()
    assert (ddp.module, ddp.device_ids, ddp.process_group) == (echo, [0], world)
    for call in (ddp, ddp.forward, ddp.distributed_forward):
        assert call(token, None, key="text") == ((token, None), {"key": "text"})
    assert list(ddp.named_parameters()) == [("module.weight", echo.weight)]
    assert list(ddp.parameters()) == [echo.weight]
    assert ddp.eval() is ddp and echo.mode is ddp.training is False
    assert ddp.train() is ddp and echo.mode is ddp.training is True
    assert repr(ddp).startswith("DistributedDataParallel(Echo, device_ids=[0]")
    with pytest.raises(KeyError), ddp.no_sync():
        raise KeyError
    assert ddp.require_backward_grad_sync


def test_no_sync_puts_back_the_setting_that_it_found(world):
    ddp = DDP(1.0)
    with ddp.no_sync():
        with ddp.no_sync():
            ddp.sync_gradients(1.0)
        assert ddp.sync_gradients(2.0) == 2
    assert ddp.sync_gradients(4.0) == 7


def test_what_has_accumulated_is_not_left_out_of_the_next_average(world):
    ddp = DDP({"a": 1.0, "b": 1.0})
    with ddp.no_sync():
        ddp.sync_gradients({"a": 1.0, "b": 2.0})
    with pytest.raises(ValueError, match=r"lack grads\['b'\].*zero_grad"):
        ddp.sync_gradients({"a": 4.0})
    assert ddp.sync_gradients({"a": 4.0, "b": 8.0}) == {"a": 5, "b": 10}


def test_a_subclass_keeps_its_methods(world):
    class Counting(DDP):
        def __init__(self, module, start):
            super().__init__(module)
            self.count = start

        def forward(self, x):
            return self.count, super().forward(x)

    assert isinstance(ddp := Counting(Echo(), 5), Counting) and ddp(1) == (5, ((1,), {}))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: DDP(Echo(), None, None, False), TypeError, "positional"),
        (lambda: DDP(Echo(), bucket_cap_mb=0), ValueError, "above zero"),
        (lambda: DDP(Echo(), bucket_cap_mb="25"), TypeError, "number of MiB"),
        (lambda: DDP(Echo(), process_group="gloo"), TypeError, "process groups"),
        (lambda: DDP(jnp.ones(1), [99]), ValueError, r"jax\.local_devices"),
        (lambda: DDP(jnp.ones(1), [0, 0]), ValueError, "twice"),
        (lambda: DDP(jnp.ones(1), None, -1), ValueError, "output_device"),
        (lambda: DDP("model"), TypeError, "no parameters in a str"),
        (lambda: DDP(flax.linen.Dense(1)), TypeError, "its variables"),
        (lambda: DDP(SimpleNamespace(parameters=lambda: [np.ones(1)])), TypeError, "`.grad`"),
        (lambda: DDP(SimpleNamespace(parameters=list)), ValueError, "no parameter"),
        (lambda: DDP(Echo()).train("eval"), ValueError, "True or False"),
        (lambda: DDP(Echo()).sync_gradients([1.0]), TypeError, r"sync_gradients\(\)"),
        (lambda: DDP(Echo()).value_and_grad(sum), TypeError, "for JAX models"),
        (lambda: DDP(jnp.ones(1)).sync_gradients(), TypeError, r"sync_gradients\(grads\)"),
        (lambda: DDP({"w": jnp.ones(1)})(1), TypeError, "cannot be called"),
        (lambda: DDP([1.0, 2.0]).value_and_grad(sum)(jnp.ones(1)), TypeError, "first argument"),
        (lambda: jax.jit(DDP(1.0).sync_gradients)(1.0), TypeError, "outside jit"),
    ],
)
def test_misuse_names_the_fix(world, call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("rows", [8, 7])
def test_each_device_works_on_a_part_of_the_batch(world, rows):
    devices, seen = jax.local_devices()[1:5], []

    def loss(w, x, scale):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return scale * jnp.mean(x @ w)

    ddp, x = DDP(jnp.ones(3), devices), np.arange(rows * 3.0, dtype="f").reshape(rows, 3)
    _, grad = ddp.value_and_grad(loss)(ddp, x, 2)
    np.testing.assert_allclose(grad, 2 * x.mean(0), rtol=1e-6)
    assert grad.devices() == set(devices) and seen[0].shard_shape((8, 3)) == (2, 3)


def test_forward_follows_the_devices_and_the_mode(world):
    first, second, third = jax.local_devices()[:3]
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout()])
    x = jnp.ones(2)
    assert DDP(model, [1]).eval()(x).devices() == {second}
    result = DDP(model, [first, second], 2).eval()(x)
    assert result.devices() == {third}
    np.testing.assert_allclose(result, model[0](x), rtol=1e-6)
    assert not DDP(model).eval().train().module[1].inference


def test_a_loss_is_traced_once_for_each_static_argument(world):
    traces = []

    def loss(w, x, power):
        traces.append(power)
        return (w * x) ** power

    ddp = DDP(3.0)
    grads = [ddp.value_and_grad(loss)(ddp, np.float32(1), power)[1] for power in (2, 2, 3, 2)]
    assert grads == [6, 6, 27, 6] and traces == [2, 3]


def test_static_arguments_that_are_equal_keep_their_types(world):
    ddp = DDP(3.0)
    step = ddp.value_and_grad(lambda w, x: (w, jnp.asarray(x)), has_aux=True)
    assert [step(ddp, x)[0][1].dtype for x in (1, 1.0, True)] == ["int32", "float32", "bool"]


@pytest.mark.parametrize("seed", range(5))
def test_any_accumulation_gives_the_sum(world, seed):
    random = np.random.default_rng(seed)
    shapes = [tuple(random.integers(0, 4, random.integers(0, 3))) for _ in range(5)]
    ddp = DDP([np.zeros(shape, "f") for shape in shapes], bucket_cap_mb=random.uniform(1e-6, 1e-4))
    grads, total = [np.zeros(shape, "f") for shape in shapes], [0] * len(shapes)
    for remaining in reversed(range(random.integers(1, 4))):
        for index, grad in enumerate(grads):
            grad[...] = random.integers(9, size=grad.shape)
            total[index] = total[index] + grad
        ddp.set_gradient_sync(not remaining)
        result = ddp.sync_gradients(grads)
    jax.tree.map(np.testing.assert_array_equal, result, total)
