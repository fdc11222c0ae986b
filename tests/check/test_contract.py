"""What `check` takes, returns and refuses, and what it says of results that prove nothing."""

import dataclasses
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import rsdist
from harness.processes import run
from rsdist import CheckError, check

X = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")
FOUR = {"i": 4}


def on_mesh(step, in_specs=P("i"), out_specs=P(), **options):  # noqa: B008
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return lambda mesh: jax.shard_map(step, mesh=mesh, **specs, **options)


def total(x):
    return rsdist.all_reduce(jnp.tanh(x).sum(0), "i")


def root_of_a_part(x):
    squares = (x**2).sum(0)
    return lax.psum(jnp.sqrt(squares), "i")


def failure(*args, mesh=FOUR, **options):
    with pytest.raises(CheckError) as caught:
        check(*args, mesh=mesh, **options)
    return caught.value


def test_the_table_has_a_row_for_each_leaf_and_mesh():
    two = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    build = on_mesh(lambda x: {"<b>": total(x)})
    table = check(build, X, mesh=[FOUR, two], reference=lambda x: {"<b>": jnp.tanh(x).sum(0)})
    assert [row.mesh for row in table] == ["i=4", "i=2", "reference"]
    assert all(row.leaf == "result['<b>']" and row.error <= row.tolerance < 1e-5 for row in table)
    assert repr(table).endswith("\nThe step equals one device.")
    assert "&lt;b&gt;" in table._repr_html_()


def test_the_error_quotes_the_line_and_names_the_fewest_axes():
    error = failure(on_mesh(root_of_a_part), X, mesh={"other": 2, "i": 2})
    line = root_of_a_part.__code__.co_firstlineno + 2
    assert (error.filename, error.lineno, error.axes) == (__file__, line, ("i",))
    assert f'test_contract.py:{line}    return lax.psum(jnp.sqrt(squares), "i")' in str(error)
    assert f'a partial sum over "i" (line {line - 1})' in str(error)
    assert 'Sum first: rsdist.all_reduce((x**2).sum(0), "i")' in str(error)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)
    assert isinstance(error, AssertionError)


def test_every_copy_of_a_replicated_result_counts():
    def only_on_rank_0(x):
        return total(x) * (lax.axis_index("i") == 0)

    error = failure(on_mesh(only_on_rank_0, check_vma=False), X)
    assert "copies of result differ" in str(error)
    assert error.lineno == only_on_rank_0.__code__.co_firstlineno + 1


def test_a_fault_that_one_device_shares_needs_the_reference():
    error = failure(on_mesh(total), X, reference=lambda x: x.sum(0))
    assert "from the reference" in str(error)
    assert (error.filename, error.lineno, error.axes) == (None, None, ())


def test_rtol_replaces_the_tolerance():
    build = on_mesh(lambda x: total(x) * (1 + 1e-4 * lax.axis_size("i")))
    assert "by 0.03%" in str(failure(build, X))
    assert check(build, X, mesh=FOUR, rtol=1e-3)[0].tolerance == 1e-3
    exact = on_mesh(lambda x: rsdist.all_reduce(x.sum(0), "i"))
    assert check(exact, np.round(8 * X), mesh=FOUR, rtol=0)[0].tolerance == 0


def test_a_step_that_cannot_be_traced_is_still_compared():
    def through_numpy(step):
        return lambda mesh: lambda x: np.asarray(jax.jit(on_mesh(step)(mesh))(x)).tolist()

    assert len(check(through_numpy(total), X, mesh=FOUR)) == 6
    error = failure(through_numpy(root_of_a_part), X)
    assert "No line can be told" in str(error)
    assert (error.filename, error.lineno, error.axes) == (None, None, ("i",))


def test_a_step_that_ignores_its_mesh_does_not_pass():
    wrong = jax.jit(on_mesh(root_of_a_part)(jax.sharding.Mesh(jax.devices()[:4], ("i",))))
    pmapped = jax.pmap(root_of_a_part, "i")
    for step in wrong, lambda x: pmapped(x.reshape(4, 2, 6)), lambda x: float(wrong(x)[0]), jnp.sin:
        with pytest.raises(ValueError, match="no result comes from the mesh"):
            check(lambda mesh: step, X, mesh=FOUR)  # noqa: B023
    for step in wrong, pmapped:
        with pytest.raises(TypeError, match="builds the step"):
            check(step, X, mesh=FOUR)


