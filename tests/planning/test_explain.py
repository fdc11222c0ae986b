import dataclasses
import functools
import inspect
import pickle
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import P, lax

import rsdist
from rsdist.table import size_text
from rsdist.viz import Collective, Explanation, explain

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def facts(rows):
    return sorted((row.operation, row.dtype, row.group_size, row.bytes) for row in rows)


def grid():
    return jax.sharding.Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("a", "b"))


def on_grid(fn):
    return jax.shard_map(fn, mesh=grid(), in_specs=P(), out_specs=P(), check_vma=False)


def total(x):
    return rsdist.all_reduce(x, "b")


@pytest.mark.parametrize(
    "call",
    [
        lambda: explain(jax.pmap(total, "b"), X),
        lambda: explain(jax.pmap(total, "b"), x=X),
        lambda: explain(
            jax.pmap(lambda x, n: total(x) * n, "b", static_broadcasted_argnums=1), X, 2
        ),
        lambda: explain(lambda x: jax.pmap(total, "b")(x), X),
        lambda: explain(on_grid(total), X[0]),
        lambda: explain(functools.partial(on_grid(total), X[0])),
        lambda: explain(jax.jit(on_grid(total)), jax.ShapeDtypeStruct((8,), np.float32)),
        lambda: explain(jax.jit(lambda step: on_grid(total)(X[0]), static_argnums=0), step="s"),
        lambda: explain(jax.jit(on_grid(total)).lower(X[0])),
        lambda: explain(jax.pmap(total, "b").lower(X).compile()),
        lambda: explain(pytest.importorskip("equinox").filter_jit(on_grid(total)), X[0]),
    ],
)
def test_every_kind_of_step(call):
    assert facts(call()) == [("all_reduce", "float32", 4, 32)]


