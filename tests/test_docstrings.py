"""Runs the examples in the docstrings of the pure functions."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import rsdist
import rsdist.optax
from rsdist import collectives, training

FUNCTIONS = [
    function
    for module in (collectives, training, rsdist.optax)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name)) and ">>>" in function.__doc__
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_the_example_prints_what_it_shows(function):
    names = {"jax": jax, "jnp": jnp, "optax": optax, "rsdist": rsdist}
    (example,) = doctest.DocTestFinder().find(function, globs=names)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
