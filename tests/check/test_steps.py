"""Steps unlike the models. Each is right, or with `wrong` has a fault at its marked line."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import rsdist
from rsdist import CheckError, check


def normal(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape).astype("float32")


def mapped(step, in_specs, out_specs, **options):
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return lambda mesh: jax.jit(jax.shard_map(step, mesh=mesh, **specs, **options))


def nested_maps(wrong):
    def inner(x, w):
        y = x @ w
        y = lax.psum(jnp.tanh(y), "b") if wrong else jnp.tanh(lax.psum(y, "b"))  # wrong
        return y

    def outer(x, w):
        y = jax.shard_map(inner, in_specs=(P(None, "b"), P("b")), out_specs=P(), axis_names={"b"})
        return lax.pmean(y(x, w).mean(0), "a")

    build = mapped(outer, (P("a"), P()), P(), axis_names={"a"})
    return build, (normal(8, 6), normal(6, 5)), {"a": 2, "b": 2}


def explicit_axes(wrong):
    def scale(x):
        return x / (x.std(0) if wrong else jnp.sqrt(lax.pmean((x**2).mean(0), "i")))  # wrong

    def build(mesh):
        def loss(w, x):
            x = jax.sharding.reshard(x, NamedSharding(mesh, P("i")))
            y = jax.shard_map(scale, mesh=mesh, out_specs=P("i"))(x @ w)
            return lax.scan(lambda y, _: (jnp.sin(y), None), y, length=2)[0].sum()

        def step(*args):
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return jax.value_and_grad(loss)(*args)

        return jax.jit(step)

    mesh = Mesh(jax.devices()[:4], ("i",), (AxisType.Explicit,))
    return build, (normal(6, 5), normal(8, 6)), mesh


def a_loop_of_no_turns(wrong):
    def step(x):
        def hop(total, _):
            return own + rsdist.shift(total, "i"), None

        own = (x**2).sum(0)
        total, _ = lax.scan(hop, own, length=lax.axis_size("i") - 1)
        count = len(x) * (1 if wrong else lax.axis_size("i"))  # wrong
        return x / jnp.sqrt(total / count)

    return mapped(step, P("i"), P("i")), (normal(8, 6),), {"i": 4}


def the_compiler_splits(wrong):
    def build(mesh):
        def step(w, x):
            count = len(x) // (mesh.size if wrong else 1)  # wrong
            return jnp.tanh(x @ w).sum(0) / count

        shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P("i"))
        return jax.jit(step, in_shardings=shardings)

    return build, (normal(6, 5), normal(8, 6)), {"i": 4}


def adam_outside_the_map(wrong):
    def loss(w, x):
        local = (jnp.tanh(x @ w) ** 2).mean()
        return lax.psum(local, "i") if wrong else lax.pmean(local, "i")  # wrong

    def build(mesh):
        def step(w, state, x):
            grads = jax.grad(mapped(loss, (P(), P("i")), P())(mesh))(w, x)
            updates, state = optax.adam(1e-3).update(grads, state)
            return optax.apply_updates(w, updates), state

        return jax.jit(step, donate_argnums=(0, 1))

    w = normal(6, 5)
    return build, (w, optax.adam(1e-3).init(w), normal(8, 6)), {"i": 4}


def the_usual_recipe_of_pmap(wrong):
    def step(w, x):
        grads = jax.grad(lambda w: (jnp.tanh(x @ w) ** 2).mean())(w)
        return w - 0.1 * lax.pmean(grads, "i")  # wrong

    return mapped(step, (P(), P("i")), P(), check_vma=wrong), (normal(6, 5), normal(8, 6)), {"i": 4}


def heads_for_sequence(wrong):
    def step(x, w):
        x = lax.all_to_all(x, "i", 1, 0, tiled=True)
        y = jax.nn.dot_product_attention(x, x, x, is_causal=True)
        blocks = y.reshape(lax.axis_size("i"), -1, *y.shape[1:])
        y = lax.all_to_all(blocks, "i", 0, 2 if wrong else 1).reshape(-1, 48)  # wrong
        return jnp.tanh(y @ w)

    return mapped(step, (P("i"), P()), P("i")), (normal(16, 8, 6), normal(48, 5) / 7), {"i": 4}


def experts(wrong):
    def step(tokens, router, weights):
        gates = jax.nn.softmax(tokens @ router)
        chosen = jax.nn.one_hot(gates.argmax(1), 4)
        sent = jnp.einsum("te,td->etd", chosen, tokens)
        rows = lax.all_to_all(sent, "i", 0, 1, tiled=True)
        rows = jnp.tanh(jnp.einsum("etd,edo->eto", rows, weights))
        back = lax.all_to_all(rows, "i", 1, 0, tiled=True)
        y = jnp.einsum("te,eto->to", chosen * gates, back)
        load, share = chosen.mean(0), gates.mean(0)
        if not wrong:
            load, share = lax.pmean((load, share), "i")
        balance = load @ share  # wrong
        return lax.pmean((y**2).mean() + balance, "i")

    build = mapped(jax.value_and_grad(step, (1, 2)), (P("i"), P(), P("i")), (P(), (P(), P("i"))))
    return build, (normal(32, 6), normal(6, 4), normal(4, 6, 6)), {"i": 4}


def conjugate_gradients(wrong):
    def dot(a, b):
        return lax.psum(jnp.vdot(a, b), "i")

    def step(samples, force):
        mean = samples.mean(0) if wrong else lax.pmean(samples.mean(0), "i")  # wrong
        centred = samples - mean

        def apply(v):
            return lax.psum(centred.conj().T @ (centred @ v), "i") / 32 + 0.1 * v

        return jax.scipy.sparse.linalg.cg(apply, force, maxiter=50)[0], dot(centred, centred)

    samples = normal(32, 6) + 1j * normal(32, 7)[:, 1:]
    return mapped(step, (P("i"), P()), P(), check_vma=False), (samples, normal(6) + 0j), {"i": 4}


def a_branch_for_each_rank(wrong):
    def step(x):
        before = rsdist.shift(x[-1:], "i")

        def later(before):
            return jnp.concatenate([x[:1] if wrong else before, x[:-1]])  # wrong

        def first(before):
            return jnp.concatenate([0 * before, x[:-1]])

        return x * lax.cond(rsdist.rank("i") == 0, first, later, before)

    return mapped(step, P("i"), P("i")), (normal(16, 6),), {"i": 4}


def a_custom_derivative(wrong):
    @jax.custom_vjp
    def gather(w):
        return lax.all_gather(w, "i", tiled=True)

    def scatter(_, g):
        size = lax.axis_size("i")
        own = lax.dynamic_slice_in_dim(g, lax.axis_index("i") * 2, len(g) // size)  # wrong
        return (own if wrong else lax.psum_scatter(g, "i", tiled=True),)

    gather.defvjp(lambda w: (gather(w), None), scatter)

    def loss(w, x):
        whole = gather(w)  # wrong, where JAX gives the rule's operations this line
        return jnp.tanh(x @ whole).sum()

    return mapped(jax.grad(loss), P("i"), P("i")), (normal(8, 5), normal(12, 8)), {"i": 4}


def linen(wrong):
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(4, (3,), use_bias=False)(x)
            x = nn.BatchNorm(False, axis_name=None if wrong else "i")(x)  # wrong
            return nn.Dense(3)(nn.relu(x))

    def loss(params, stats, x):
        y, stats = Net().apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return lax.pmean((y**2).mean(), "i"), stats

    x = normal(8, 6, 2)
    start = jax.jit(Net().init)(jax.random.key(0), x)
    build = mapped(jax.grad(loss, has_aux=True), (P(), P(), P("i")), P(), check_vma=not wrong)
    return build, (start["params"], start["batch_stats"], x), {"i": 4}


def nnx_in_place(wrong):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(6, 8, rngs=rngs), nnx.Dropout(0.5 * wrong, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(8, 2, rngs=rngs))

    def build(mesh):
        def loss(model, x):
            return lax.pmean((nnx.clone(model)(x) ** 2).mean(), "i")  # wrong

        @nnx.jit
        def step(model, optimizer, x):
            on_mesh = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
            optimizer.update(model, nnx.grad(on_mesh)(model, x))

        return step

    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    return build, (model, optimizer, normal(8, 6)), {"i": 4}


def equinox(wrong):
    eqx = pytest.importorskip("equinox")

    def loss(model, x):
        y = jax.vmap(model)(x)
        others = y if wrong else rsdist.all_gather(y, "i", tiled=True)  # wrong
        return jax.nn.logsumexp(y @ others.T, 1).mean()  # wrong

    def build(mesh):
        @eqx.filter_jit
        def step(model, x):
            arrays, rest = eqx.partition(model, eqx.is_array)
            gradient = rsdist.value_and_grad(lambda a, x: loss(eqx.combine(a, rest), x), "i")
            _, grads = mapped(gradient, (P(), P("i")), P())(mesh)(arrays, x)
            return eqx.apply_updates(model, jax.tree.map(jnp.negative, grads))

        return step

    return build, (eqx.nn.MLP(6, 4, 8, 1, key=jax.random.key(0)), normal(8, 6)), {"i": 4}


def out_specs(wrong):
    def build(mesh):
        @jax.shard_map(mesh=mesh, in_specs=P("a", "b"), out_specs=P(*"ba" if wrong else "ab"))
        def step(x):
            return jnp.tanh(x)

        return lambda x: step(x) @ x  # wrong

    return build, (normal(8, 8),), {"a": 2, "b": 2}


def accumulation(wrong):
    def step(w, x, mask):
        def add(total, batch):
            x, mask = batch
            count = mask.sum() if wrong else count_of_all  # wrong
            loss = lambda w: (jnp.tanh(x @ w).sum(1) * mask).sum() / count  # noqa: E731
            return total + jax.grad(loss)(w), None

        count_of_all = lax.psum(mask.sum(), "i")
        batches = x.reshape(2, -1, 6), mask.reshape(2, -1)
        return lax.psum(lax.scan(add, jnp.zeros_like(w), batches)[0], "i")

    build = mapped(step, (P(), P("i"), P("i")), P(), check_vma=False)
    return build, (normal(6, 5), normal(32, 6), 1 + normal(32) ** 2), {"i": 4}


def a_shared_helper(wrong):
    def norm(x):
        return x * lax.rsqrt((x**2).mean(-1, keepdims=True))

    def step(x, w):
        y = norm(x) @ w
        return norm(y) if wrong else y  # wrong

    columns = P(None, "i")
    return mapped(step, (P(), columns), columns), (normal(8, 6), normal(6, 12)), {"i": 4}


def one_axis_of_two(wrong):
    def step(x):
        squares = (x**2).sum()
        total = lax.psum(squares, "a" if wrong else ("a", "b"))  # wrong
        return x / jnp.sqrt(total)

    return mapped(step, P("a", "b"), P("a", "b")), (normal(8, 6),), {"a": 2, "b": 2}


STEPS = [
    nested_maps,
    explicit_axes,
    the_compiler_splits,
    adam_outside_the_map,
    the_usual_recipe_of_pmap,
    heads_for_sequence,
    experts,
    conjugate_gradients,
    a_branch_for_each_rank,
    a_custom_derivative,
    linen,
    nnx_in_place,
    equinox,
    out_specs,
    accumulation,
    a_shared_helper,
    one_axis_of_two,
    a_loop_of_no_turns,
]
# Each of these has a kind of jaxpr that the others lack, so CI traces it on both versions of JAX.
JAXPRS = [nested_maps, explicit_axes, adam_outside_the_map, a_branch_for_each_rank, accumulation]
# These reach a rule of the search that the others do not.
RULES = [the_compiler_splits, a_custom_derivative, out_specs, a_shared_helper, one_axis_of_two]


def cases(long, ci):
    marks = dict.fromkeys(long, pytest.mark.long)
    marks |= dict.fromkeys(ci, (pytest.mark.slow, pytest.mark.ci))
    params = [pytest.param(x, marks=marks.get(x, pytest.mark.slow)) for x in STEPS]
    return pytest.mark.parametrize("case", params)


@cases(long=[], ci=[nested_maps, accumulation, equinox])
def test_the_right_step_passes(case):
    build, args, mesh = case(wrong=False)
    assert check(build, *args, mesh=mesh)


@cases(long=JAXPRS, ci=RULES)
def test_the_wrong_step_is_traced_to_its_line(case):
    build, args, mesh = case(wrong=True)
    with pytest.raises(CheckError) as caught:
        check(build, *args, mesh=mesh)
    print(caught.value)
    lines, first = inspect.getsourcelines(case)
    marked = [number for number, line in enumerate(lines, first) if "# wrong" in line]
    assert caught.value.filename == __file__ and caught.value.lineno in marked, caught.value
