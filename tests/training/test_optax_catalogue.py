"""Every optimizer and wrapper that Optax ships gives the plain result, or rsdist's refusal."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import rsdist
import rsdist.optax
from tests.training.maps import QUICK_OPTIONS, assert_on_every_rank, grid, mapped, quick_jit
from tests.training.model import normal

PARAMS = {"w": normal(0, 3, 5), "b": normal(1, 5)}
GRADS = {"w": normal(2, 2, 3, 3, 5), "b": normal(3, 2, 3, 5)}  # ranks, then steps
EXTRA = {"value": 0.5}
ELEMENTWISE = {"sgd", "adam", "adamw", "lion", "rmsprop", "adagrad", "adabelief", "nadam"}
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


def optimizers(in_ci=()):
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
                marks = [pytest.mark.ci] if name in in_ci else []
                yield pytest.param(functools.partial(make, **rate), id=name, marks=marks)


def train(optimizer, params, grads, state=None):
    state = optimizer.init(params) if state is None else state
    for step in range(3):
        own = jax.tree.map(lambda leaf, step=step: leaf[step], grads)
        updates, state = optimizer.update(own, state, params, **EXTRA)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    "wrap",
    [
        rsdist.optax.synchronized,
        rsdist.optax.sharded,
        rsdist.optax.powersgd,
        lambda inner, name: rsdist.optax.diloco(inner, optax.sgd(1.0), name, sync_every=2),
    ],
    ids=["synchronized", "sharded", "powersgd", "diloco"],
)
def test_extra_arguments_reach_the_optimizer_inside(wrap):
    def update(grads, state, params=None, *, rate=0.0):
        return jax.tree.map(lambda grad: -rate * grad, grads), state

    optimizer = wrap(optax.GradientTransformationExtraArgs(optax.identity().init, update), "i")

    def step(params, grads):
        return optimizer.update(grads, optimizer.init(params), params, rate=3.0)[0]

    updates = mapped("simulate", step)(jnp.zeros(2), jnp.ones((2, 2)))
    assert_on_every_rank(updates, np.full(2, -3.0))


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


def test_lookahead_is_refused_inside_sharded_and_works_where_the_error_says():
    params, sgd = optax.LookaheadParams.init_synced(PARAMS), optax.sgd(0.1)
    plain = optax.lookahead(sgd, 2, 0.5)
    with pytest.raises(ValueError, match=r"lookahead.*synchronized"):
        rsdist.optax.sharded(plain, "i").init(params)
    mean = jax.tree.map(lambda leaf: leaf.mean(0), GRADS)
    expected = quick_jit(lambda: train(with_extra_arguments(plain), params, mean))()
    around = optax.lookahead(rsdist.optax.sharded(sgd, "i"), 2, 0.5)
    for ours in (rsdist.optax.synchronized(plain, "i"), with_extra_arguments(around)):
        assert_on_every_rank(
            mapped("simulate", functools.partial(train, ours))(params, GRADS), expected
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Specifying a key")
@pytest.mark.parametrize("make", list(optimizers(in_ci=("muon", "lamb", "adafactor", "adamw"))))
def test_the_manuals_sharded_step_with_every_optimizer_and_a_frozen_leaf(make, request):
    params = {"up": normal(0, 128, 256) / 11, "down": normal(1, 256, 128) / 16, "b": normal(2, 256)}
    params["frozen"], x, mesh = normal(3, 128, 128) / 11, normal(4, 256, 128), grid(4, 1)
    labels = dict.fromkeys(params, "trained") | {"frozen": "frozen"}
    optimizer = optax.partition({"trained": make(), "frozen": optax.set_to_zero()}, labels)

    def loss(params, x):
        hidden = jnp.tanh(x @ params["frozen"] @ params["up"] + params["b"])
        return ((hidden @ params["down"] - x) ** 2).mean()

    def step(gradient, state, x):
        updates, opt_state = optimizer.update(gradient(state[0], x)[1], state[1], state[0], **EXTRA)
        return optax.apply_updates(state[0], updates), opt_state

    try:
        start = params, optimizer.init(params)
        alone = quick_jit(functools.partial(step, jax.value_and_grad(loss)))
        expected = alone(alone(start, x), x)[0]
    except (TypeError, ValueError) as error:
        pytest.skip(f"it needs more than gradients and a loss: {error}")
    specs = rsdist.shard_specs(start, mesh, "data", min_bytes=0)
    of_shards = lambda shards, x: loss(rsdist.unshard(shards, specs[0], "data"), x)  # noqa: E731
    gradient = rsdist.value_and_grad(of_shards, "data", sharded=specs[0])
    gradient = jax.shard_map(
        gradient, mesh=mesh, in_specs=(specs[0], P("data")), out_specs=(P(), specs[0])
    )
    state, batch = rsdist.shard((start, x), (specs, P("data")), mesh)
    layout = jax.tree.map(lambda leaf: leaf.sharding, state)
    ours = jax.jit(
        functools.partial(step, gradient), out_shardings=layout, compiler_options=QUICK_OPTIONS
    )
    got = rsdist.to_host(ours(ours(state, batch), batch)[0])
    assert (got["frozen"] == params["frozen"]).all()
    # GaLore's SVD magnifies rounding, which another order of the samples shows on one device too.
    reordered = alone(alone(start, x[::-1]), x[::-1])[0]
    for name, want in expected.items():
        error, moved, noise = (
            np.linalg.norm(each[name] - want) for each in (got, params, reordered)
        )
        assert error <= 2e-3 * moved + 5 * noise and noise <= 0.05 * moved, name
    if request.node.callspec.id in ELEMENTWISE:
        sent = rsdist.explain(gradient, state[0], batch).total_bytes
        assert rsdist.explain(ours, state, batch).total_bytes <= sent
