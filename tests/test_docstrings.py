"""The public docstrings name every argument, and their examples print what they show."""

import doctest
import inspect
import re
from importlib import import_module

import jax
import jax.numpy as jnp
import optax
import pytest

import rsdist
import rsdist.compat as dist
from tests.worlds import launch

PURE = [rsdist, rsdist.arrays, rsdist.elastic, rsdist.optax, rsdist.viz]
NAMES = {"jax": jax, "jnp": jnp, "optax": optax, "rsdist": rsdist, "dist": dist}
# These replace JAX's backends or start processes, so they get a process of their own.
STATEFUL = {"initialize", "shutdown", "run", "spawn"}


def public(*modules):
    things = (getattr(module, name) for module in modules for name in module.__all__)
    return [*dict.fromkeys(x for x in things if inspect.isfunction(x) or inspect.isclass(x))]


def with_its_models(function):
    """Its docstring, and that of the function which it refers to for its other arguments."""
    text = inspect.getdoc(function)
    if found := re.search(r"arguments\b[\w, ]* are as in `([\w.]+)`", text):
        package, _, name = found[1].rpartition(".")
        own = function.__module__.rpartition(".")[0]
        text += with_its_models(getattr(import_module(package or own), name))
    return text


def run_example(thing, compare=True):
    example = doctest.DocTestParser().get_doctest(thing.__doc__, dict(NAMES), thing.__name__, "", 0)
    assert example.examples, f"{thing.__name__} has no example"
    runner, report = doctest.DocTestRunner(verbose=False), []
    if not compare:
        runner.report_failure = lambda *_: None
    runner.run(example, out=report.append)
    assert not report, "".join(report)


def test_every_argument_and_result_is_described():
    everything = public(*PURE, dist)
    methods = [
        method
        for owner in filter(inspect.isclass, everything)
        for name, method in inspect.getmembers(owner, inspect.isfunction)
        if name[0] != "_" and method.__module__.startswith("rsdist")
    ]
    functions = [*filter(inspect.isfunction, everything), *methods]
    assert len(functions) > 200 and all(map(inspect.getdoc, [*everything, *methods]))
    for function in functions:
        text = with_its_models(function)
        if function.__module__.startswith(("rsdist.compat", "rsdist.stores")):
            # These state an argument once: for all functions, or at the one that others follow.
            model = {"init_distributed": "init_process_group"}.get(name := function.__name__, name)
            text += "".join(x.__doc__ for x in (dist, dist.Store, getattr(dist, model, dist)))
            text = text.replace(", ", ": ")
        names = set(inspect.signature(function).parameters) - {"self"}
        assert all(f"{name}: " in text for name in names), function.__qualname__


@pytest.mark.parametrize(
    "thing",
    [
        pytest.param(thing, marks=[pytest.mark.gpu_compiler] * ("compile_only" in thing.__name__))
        for thing in public(*PURE)
        if (inspect.isfunction(thing) or ">>>" in thing.__doc__) and thing.__name__ not in STATEFUL
    ],
    ids=lambda thing: thing.__name__,
)
def test_the_example_prints_what_it_shows(thing):
    run_example(thing)


def run_stateful_examples():
    for thing in public(*PURE):
        if thing.__name__ in STATEFUL:
            run_example(thing)


def test_the_examples_that_start_a_job():
    launch(1, run_stateful_examples)


def run_compat_examples():
    """They show what rank 0 prints."""
    dist.init_process_group("gloo", timeout=60)
    for thing in filter(inspect.isfunction, public(dist)):
        if thing.__module__.endswith(("collectives", "pickled", "point_to_point", "subgroups")):
            run_example(thing, compare=dist.is_master())


def test_the_examples_of_the_eager_collectives():
    launch(2, run_compat_examples)