@pytest.mark.long
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("is_dict", [False, True])
def test_explicit_axes(is_sharded, is_dict):
    explicit = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(X, jax.NamedSharding(explicit, P("i"))) if is_sharded else X
    mesh, line = FOUR if is_dict else explicit, root_of_a_part.__code__.co_firstlineno + 2

    def resharding(mesh):
        step = on_mesh(root_of_a_part)(mesh)
        return lambda x: step(jax.reshard(x, jax.NamedSharding(mesh, P("i"))))

    assert check(on_mesh(total), x, mesh=mesh)
    assert failure(on_mesh(root_of_a_part), x, mesh=mesh).lineno == line
    assert failure(resharding, x, mesh=mesh).lineno == line
    if is_sharded:
        assert check(lambda _: lambda x: jnp.tanh(x).sum(0), x, mesh=mesh)


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "note"),
    [
        (lambda x: 0 * total(x), "all zeros"),
        (lambda x: jnp.sqrt(-1 - total(x) ** 2), "NaN"),
        (lambda x: lax.pmean(jax.nn.softmax(x).sum(1).mean(), "i"), "the same for other"),
        (lambda x: lax.psum((x - lax.pmean(x.mean(0), "i")).sum(0), "i"), "would drown"),
        (lambda x: rsdist.all_gather(x + 1e-9 * total(x), "i", tiled=True), "of an argument"),
    ],
)
def test_a_result_that_can_show_no_fault_does_not_pass(step, note):
    error = failure(on_mesh(step), X)
    assert note in str(error) and error.lineno is None


def test_such_a_result_beside_others_has_a_note():
    with pytest.warns(UserWarning, match=r"1 of 2 leaves can show no fault: result\[1\]"):
        table = check(on_mesh(lambda x: (total(x), 0 * total(x))), X, mesh=FOUR)
    assert [row.note for row in table] == ["", "all zeros"] and "proves nothing" in repr(table)


@pytest.mark.long
@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: jnp.where(x > 0, x * lax.axis_size("i"), -1e30),
        lambda x: jnp.where((x > 1) & (lax.axis_index("i") == 3), jnp.nan, x + 1),
        lambda x: x.argsort(0),
        lambda x: x.sum(0),
    ],
    ids=["beside a mask", "NaN", "integers", "shape"],
)
def test_differences_that_a_norm_could_hide(wrong):
    assert failure(on_mesh(wrong, out_specs=P("i")), X).axes == ("i",)


def test_arguments_survive_donation():
    x = jnp.asarray(X)
    build = on_mesh(lambda x: x * total(x), out_specs=P("i"))
    check(lambda mesh: jax.jit(build(mesh), donate_argnums=0), x, mesh=FOUR)
    np.testing.assert_array_equal(x, X)


def test_a_model_that_is_too_large_is_refused_before_it_runs():
    with pytest.raises(ValueError, match=r"4,096\.0 GiB.*Shrink"):
        check(on_mesh(total), np.broadcast_to(np.float32(1), (2**20, 2**20)), mesh=FOUR)
    with pytest.raises(ValueError, match="Shrink"):
        check(on_mesh(lambda x: total(x @ x.T)), np.ones((2**18, 1)), mesh=FOUR)


@dataclasses.dataclass
class Hidden:
    x: jax.Array


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mesh": {"i": 1}}, "nothing to compare"),
        ({"mesh": []}, "nothing to compare"),
        ({"mesh": {"i": 0}}, "sizes from 1"),
        ({"mesh": {"i": 10**6}}, "256 devices"),
        ({"mesh": 4}, "a Mesh or a dict"),
        ({"mesh": FOUR, "rtol": -1}, "at least 0"),
        ({"mesh": FOUR, "reference": Hidden}, "Hidden"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        check(on_mesh(total), X, **options)


@pytest.mark.long
def test_only_programs_for_one_device_reach_the_compilation_cache(tmp_path):
    script = """if True:
        from tests.check.test_contract import X, failure, on_mesh, root_of_a_part
        assert failure(on_mesh(root_of_a_part), X).lineno
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    run(sys.executable, "-c", script, **cache)
    # The step, and the program that records its values.
    assert [len([*tmp_path.glob(f"jit_{name}*-cache")]) for name in ("_flat", "_lambda")] == [1, 1]


@pytest.mark.long
def test_a_dict_changes_nothing_in_a_process_with_one_device():
    script = """if True:
        import os, jax, rsdist
        table, key = jax.numpy.arange(6.0), jax.random.key(0)
        state = lambda: (jax.devices(), dict(jax.config.values), dict(os.environ))
        before = state()
        step = lambda x, key: jax.lax.psum(x.sum(0) * table + 0, "i") + jax.random.normal(key)
        specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": jax.P()}
        build = lambda mesh: jax.shard_map(step, mesh=mesh, **specs)
        print(rsdist.check(build, table + table[:, None], key, mesh={"i": 6}))
        assert state() == before and len(jax.devices()) == 1 and (table + 1).device == before[0][0]
    """
    assert "equals one device" in run(sys.executable, "-c", script).stdout


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_a_step_that_cannot_be_traced_gets_the_tolerance_of_its_rounding(dtype):
    def build(mesh):
        total = on_mesh(lambda x: lax.psum(x.sum(0), "i"))(mesh)
        return lambda x: np.asarray(total(x))

    # Rows that nearly cancel leave a sum that rounding moves far more than its own last bit.
    x = np.concatenate([1000 * X, X / 3 - 1000 * X]).astype(dtype)
    (row,) = check(build, x, mesh=FOUR)
    assert 1e-5 < row.error < row.tolerance < 0.1
