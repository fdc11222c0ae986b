"""Faults of a pipeline, a stencil, a data-parallel ranker and a tensor-parallel classifier."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line(
        "stash ignores the warm-up",
        "staged_regression",
        "lax.dynamic_slice_in_dim(inputs, stage, count)",
        "inputs[:count]",
    ),
    line("outputs read before the drain", "staged_regression", "outputs[last:]", "outputs[:count]"),
    line("backward in forward order", "staged_regression", "tick - (last - stage)", "tick - stage"),
    line(
        "bubble gradients accumulated",
        "staged_regression",
        "jnp.where(is_busy, d, 0)",
        "d",
        {"d_hidden[slot], returned)": "d_hidden[slot], returned) * is_busy"},
    ),
    line(
        "cotangents sent onward",
        "staged_regression",
        'lax.ppermute(dx, "stage", back)',
        'lax.ppermute(dx, "stage", onward)',
    ),
    line(
        "every stage reads the input",
        "staged_regression",
        "jnp.where(stage == 0, embedded[jnp.minimum(tick, count - 1)], arrived)",
        "embedded[jnp.minimum(tick, count - 1)] + arrived",
    ),
    line(
        "sample weights normalized locally",
        "staged_regression",
        'lax.psum(weights.sum(), "data")',
        "weights.sum()",
    ),
    line(
        "head gradient from all stages",
        "staged_regression",
        "jnp.where(stage == last, d_head, 0)",
        "d_head",
    ),
    line(
        "blocks of different stages summed",
        "staged_regression",
        'lax.psum(d_blocks, "data")',
        'lax.psum(d_blocks, ("data", "stage"))',
    ),
    line(
        "loss of the first stage",
        "staged_regression",
        "jnp.where(stage == last, loss, 0)",
        "jnp.where(stage == 0, loss, 0)",
    ),
    line(
        "ring wraps within a tile",
        "reaction_diffusion",
        'rsdist.halo_exchange(field, "ring", axis=0)',
        'jnp.pad(field, [(1, 1), (0, 0), (0, 0)], mode="wrap")',
    ),
    line(
        "ghost rows swapped",
        "reaction_diffusion",
        'rsdist.halo_exchange(field, "ring", axis=0)',
        'jnp.vstack([rsdist.shift(field[-1:], "ring", offset=-1), field, '
        'rsdist.shift(field[:1], "ring")])',
    ),
    line(
        "columns from ring neighbours",
        "reaction_diffusion",
        'halo_exchange(tall, "length"',
        'halo_exchange(tall, "ring"',
    ),
    line(
        "row offset uses the width",
        "reaction_diffusion",
        'rsdist.rank("ring") * rows',
        'rsdist.rank("ring") * columns',
    ),
    line(
        "height over the tile's length",
        "reaction_diffusion",
        '(columns * rsdist.size("length"))',
        "columns",
    ),
    line(
        "crowding of one band",
        "reaction_diffusion",
        "v.mean(), AXES",
        'v.mean(), "length"',
    ),
    line(
        "each tile has its own time step",
        "reaction_diffusion",
        'rsdist.all_reduce(abs(lax.stop_gradient(first)).max(), AXES, op="max")',
        "abs(lax.stop_gradient(first)).max()",
        {"dt = 0.5 / (0.5 + fastest)": "dt = lax.pmin(0.5 / (0.5 + fastest), AXES)"},
    ),
    line(
        "depth carried from the wrong end",
        "reaction_diffusion",
        'rsdist.scan(seen.sum(1, keepdims=True), "length", exclusive=True)',
        'rsdist.shift(seen.sum(1, keepdims=True), "length", offset=-1, wrap=False)',
    ),
    line(
        "tile means added up",
        "reaction_diffusion",
        '(errors**2).mean(), AXES, op="mean"',
        "(errors**2).mean(), AXES",
    ),
    line(
        "columns numbered round robin",
        "reaction_diffusion",
        'rsdist.rank("length") * columns + jnp.arange(columns)',
        'rsdist.rank("length") + rsdist.size("length") * jnp.arange(columns)',
    ),
    line(
        "documents counted on one host",
        "ranker",
        "lax.psum(is_real.sum(), REPLICAS)",
        'lax.psum(is_real.sum(), "chip")',
    ),
    line(
        "mean of unequal means",
        "ranker",
        "lax.psum((x * mask).sum((0, 1)), REPLICAS) / count",
        "lax.pmean((x * mask).sum((0, 1)) / is_real.sum(), REPLICAS)",
    ),
    line(
        "variance about the local mean",
        "ranker",
        "(x - mean) ** 2",
        "(x - x.mean((0, 1), where=mask)) ** 2",
    ),
    line("hosts share dropout masks", "ranker", "rsdist.rank(REPLICAS)", 'rsdist.rank("chip")'),
    line(
        "gain total averaged",
        "ranker",
        "lax.psum(gains.sum(), REPLICAS)",
        "lax.pmean(gains.sum(), REPLICAS)",
    ),
    Fault(
        "summed gradient reduced again",
        "ranker",
        {
            '    own = lax.pcast(params, REPLICAS, to="varying")\n': "",
            "(own, x, gains, is_real)": "(params, x, gains, is_real)",
            "(grads, REPLICAS, tiled=True)": "(grads, REPLICAS, tiled=True)  # wrong",
        },
        {
            "list_loss)(params, x, gains, is_real)": (
                'list_loss)(lax.pcast(params, REPLICAS, to="varying"), x, gains, is_real)'
            )
        },
    ),
    line(
        "shards clipped by their own norm",
        "ranker",
        "jnp.sqrt(lax.psum(energy, REPLICAS))",
        "jnp.sqrt(energy)",
        {
            'sum((g.astype("float32") ** 2).sum() for g in jax.tree.leaves(shards))': (
                'lax.psum(sum((g.astype("float32") ** 2).sum() for g in jax.tree.leaves(shards)), '
                "REPLICAS)"
            )
        },
    ),
    line("norm before the reduction", "ranker", "leaves(shards)", "leaves(grads)"),
    line(
        "updates gathered chip first",
        "ranker",
        "all_gather(momentum, REPLICAS",
        'all_gather(momentum, ("chip", "host")',
    ),
    line(
        "loss of the first replica",
        "ranker",
        "lax.psum(loss, REPLICAS)",
        "rsdist.broadcast(loss, REPLICAS)",
    ),
    line(
        "bias added on every shard",
        "split_classifier",
        'join(hidden @ params["down"]) + params["bias"]',
        'join(hidden @ params["down"] + params["bias"])',
    ),
    line(
        "norm over the shard's width",
        "split_classifier",
        'hidden.shape[1] * lax.axis_size("model")',
        "hidden.shape[1]",
        {"power / width": 'power / (width * lax.axis_size("model"))'},
    ),
    line(
        "features enter without the copy",
        "split_classifier",
        "fan_out(features)",
        "features",
        {"features = block(params, x)": "features = fan_out(block(params, x))"},
    ),
    line(
        "plain sum in place of the operator",
        "split_classifier",
        "picked = join(jnp.where(ids == labels[:, None], shifted, 0).sum(1))",
        'picked = lax.psum(jnp.where(ids == labels[:, None], shifted, 0).sum(1), "model")',
    ),
    line(
        "class offset from the batch rank",
        "split_classifier",
        'lax.axis_index("model")',
        'lax.axis_index("batch")',
    ),
    line(
        "padding classes unmasked", "split_classifier", "ids < CLASSES", "jnp.arange(own) < CLASSES"
    ),
    line(
        "each shard subtracts its own peak",
        "split_classifier",
        'lax.pmax(lax.stop_gradient(logits).max(1, keepdims=True), "model")',
        "lax.stop_gradient(logits).max(1, keepdims=True)",
        {"shifted = logits - peak": 'shifted = logits - lax.pmax(peak, "model")'},
    ),
    line(
        "logarithm before the sum",
        "split_classifier",
        "jnp.log(join(jnp.exp(shifted).sum(1)))",
        "join(jnp.log(jnp.exp(shifted).sum(1)))",
    ),
    Fault(
        "copy averages its cotangents",
        "split_classifier",
        {
            'lax.psum(g, "model"),))': 'lax.pmean(g, "model"),))  # wrong',
            "keepdims=True)))": "keepdims=True)))  # wrong",
            '@ params["classes"]': '@ params["classes"]  # wrong',
        },
    ),
    line(
        "weight shards averaged together",
        "split_classifier",
        'lax.pmean(grads, "batch")',
        'lax.pmean(grads, ("batch", "model"))',
    ),
]