def test_operations_dtypes_groups_and_bytes():
    def step(x):
        return (
            rsdist.all_reduce(x.astype(int), ("a", "b")),
            rsdist.all_reduce(x[0, :3], "a"),
            rsdist.all_gather(x.astype(jnp.int8), "a"),
            lax.all_gather(x[0], "b", axis_index_groups=[[0, 3], [1, 2]]),
            rsdist.reduce_scatter(x, "b"),
            rsdist.all_to_all(x, "b"),
            rsdist.shift(x[0], "b"),
            rsdist.permute(x[:2], "b", pairs=[(0, 3)]),
        )

    assert facts(explain(on_grid(step), X)) == [
        ("all_gather", "float32", 2, 32),
        ("all_gather", "int8", 2, 32),
        ("all_reduce", "float32", 2, 12),
        ("all_reduce", "int32", 8, 128),
        ("all_to_all", "float32", 4, 128),
        ("permute", "float32", 2, 64),
        ("permute", "float32", 4, 32),
        ("reduce_scatter", "float32", 4, 128),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_bytes_of_a_tree_add_up_however_it_is_joined(seed):
    rng = np.random.default_rng(seed)
    tree = [np.ones(rng.integers(1, 6, rng.integers(3)), "fi"[rng.integers(2)]) for _ in range(20)]
    rows = explain(on_grid(lambda tree: lax.psum(tree, "b")), tree)
    assert len(rows) < len(tree)
    assert rows.total_bytes == sum(leaf.nbytes for leaf in tree)


def test_collectives_that_the_compiler_adds():
    split, whole = (jax.NamedSharding(grid(), spec) for spec in (P("b"), P()))
    step = jax.jit(lambda x, y: (x.sum(0), y), in_shardings=split, out_shardings=whole)
    assert facts(explain(step, X, X[:, :3])) == [
        ("all_gather", "float32", 4, 12),
        ("all_reduce", "float32", 4, 32),
    ]


def test_each_collective_names_its_mesh_axes():
    def step(x):
        return (
            rsdist.all_reduce(x[0, :1], ("b", "a")),
            rsdist.all_gather(x[0, :2], "a"),
            rsdist.shift(x[0, :3], "b"),
            lax.all_gather(x[0, :4], "b", axis_index_groups=[[0, 3], [1, 2]]),
        )

    shuffled = jax.sharding.Mesh(grid().devices[::-1, [2, 0, 3, 1]], ("a", "b"))
    rows = explain(jax.shard_map(step, mesh=shuffled, in_specs=P(), out_specs=P(("a", "b"))), X)
    assert {row.bytes: row.axes for row in rows} == {
        4: ("a", "b"),
        8: ("a",),
        12: ("b",),
        16: ("b",),
    }
    for axis in "ab":
        split = jax.device_put(X, jax.NamedSharding(grid(), P(axis)))
        assert [row.axes for row in explain(lambda x: x.sum(0), split)] == [(axis,)]


def test_on_a_mesh_with_explicit_axes_shapes_need_shardings_and_the_error_says_how():
    mesh, shape = jax.make_mesh((2, 4), ("a", "b")), jax.ShapeDtypeStruct(X.shape, X.dtype)
    step = jax.shard_map(total, mesh=mesh, in_specs=P("b"), out_specs=P())
    (row,) = explain(step, rsdist.shard(shape, P("b"), mesh))
    assert (row.axes, row.bytes) == (("b",), 32)
    with pytest.raises(ValueError, match=r"rsdist\.shard\(args, in_specs, mesh\)"):
        explain(step, shape)


def test_loops_and_branches():
    def repeat(times, fn, x):
        return lax.scan(lambda x, _: (fn(x), None), x, length=times)[0]

    def sometimes(x):
        return lax.cond(x[0] > 0, total, jnp.sin, x)

    def step(x):
        return (
            repeat(3, lambda x: repeat(5, total, x), x[:2]),
            lax.while_loop(lambda x: total(x[0]) < 9, total, x[:3]),
            repeat(7, sometimes, x[:4]),
            lax.switch(x[0].astype(int), [jnp.cos, total, lambda x: total(x * x)], x[:5]),
        )

    rows = explain(on_grid(step), X[0])
    assert sorted((row.bytes, row.times, row.inside) for row in rows) == [
        (4, None, ("loop",)),
        (8, 15, ("loop", "loop")),
        (12, None, ("loop",)),
        (16, 7, ("loop", "branch")),
        (20, 1, ("branch",)),
        (20, 1, ("branch",)),
    ]
    assert rows.total_bytes == 4 + 120 + 12 + 112 + 40
    assert "288 B a step, and its link carries 432 B, counting every branch, with" in repr(rows)


def test_the_step_is_not_run():
    calls = []
    donated = jax.pmap(lambda x: x, "b")(X)

    def step(x):
        jax.debug.callback(calls.append, x)
        return total(x)

    assert len(explain(jax.pmap(step, "b", donate_argnums=0), donated)) == 1
    jax.effects_barrier()
    assert not calls and not donated.is_deleted()


def test_the_table_in_a_terminal():
    def größe(x):
        return rsdist.all_reduce(x, "b", op="mean")

    line = inspect.getsourcelines(größe)[1] + 1
    table = explain(jax.pmap(größe, "b"), np.ones((4, 1000)))
    assert str(table).splitlines() == [
        "operation   axes  ranks      bytes  link bytes  times  source",
        "----------  ----  -----  ---------  ----------  -----  ---------",
        f"all_reduce  b         4  3.906 KiB   5.859 KiB      1  größe:{line}",
        "In all rows: dtype = float32, machines = 1, transport = XLA.",
        "1 collective. Each rank puts in 3.906 KiB a step, and its link carries 5.859 KiB.",
        f"A device needs {size_text(table.memory_bytes)} of memory.",
    ]


def test_equal_rows_print_as_one_and_a_column_shows_where_rows_differ():
    row = Collective("permute", "int8", 2, 3 * 2**30, 3, ("loop",), "f:1", seconds=1)
    row = dataclasses.replace(row, waiting_seconds=1)
    changes = [
        {"dtype": "int32", "times": None},
        {"times": 1, "inside": (), "waiting_seconds": 0},
        {"inside": ("loop", "branch"), "machines": 2},
    ]
    table = Explanation([row, *(dataclasses.replace(row, **each) for each in changes)])
    assert [" ".join(line.split()) for line in str(table).splitlines()[2:6]] == [
        "permute int8 2 1 3 GiB 4 f:1 1.00 s 750.0 ms",
        "permute int32 2 1 3 GiB ? f:1 1.00 s 1.00 s",
        "permute int8 2 2 3 GiB ≤3 f:1 1.00 s 1.00 s",
        "In all rows: transport = XLA.",
    ]


def test_a_row_tells_its_pass_and_the_users_line_that_calls_a_library():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            return total(jnp.sin(linen.Dense(8, use_bias=False, name="up")(x)))

    def loss(stack, x):
        def layer(x, weight):
            return Block().apply({"params": {"up": {"kernel": weight}}}, x), None

        return rsdist.scan_layers(layer, x, stack, spec, "a")[0].var()

    def step(stack, x):
        gradient = jax.shard_map(jax.grad(loss), mesh=grid(), in_specs=specs, out_specs=spec)
        return optax.tree.norm(gradient(stack, x))

    def line(function, offset):
        return f"{function.__name__}:{inspect.getsourcelines(function)[1] + offset}"

    spec, _ = specs = P(None, "a", "b"), P("a")
    table = explain(step, np.ones((3, 8, 32), np.float32), X)
    outside = {row.source for row in table if not row.phase}
    assert outside == {line(step, 2)}
    assert {(row.operation, row.phase, row.source) for row in table if row.inside} == {
        ("all_gather", "forward", line(loss, 4)),
        ("all_reduce", "forward", line(total, 1)),
        ("all_gather", "backward", line(loss, 4)),
        ("all_reduce", "backward", "Block." + line(Block.__call__, 2)),
        ("reduce_scatter", "backward", line(loss, 4)),
    }
    assert "backward" in repr(table) and max(map(len, repr(table).splitlines())) <= 100


def test_a_step_that_is_all_in_a_library_has_the_librarys_lines():
    (row,) = explain(optax.tree.sum, rsdist.shard(X, P("b"), grid()))
    assert row.source.startswith("tree_sum:")


def test_link_bytes_follow_the_factors_of_nccl_tests():
    def step(x):
        moves = rsdist.all_gather(x, "b"), rsdist.all_to_all(x, "b"), rsdist.shift(x, "b")
        return rsdist.all_reduce(x, "b"), rsdist.reduce_scatter(x, "b"), moves

    rows = explain(on_grid(step), X)
    assert {row.operation: row.link_bytes / X.nbytes for row in rows} == {
        "all_reduce": 2 * 3 / 4,
        "all_gather": 3,
        "reduce_scatter": 3 / 4,
        "all_to_all": 3 / 4,
        "permute": 1,
    }
    assert rows.link_bytes == 7 * X.nbytes
    assert {(row.machines, row.overlapped) for row in rows} == {(1, None)}


def test_memory_counts_a_donated_argument_once_and_survives_a_pickle():
    x = np.ones(1000, np.float32)
    tables = [explain(jax.jit(jnp.sin, donate_argnums=donated), x) for donated in ((), 0)]
    assert [pickle.loads(pickle.dumps(table)).memory_bytes for table in tables] == [8000, 4000]


def test_memory_counts_what_the_step_closes_over_and_the_donations_of_a_partial():
    x = np.ones(1000, np.float32)
    weights = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
    table = explain(lambda x: weights @ x, x)
    assert 4_008_000 <= table.memory_bytes < 4_100_000 and table.largest[0].shape == weights.shape
    step = jax.jit(lambda scale, x: scale * x, donate_argnums=1)
    assert explain(functools.partial(step, 2.0), x).memory_bytes == 4004


def test_on_cpus_there_are_no_times_and_rows_compare_by_all_their_fields():
    table = explain(on_grid(lambda x: rsdist.all_gather(x, "b")), X.astype(jnp.bfloat16))
    (row,) = table
    assert table.seconds is table.waiting_seconds is row.seconds is row.waiting_seconds is None
    assert (row.dtype, table.network_bytes, table.unknown) == ("bfloat16", 0, ())
    assert row != dataclasses.replace(row, machines=2)


def test_tables_that_an_earlier_release_pickled():
    table, stats = pickle.loads((Path(__file__).parent / "stored/tables_1.pickle").read_bytes())
    assert facts(table) == [("all_reduce", "float32", 4, 32)] and table.memory_bytes == 64
    assert "1 collective" in repr(table) and stats[0].calls == 3


def test_names_stay_text():
    def step(x):
        with jax.named_scope('", body=%main, replica_groups={{0}} all-gather(%x)'):
            return rsdist.all_reduce(x, "b")

    name = '<b class="x">&amp;'
    step.__code__ = step.__code__.replace(co_name=name, co_qualname=name)
    page = ElementTree.fromstring(f"<div>{explain(jax.pmap(step, 'b'), X)._repr_html_()}</div>")
    *cells, source = (cell.text for cell in page.iter("td"))
    assert cells == ["all_reduce", "b", "4", "32 B", "48 B", "1"]
    assert source.startswith(f"{name}:")


def test_a_step_without_collectives_says_so():
    rows = explain(rsdist.simulate(total, "b"), X)
    assert rows == () and rows.total_bytes == 0
    assert "No collectives" in repr(rows) and "No collectives" in rows._repr_html_()


def test_misuse():
    with pytest.raises(TypeError, match=r"not explain\(step\(\*args\)\)"):
        explain(X)
    with pytest.raises(TypeError, match="already has its arguments"):
        explain(jax.jit(jnp.sin).lower(X), X)
    with pytest.raises(ValueError, match=r"jax\.pmap"):
        explain(total, X)


@pytest.mark.parametrize(
    ("kind", "counts", "error", "message"),
    [
        ("V100", {}, ValueError, "Use one of .'A100', .*'H100'"),
        ("H100", {"machines": 0}, ValueError, "at least 1"),
        ("H100", {"machines": 10**9}, ValueError, "at most 65,536"),
        ("H100", {"network_gbit": "400"}, ValueError, "Pass a positive number"),
        ("H100", {"per_machine": 2.5}, TypeError, "not an integer"),
    ],
)
def test_misuse_of_compile_only_devices(kind, counts, error, message):
    with pytest.raises(error, match=message):
        rsdist.compile_only_devices(kind, **counts)
