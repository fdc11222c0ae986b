"""A fully sharded step with rsdist, beside hand-written lax and beside jit's own partitioning.

It prints each one's traffic and memory from the compiled program, and its time. Run it with
`python` for devices in one process, and with `rsdist run -n 2` and `--devices 1` for processes.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P, lax

import rsdist

ADAM = optax.adam(1e-3)


def shapes_of(layers, width):
    shapes = {"up": (layers, width, 4 * width), "down": (layers, 4 * width, width)}
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    return params, jax.eval_shape(ADAM.init, params)


def loss_of(gather):
    @jax.checkpoint
    def layer(x, shards):
        weights = gather(shards)
        return x + jnp.tanh(x @ weights["up"]) @ weights["down"], None

    return lambda params, x: (lax.scan(layer, x, params)[0] ** 2).mean()


def step_of(gradient):
    def step(state, x):
        params, adam_state = state
        loss, grads = gradient(params, x)
        updates, adam_state = ADAM.update(grads, adam_state)
        return (optax.apply_updates(params, updates), adam_state), loss

    return step


def rivals(mesh, shapes, batch):
    """Each rival's compiled step. All split the state alike, and update it in place."""
    specs = rsdist.shard_specs(shapes, mesh, "data")
    state, rows, whole = jax.tree.map(
        lambda spec: jax.NamedSharding(mesh, spec), (specs, P("data"), P())
    )

    def gather_by_hand(shards):
        return jax.tree.map(lambda w: lax.all_gather(w, "data", tiled=True), shards)

    def by_hand(params, x):
        return jax.value_and_grad(lambda p: lax.pmean(loss_of(gather_by_hand)(p, x), "data"))(
            params
        )

    def mapped(gradient):
        in_out = {"in_specs": (specs, P("data")), "out_specs": (specs, P())}
        return jax.shard_map(step_of(gradient), mesh=mesh, **in_out)

    ours = loss_of(lambda shards: rsdist.unshard(shards, specs[0], "data"))
    # Unless it is told to gather the weights, jit moves activations where those are smaller.
    partitioned = loss_of(lambda shards: lax.with_sharding_constraint(shards, whole))
    steps = {
        "rsdist": mapped(rsdist.value_and_grad(ours, "data", sharded=specs[0])),
        "lax": mapped(by_hand),
        "jit": step_of(jax.value_and_grad(partitioned)),
        "jit, no hint": step_of(jax.value_and_grad(loss_of(lambda shards: shards))),
    }
    options = {"in_shardings": (state, rows), "out_shardings": (state, whole), "donate_argnums": 0}
    return {name: jax.jit(step, **options).lower(shapes, batch) for name, step in steps.items()}


def peak_bytes(compiled):
    """All that the step holds on one device: its arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def allowed_bytes(shapes, devices):
    """1.1/n of the parameters, their gradients and Adam's two moments, and two layers."""
    whole = sum(4 * leaf.size for leaf in shapes[0].values())
    return 1.1 * 4 * whole / devices + 2 * whole / shapes[0]["up"].shape[0]


def time_steps(steps, shapes, batch, seconds):
    from timing import medians

    def filled(like, sharding):
        values = np.random.default_rng(0).uniform(0, 1e-3, like.shape).astype(like.dtype)
        return jax.make_array_from_callback(like.shape, sharding, values.__getitem__)

    def runner(step):
        state, x = jax.tree.map(filled, (shapes, batch), step.input_shardings[0])

        def run():
            nonlocal state
            state, loss = step(state, x)
            return state, loss

        return run

    runners = {name: runner(step) for name, step in steps.items()}
    losses = [[float(run()[1]) for _ in range(2)] for run in runners.values()]
    np.testing.assert_allclose(losses, losses[:1] * len(losses), rtol=1e-3)
    return medians(runners, seconds=seconds)


def main():
    from timing import report

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="in each process, without GPUs")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rows", type=int, default=512, help="of the batch, on each device")
    parser.add_argument("--seconds", type=float, default=20, help="to spend timing; 0 for none")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    rsdist.initialize()
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    shapes = shapes_of(args.layers, args.width)
    batch = jax.ShapeDtypeStruct((args.rows * mesh.size, args.width), np.float32)
    steps = {name: lowered.compile() for name, lowered in rivals(mesh, shapes, batch).items()}
    times = time_steps(steps, shapes, batch, args.seconds) if args.seconds else {}

    allowed = allowed_bytes(shapes, mesh.size) / 2**20
    report(f"JAX {jax.__version__}", "sent, MiB", "peak, MiB", "ms")
    for name, step in steps.items():
        sizes = (f"{n / 2**20:.2f}" for n in (rsdist.explain(step).total_bytes, peak_bytes(step)))
        report(name, *sizes, f"{1e3 * times[name]:.1f}" if times else "")
    report("bound, without activations", "", f"{allowed:.2f}", "")
    rsdist.shutdown()


if __name__ == "__main__":
    main()
