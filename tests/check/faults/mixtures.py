"""Model-written faults in bags of ids, a mixture, particles, an adapter and decoding."""

from tests.check.planting import Fault

FAULTS = [
    Fault.on_one_line(
        "a rank owns one row too many", "bags", "rows < len(table)", "rows <= len(table)"
    ),
    Fault(
        "rows dealt in turn but stored in blocks",
        "bags",
        {
            '    rows = wanted - lax.axis_index("chips") * len(table)': (
                '    rows, owner = jnp.divmod(wanted, lax.axis_size("chips"))  # wrong'
            ),
            "(rows >= 0) & (rows < len(table))": (
                '(wanted >= 0) & (owner == lax.axis_index("chips"))'
            ),
        },
    ),
    Fault(
        "bags averaged over the rows of each owner",
        "bags",
        {
            '    bags = lax.psum_scatter(found.sum(1), "chips", tiled=True)\n': (
                "    pooled = found.sum(1) / owned.sum(1, keepdims=True).clip(1)  # wrong\n"
            ),
            "bags / (ids >= 0).sum(1, keepdims=True)": (
                'lax.psum_scatter(pooled, "chips", tiled=True)'
            ),
        },
    ),
    Fault.on_one_line(
        "ids gathered interleaved",
        "bags",
        'lax.all_gather(ids, "chips", tiled=True)',
        'lax.all_gather(ids, "chips", axis=1).reshape(-1, BAG)',
    ),
    Fault.on_one_line(
        "weights normalized on each rank",
        "bags",
        'lax.psum(weight.sum(), "chips")',
        'weight.sum() * lax.axis_size("chips")',
    ),
    Fault(
        "penalty counted by every rank",
        "bags",
        {
            '.sum() / lax.axis_size("chips")': ".sum()",
            "total_weight + penalty": "total_weight + penalty  # wrong",
        },
    ),
    Fault.on_one_line(
        "table gradients averaged like dense ones",
        "bags",
        "gradient = sparse[name] /",
        'gradient = lax.pmean(sparse[name], "chips") /',
    ),
    Fault.on_one_line(
        "dense gradients counted n times in the norm",
        "bags",
        'lax.psum(sparse_squares, "chips") + dense_squares',
        'lax.psum(sparse_squares + dense_squares, "chips")',
    ),
    Fault.on_one_line(
        "dense gradients averaged instead of summed",
        "bags",
        'lax.psum(dense, "chips")',
        'lax.pmean(dense, "chips")',
    ),
    Fault(
        "batch mean synchronized only forwards",
        "bags",
        {
            '    centered = features - lax.pmean(features.mean(0), "chips")': (
                "    local = features.mean(0)\n"
                '    mean = local + lax.stop_gradient(lax.pmean(local, "chips") - local)  # wrong\n'
                "    centered = features - mean"
            )
        },
    ),
    Fault.on_one_line(
        "each rank shifts by its own peak",
        "mixture",
        'rsdist.all_reduce(joint.max(1), "components", op="max")',
        "joint.max(1)",
    ),
    Fault.on_one_line(
        "shares normalized over the wrong axis",
        "mixture",
        'scaled.sum(1), "components"',
        'scaled.sum(1), "points"',
    ),
    Fault.on_one_line(
        "prior count added before the sum",
        "mixture",
        'shares.sum(0), "points") + PRIOR',
        'shares.sum(0) + PRIOR, "points")',
    ),
    Fault(
        "means of the ranks averaged without their counts",
        "mixture",
        {
            '    means = rsdist.all_reduce(shares.T @ x, "points") / counts[:, None]': (
                '    local_counts = shares.sum(0) + PRIOR / rsdist.size("points")\n'
                "    local_means = shares.T @ x / local_counts[:, None]  # wrong\n"
                '    means = rsdist.all_reduce(local_means, "points", op="mean")'
            )
        },
    ),
    Fault(
        "scatter never summed",
        "mixture",
        {
            'rsdist.all_reduce(scatter, "points")': "scatter",
            "shares, deviations**2)": "shares, deviations**2)  # wrong",
        },
    ),
    Fault.on_one_line(
        "counts summed over both axes",
        "mixture",
        'counts.sum(), "components"',
        'counts.sum(), ("points", "components")',
    ),
    Fault.on_one_line(
        "points numbered by the other axis",
        "mixture",
        'rsdist.rank("points")',
        'rsdist.rank("components")',
    ),
    Fault.on_one_line(
        "a degree of freedom lost on each rank",
        "mixture",
        "(REAL - 1)",
        '(REAL - rsdist.size("points"))',
    ),
    Fault.on_one_line(
        "only local parameters counted",
        "mixture",
        'state[0].size * rsdist.size("components")',
        "state[0].size",
    ),
    Fault.on_one_line(
        "likelihood of the first rank broadcast",
        "mixture",
        "rsdist.all_reduce(evidence",
        "rsdist.broadcast(evidence",
    ),
    Fault(
        "masses stay at home",
        "particles",
        {
            '        other_mass = lax.ppermute(other_mass, "ring", pairs)\n': "",
            "inverse**3, apart)": "inverse**3, apart)  # wrong",
        },
    ),
    Fault(
        "ring not closed",
        "particles",
        {
            "(i, (i + 1) % size) for i in range(size)": "(i, i + 1) for i in range(size - 1)",
            'lax.ppermute(other, "ring", pairs)': 'lax.ppermute(other, "ring", pairs)  # wrong',
        },
    ),
    Fault.on_one_line(
        "own block sent at every hop", "particles", "lax.ppermute(other, ", "lax.ppermute(x, "
    ),
    Fault.on_one_line(
        "diagonal masked in every block",
        "particles",
        "mine[:, None] == theirs",
        "jnp.eye(len(x), dtype=bool)",
    ),
    Fault.on_one_line(
        "last block never visited", "particles", "jnp.arange(size)", "jnp.arange(max(size - 1, 1))"
    ),
    Fault.on_one_line(
        "potential overwritten at each hop", "particles", "potential - inverse @", "-inverse @"
    ),
    Fault.on_one_line(
        "drift removed from each block",
        "particles",
        'lax.psum(mass @ v, "ring") / lax.psum(mass.sum(), "ring")',
        "mass @ v / mass.sum()",
    ),
    Fault.on_one_line(
        "constraints counted on every rank",
        "particles",
        '3 * len(v) * lax.axis_size("ring") - 3',
        'lax.psum(3 * len(v) - 3, "ring")',
    ),
    Fault.on_one_line("time step from the slowest rank", "particles", "lax.pmax(", "lax.pmin("),
    Fault.on_one_line(
        "kinetic energy averaged", "particles", "kinetic = lax.psum(", "kinetic = lax.pmean("
    ),
    Fault(
        "residual added before the sum",
        "adapter",
        {
            'hidden @ frozen["down"], "model")': 'x + hidden @ frozen["down"], "model")  # wrong',
            "x + base +": "base +",
        },
    ),
    Fault(
        "low rank product never summed",
        "adapter",
        {'rsdist.all_reduce(hidden @ lora["down_a"], "model")': 'hidden @ lora["down_a"]  # wrong'},
    ),
    Fault.on_one_line(
        "teacher normalized over a part of the classes",
        "adapter",
        "log_softmax(teacher)",
        'jax.nn.log_softmax(teacher.astype("float32") / HEAT)',
    ),
    Fault.on_one_line(
        "divergence averaged over the shards of classes",
        "adapter",
        '.sum(1), "model")',
        '.sum(1), "model", op="mean")',
    ),
    Fault.on_one_line(
        "summed gradients summed again",
        "adapter",
        "return loss, grads, updates",
        'return loss, rsdist.all_reduce(grads, "data"), updates',
    ),
    Fault(
        "low rank sum passes gradients to the first rank only",
        "adapter",
        {
            '    low = rsdist.all_reduce(hidden @ lora["down_a"], "model")': (
                '    part = hidden @ lora["down_a"]\n'
                '    part = jnp.where(rsdist.rank("model") == 0, part, lax.stop_gradient(part))'
                "  # wrong\n"
                '    low = rsdist.all_reduce(part, "model")'
            )
        },
    ),
    Fault(
        "mean of the ranks' mean losses",
        "adapter",
        {
            '    count = rsdist.all_reduce(keep.sum(), "data")\n': (
                "    loss = (divergence * keep).sum() / keep.sum()  # wrong\n"
            ),
            'rsdist.all_reduce((divergence * keep).sum(), "data") / count': 'mean(loss, "data")',
        },
    ),
    Fault(
        "factors normalized by the local rows",
        "adapter",
        {"mean(rows.mean(), row_axis), columns))": "rows.mean(), columns))  # wrong"},
    ),
    Fault.on_one_line(
        "column factors averaged over their own axis",
        "adapter",
        "mean(squares.mean(0), row_axis)",
        "mean(squares.mean(0), row_axis or column_axis)",
    ),
    Fault.on_one_line(
        "step size from the weights of a shard",
        "adapter",
        "mean((weight**2).mean(), row_axis or column_axis)",
        "(weight**2).mean()",
    ),
    Fault(
        "negative slots wrap round",
        "flash_decoding",
        {
            "    slot = jnp.where(slot >= 0, slot, length)\n": "",
            'mode="drop")': 'mode="drop")  # wrong',
        },
    ),
    Fault.on_one_line(
        "writes beyond a shard are clamped", "flash_decoding", 'mode="drop"', 'mode="clip"'
    ),
    Fault.on_one_line(
        "cache read as if striped",
        "flash_decoding",
        'lax.axis_index("shard") * keys.shape[1] + jnp.arange(keys.shape[1])',
        'lax.axis_index("shard") + lax.axis_size("shard") * jnp.arange(keys.shape[1])',
    ),
    Fault.on_one_line(
        "window capped at the local length",
        "flash_decoding",
        "age < WINDOW",
        "age < min(WINDOW, keys.shape[1])",
    ),
    Fault.on_one_line(
        "shards weighted by their peak score",
        "flash_decoding",
        "jax.nn.logsumexp(scores, axis=1, keepdims=True)",
        "scores.max(1, keepdims=True)",
    ),
    Fault.on_one_line(
        "merge in base two of natural logarithms", "flash_decoding", "jnp.exp(lse", "jnp.exp2(lse"
    ),
    Fault.on_one_line("token ids left local", "flash_decoding", "ids[where]", "where"),
    Fault.on_one_line(
        "padding masked on every shard",
        "flash_decoding",
        "ids < VOCABULARY",
        "ids < ids[-1] + 1 - (PADDED - VOCABULARY)",
    ),
    Fault.on_one_line(
        "logarithms of the shards summed",
        "flash_decoding",
        'jnp.log(lax.psum(jnp.exp(logits).sum(1, keepdims=True), "shard"))',
        'lax.psum(jax.nn.logsumexp(logits, axis=1, keepdims=True), "shard")',
    ),
    Fault.on_one_line(
        "candidates reshaped across requests",
        "flash_decoding",
        'lax.all_gather(best, "shard", axis=1, tiled=True)',
        'lax.all_gather(best, "shard").reshape(BATCH, -1)',
    ),
]
