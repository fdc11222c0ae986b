"""Every optimizer and wrapper that Optax ships gives the plain result, or rsdist's refusal."""

import functools
import inspect

import jax
import numpy as np
import optax
import pytest

import rsdist
import rsdist.optax
from tests.training.maps import assert_on_every_rank, mapped, quick_jit
from tests.training.model import normal

PARAMS = {"w": normal(0, 3, 5), "b": normal(1, 5)}
GRADS = {"w": normal(2, 2, 3, 3, 5), "b": normal(3, 2, 3, 5)}  # ranks, then steps
EXTRA = {"value": 0.5}
REFUSAL = r"^(optax\.\w+ around )?rsdist\.optax\."
WRAPPERS = {
    "chain": lambda inner: optax.chain(inner, optax.scale(0.5)),
    "named_chain": lambda inner: optax.named_chain(("only", inner)),
    "masked": lambda inner: optax.masked(inner, {"w": True, "b": True}),
    "partition": lambda inner: optax.partition({0: inner, 1: inner}, {"w": 0, "b": 1}),
    "flatten": optax.flatten,
    "MultiSteps": lambda inner: optax.MultiSteps(inner, 2),
    "skip_not_finite": lambda inner: optax.MultiSteps(inner, 2, True, optax.skip_not_finite),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 2),
    "conditionally_mask": lambda inner: optax.conditionally_mask(inner, lambda step: step != 1),
    "conditionally_transform": lambda x: optax.conditionally_transform(x, lambda step: step != 1),
    "inject_hyperparams": lambda inner: optax.inject_hyperparams(lambda rate: inner)(rate=0.1),
    "schedule_free": lambda inner: optax.contrib.schedule_free(inner, 0.1),
    "mechanize": optax.contrib.mechanize,
    "split_real_and_imaginary": optax.contrib.split_real_and_imaginary,
    "reduce_on_plateau": lambda inner: optax.chain(inner, optax.contrib.reduce_on_plateau()),
}


def optimizers():
    """Whatever makes a transformation from a learning rate alone, or from nothing."""
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            if not inspect.isfunction(make) or name in ("chain", "named_chain"):
                continue
            signature = inspect.signature(make)
            needed = {p.name for p in signature.parameters.values() if p.default is p.empty}
            returns = "GradientTransformation" in str(signature.return_annotation)
            if returns and needed <= {"learning_rate"}:
                rate = {"learning_rate": 0.1} if "learning_rate" in signature.parameters else {}
                yield pytest.param(functools.partial(make, **rate), id=name)


def train(optimizer, params, grads, state=None):
    state = optimizer.init(params) if state is None else state
    for step in range(3):
        own = jax.tree.map(lambda leaf, step=step: leaf[step], grads)
        updates, state = optimizer.update(own, state, params, **EXTRA)
        params = optax.apply_updates(params, updates)
    return params


def with_extra_arguments(optimizer):
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer
    return optax.with_extra_args_support(optimizer)


def check(ours, plain, mode, outside=False):
    """Whether `ours` ran, and then it equals `plain`."""
    ours, plain = map(with_extra_arguments, (ours, plain))
    try:
        state = ours.init(PARAMS) if outside else None
        got = mapped(mode, lambda params, grads: train(ours, params, grads, state))(PARAMS, GRADS)
    except ValueError as error:
        pytest.ExceptionInfo.from_exception(error).match(REFUSAL)
        return False
    mean = jax.tree.map(lambda leaf: leaf.mean(0), GRADS)
    assert_on_every_rank(got, quick_jit(lambda: train(plain, PARAMS, mean))(), 1e-4, 1e-5)
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Specifying a key")
@pytest.mark.parametrize("make", list(optimizers()))
def test_every_optimizer(make):
    try:
        plain = with_extra_arguments(make())
        jax.eval_shape(lambda: train(plain, PARAMS, jax.tree.map(lambda x: x[0], GRADS)))
    except (TypeError, ValueError) as error:
        pytest.skip(f"it needs more than gradients and a loss: {error}")
    check(rsdist.optax.sharded(plain, "i"), plain, "checked")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["inside", "around", "around, made outside the map"])
@pytest.mark.parametrize("mode", ["pmap", "checked"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_every_wrapper(name, mode, where):
    wrap, adam = WRAPPERS[name], optax.adam(0.1)
    if where == "inside":
        check(rsdist.optax.sharded(wrap(adam), "i"), wrap(adam), mode)
    else:
        check(wrap(rsdist.optax.sharded(adam, "i")), wrap(adam), mode, outside=where != "around")


@pytest.mark.parametrize("name", ["apply_if_finite", "skip_not_finite"])
def test_a_wrapper_that_lets_ranks_decide_alone_is_refused(name):
    def trace(optimizer):
        mapped("simulate", functools.partial(train, optimizer)).trace(PARAMS, GRADS)

    wrap, sgd = WRAPPERS[name], optax.sgd(0.1)
    for optimizer in wrap(rsdist.optax.sharded(sgd, "i")), rsdist.optax.sharded(wrap(sgd), "i"):
        with pytest.raises(ValueError, match="skip_nonfinite=True"):
            trace(optimizer)
    with pytest.raises(ValueError, match=r"decide alone.*Put that wrapper inside"):
        trace(wrap(rsdist.optax.synchronized(sgd, "i")))


def test_a_wrapper_that_keeps_the_states_structure_needs_it_made_inside_the_map():
    wrap, sgd = WRAPPERS["MultiSteps"], optax.sgd(0.1, momentum=0.9)
    optimizer = wrap(rsdist.optax.sharded(sgd, "i"))
    assert check(optimizer, wrap(sgd), "pmap")
    state = jax.tree.map(np.asarray, optimizer.init(PARAMS))
    with pytest.raises(ValueError, match=r"optax.MultiSteps cannot.*inside the map"):
        mapped("pmap", functools.partial(train, optimizer, state=state))(PARAMS, GRADS)
