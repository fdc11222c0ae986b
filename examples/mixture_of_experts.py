"""Trains a language model with experts, a split vocabulary and Muon, as one device would.

One mesh axis splits the batch, the experts, the vocabulary and all other large weights. The text is
Python's own reference manual, (c) Python Software Foundation, which comes with Python. Run it with
`python` or under any launcher, such as `rsdist run -n 2`.
"""

import argparse
import collections
import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import rsdist
import rsdist.optax

WORDS, LAYERS, WIDTH, HEAD, EXPERTS, TOP, BATCH, LENGTH = 2048, 2, 64, 16, 32, 2, 32, 32
CAPACITY = 2 * TOP * BATCH * LENGTH // EXPERTS  # twice an expert's even share
SHAPES = {
    "qkv": (LAYERS, WIDTH, 3 * WIDTH),
    "out": (LAYERS, WIDTH, WIDTH),
    "router": (LAYERS, WIDTH, EXPERTS),
    "up": (LAYERS, EXPERTS, WIDTH, WIDTH),
    "down": (LAYERS, EXPERTS, WIDTH, WIDTH),
}
# These stay split while they are used. The others are gathered, one layer at a time.
KEEP = dict.fromkeys(SHAPES) | dict.fromkeys(["up", "down"], P(None, "data"))


def create():
    keys, normal = iter(jax.random.split(jax.random.key(0), len(SHAPES) + 2)), jax.random.normal
    return {
        "layers": {k: normal(next(keys), shape) / shape[-2] ** 0.5 for k, shape in SHAPES.items()},
        "words": 0.1 * normal(next(keys), (WORDS, WIDTH)),
        "positions": 0.1 * normal(next(keys), (LENGTH, WIDTH)),
    }


def norm(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def mixture(x, weights):
    """The experts' results for a row of `x` a token, and a loss that evens out their loads."""
    scores = jax.nn.softmax(x @ weights["router"])
    gates, choices = jax.lax.top_k(scores, TOP)
    rows, route = rsdist.dispatch(x, choices, "data", experts=EXPERTS, capacity=CAPACITY)
    results = jax.nn.gelu(rows @ weights["up"]) @ weights["down"]
    means = scores.mean(0), jax.nn.one_hot(choices, EXPERTS).mean((0, 1))
    wanted, chosen = rsdist.all_reduce(means, "data", op="mean")
    return rsdist.combine(results, route, gates), EXPERTS * wanted @ chosen


def layer(x, weights):
    q, k, v = jnp.split((norm(x) @ weights["qkv"]).reshape(*x.shape[:2], -1, 3 * HEAD), 3, -1)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    mixed, imbalance = mixture(norm(x).reshape(-1, WIDTH), weights)
    return x + mixed.reshape(x.shape), imbalance


def build(mesh):
    """The functions that create the state, and take a step."""
    if EXPERTS % mesh.size:
        raise SystemExit(f"The number of devices must divide the {EXPERTS} experts.")
    split = {"layers": KEEP, "words": P("data"), "positions": P()}
    specs = rsdist.shard_specs(jax.eval_shape(create), mesh, "data", specs=split, min_bytes=2**14)
    matrices = dict.fromkeys(specs) | {"layers": optax.contrib.MuonDimensionNumbers(-2, -1)}
    optimizer = rsdist.optax.muon(
        0.02,
        adam_learning_rate=0.01,
        muon_weight_dimension_numbers=matrices,
        specs=specs,
        mesh=mesh,
    )

    def loss(params, lines):
        x = rsdist.arrays.take(params["words"], lines[:, :-1], "data") + params["positions"]
        stack = params["layers"], specs["layers"]
        x, imbalance = rsdist.scan_layers(layer, x, *stack, "data", keep=KEEP)
        # Each device scores all tokens against its own words.
        x, labels = rsdist.all_gather((norm(x), lines[:, 1:]), "data", tiled=True, to="varying")
        return (
            rsdist.cross_entropy(x @ params["words"].T, labels, "data").mean()
            + 0.01 * imbalance.mean()
        )

    gradient = rsdist.value_and_grad(loss, "data", sharded=specs)
    gradient = jax.shard_map(
        gradient, mesh=mesh, in_specs=(specs, P("data")), out_specs=(P(), specs)
    )

    def start():
        params = create()
        return params, optimizer.init(params)

    def step(state, lines):
        value, grads = gradient(state[0], lines)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    # A weight's moments have its shape, and are split as it is.
    shapes = jax.eval_shape(start)
    by_shape = dict(
        zip(map(np.shape, jax.tree.leaves(shapes[0])), jax.tree.leaves(specs), strict=True)
    )
    state_specs = jax.tree.map(lambda x: by_shape.get(x.shape, P()), shapes)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), (state_specs, P()))
    return jax.jit(start, out_shardings=shardings[0]), jax.jit(
        step, out_shardings=shardings, donate_argnums=0
    )


def load_text():
    """Lines of words, numbered by their frequency. The rarest share the last number."""
    words = re.findall(r"\w+|[^\w\s]", " ".join(topics.values()).lower())
    numbers = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common())}
    tokens = np.minimum([numbers[word] for word in words], WORDS - 1).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)


def train(mesh, steps):
    """Yields each step's loss."""
    (start, step), lines, rng = build(mesh), load_text(), np.random.default_rng(0)
    state = start()
    for _ in range(steps):
        state, loss = step(state, rsdist.shard(rng.choice(lines, BATCH), P("data"), mesh))
        yield float(loss)


def explain(gpus):
    kind, _, count = gpus.partition(":")
    if count not in ("1", "2", "4", "8", "16", "32"):
        raise SystemExit(f"--explain takes a GPU and a count that divides {EXPERTS}: H100:8.")
    sizes = {"per_machine": min(int(count), 8), "machines": -(-int(count) // 8)}
    try:
        mesh = jax.sharding.Mesh(rsdist.compile_only_devices(kind, **sizes), ("data",))
    except (ValueError, rsdist.BackendUnavailableError) as error:
        raise SystemExit(f"--explain: {error}") from None
    start, step = build(mesh)
    lines = rsdist.shard(jax.ShapeDtypeStruct((BATCH, LENGTH + 1), np.int32), P("data"), mesh)
    print(rsdist.explain(step, start.eval_shape(), lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--log-every", type=int, default=20)
    parser.add_argument("--cpu-devices", type=int, default=4, help="in each process, without GPUs")
    parser.add_argument("--explain", metavar="GPU:COUNT", help="only estimate a step, as on H100:8")
    args = parser.parse_args()
    if args.explain:
        return explain(args.explain)
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    rsdist.initialize()
    for step, loss in enumerate(train(jax.sharding.Mesh(jax.devices(), ("data",)), args.steps), 1):
        if step % args.log_every == 0 and jax.process_index() == 0:
            print(f"Step {step}: loss {loss:.5f}")
    rsdist.shutdown()


if __name__ == "__main__":
    main()
