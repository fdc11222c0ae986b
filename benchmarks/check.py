"""What `check` costs, beside compiling and running the step on the mesh and on one device.

Each figure comes from a new process, without a compilation cache. Memory is the peak's growth.
With `--live`, glibc returns freed arrays at once: the peak is exact, and the times are longer.
"""

import argparse
import os
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import rsdist

WIDTH, HEAD, LENGTH, BATCH = 64, 16, 16, 4
COLUMNS, ROWS = P(None, None, "model"), P(None, "model")
SPECS = {"qkv": COLUMNS, "out": ROWS, "up": COLUMNS, "down": ROWS, "bias": P()}
SHAPES = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}


def builder(wrong, unrolled):
    def block(x, w):
        qkv = (jax.nn.standardize(x) @ w["qkv"]).reshape(len(x), LENGTH, -1, 3 * HEAD)
        heads = jax.nn.dot_product_attention(*jnp.split(qkv, 3, -1), is_causal=True)
        x += rsdist.all_reduce(heads.reshape(len(x), LENGTH, -1) @ w["out"], "model")
        part = jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]
        if wrong:
            return x + rsdist.all_reduce(part + w["bias"], "model"), None
        return x + rsdist.all_reduce(part, "model") + w["bias"], None

    def loss(weights, x):
        for w in weights if unrolled else ():
            x, _ = block(x, w)
        return ((x if unrolled else lax.scan(block, x, weights)[0]) ** 2).mean()

    step = rsdist.value_and_grad(loss, "data")
    own = [{name: P(*spec[1:]) for name, spec in SPECS.items()}] * unrolled or SPECS
    specs = {"in_specs": (own, P("data")), "out_specs": (P(), own)}
    return lambda mesh: jax.jit(jax.shard_map(step, mesh=mesh, **specs))


def measure(what, layers, unroll):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_compilation_cache", False)
    normal = np.random.default_rng(0).standard_normal
    shapes = {name: (layers, m * WIDTH, n * WIDTH) for name, (m, n) in SHAPES.items()}
    shapes["bias"] = layers, WIDTH
    weights = {name: normal(shape, "float32") / WIDTH for name, shape in shapes.items()}
    if unroll:
        weights = [{name: x[i] for name, x in weights.items()} for i in range(layers)]
    args = weights, normal((BATCH, LENGTH, WIDTH), "float32")
    devices, check = np.reshape(jax.devices("cpu"), (2, 2)), rsdist.check
    one, mesh = (jax.sharding.Mesh(x, ("data", "model")) for x in (devices[:1, :1], devices))
    jax.jit(jnp.sin)(1.0).block_until_ready()  # Starts the compiler.

    start, memory, line = time.process_time(), peak(), None
    if what == "step":
        jax.block_until_ready(
            [builder(False, unroll * layers)(each)(*args) for each in (one, mesh)]
        )
    else:
        try:
            check(builder(what == "fault", unroll * layers), *args, mesh=mesh)
        except rsdist.CheckError as error:
            line = error.lineno
    assert bool(line) == (what == "fault")
    print(time.process_time() - start, peak() - memory)


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--only", choices=["step", "pass", "fault"], help="in this process")
    parser.add_argument("--live", action="store_true", help="count only memory that is in use")
    parser.add_argument("--unroll", action="store_true", help="a Python loop in place of a scan")
    args = parser.parse_args()
    env = os.environ | ({"MALLOC_MMAP_THRESHOLD_": "131072"} if args.live else {})
    if args.only:
        return measure(args.only, args.layers[0], args.unroll)
    print("| layers | what | CPU seconds | times the step | MiB |\n|---|---|---|---|---|")
    for layers in args.layers:
        seconds = {}
        for what in ["step", "pass", "fault"]:
            command = sys.executable, __file__, "--only", what, "--layers", str(layers)
            output = subprocess.check_output(
                [*command, *["--unroll"] * args.unroll], timeout=600, env=env
            )
            seconds[what], memory = map(float, output.split())
            ratio = seconds[what] / seconds["step"]
            print(f"| {layers} | {what} | {seconds[what]:.1f} | {ratio:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
