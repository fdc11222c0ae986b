"""Model-written faults in a conv net, a graph, a solver and a sequence-parallel block."""

from tests.check.planting import Fault

FAULTS = [
    Fault.on_one_line(
        "zeros in place of a halo",
        "convolution",
        'rsdist.halo_exchange(x, "space", axis=1, width=dilation, wrap=False)',
        "jnp.pad(x, ((0, 0), (dilation, dilation), (0, 0), (0, 0)))",
    ),
    Fault(
        "halo too narrow for the dilation",
        "convolution",
        {
            '    x = rsdist.halo_exchange(x, "space", axis=1, width=dilation, wrap=False)': (
                '    x = rsdist.halo_exchange(x, "space", axis=1, wrap=False)\n'
                "    x = jnp.pad(x, ((0, 0), (dilation - 1,) * 2, (0, 0), (0, 0)))  # wrong"
            )
        },
    ),
    Fault.on_one_line(
        "rows offset by the data rank", "convolution", 'rsdist.rank("space")', 'rsdist.rank("data")'
    ),
    Fault.on_one_line(
        "heights over the local length",
        "convolution",
        '(rsdist.size("space") * x.shape[1])',
        "x.shape[1]",
    ),
    Fault.on_one_line(
        "group norm mixes examples",
        "convolution",
        'average(centred**2, (1, 2, 4), "space")',
        "average(centred**2, (1, 2, 4), AXES)",
    ),
    Fault(
        "variance about each rank's mean",
        "convolution",
        {
            "    variance = average((x - mean) ** 2, (0, 1, 2), AXES)": (
                "    local = x.var((0, 1, 2), keepdims=True)  # wrong\n"
                '    variance = rsdist.all_reduce(local, AXES, op="mean")'
            )
        },
    ),
    Fault(
        "maxima averaged",
        "convolution",
        {'x.max((1, 2)), "space", op="max")': ('x.max((1, 2)), "space", op="mean")  # wrong')},
    ),
    Fault(
        "decay added before a sum",
        "convolution",
        {
            '    return rsdist.all_reduce(loss, "data", op="mean") + decay, statistics': (
                '    share = loss / rsdist.size("data") + decay  # wrong\n'
                '    return rsdist.all_reduce(share, "data"), statistics'
            )
        },
    ),
    Fault(
        "summed gradients summed again",
        "convolution",
        {
            "    return loss, statistics, grads": (
                '    grads = lax.psum(grads, "data")  # wrong\n    return loss, statistics, grads'
            )
        },
    ),
    Fault(
        "no gradient through the halo",
        "convolution",
        {
            '    x = rsdist.halo_exchange(x, "space", axis=1, width=dilation, wrap=False)': (
                "    h = lax.stop_gradient(x)  # wrong\n"
                '    h = rsdist.halo_exchange(h, "space", axis=1, width=dilation, wrap=False)\n'
                "    x = jnp.concatenate([h[:, :dilation], x, h[:, -dilation:]], 1)"
            )
        },
    ),
    Fault.on_one_line(
        "global ids index local nodes",
        "graph",
        'lax.all_gather(h, "graph", tiled=True)[sources]',
        "h[sources]",
    ),
    Fault.on_one_line(
        "nodes gathered interleaved",
        "graph",
        'table = lax.all_gather(h, "graph", tiled=True)',
        'table = lax.all_gather(h, "graph", axis=1).reshape(NODES, WIDTH)',
    ),
    Fault(
        "softmax shifted by each rank's maximum",
        "graph",
        {'targets, NODES)\n    top = lax.pmax(top, "graph")': "targets, NODES)  # wrong"},
    ),
    Fault.on_one_line(
        "softmax over local edges",
        "graph",
        'lax.psum(segment_sum(weights, targets, NODES), "graph")',
        "segment_sum(weights, targets, NODES)",
    ),
    Fault(
        "self loops added on every rank",
        "graph",
        {
            "    degrees = to_owners(jnp.ones(len(targets), h.dtype), targets) + 1": (
                "    counts = jnp.bincount(targets, length=NODES) + 1  # wrong\n"
                '    degrees = lax.psum_scatter(counts, "graph", tiled=True).astype(h.dtype)'
            )
        },
    ),
    Fault(
        "exchanged blocks summed in the wrong layout",
        "graph",
        {
            "    summed = to_owners(neighbours, targets) + h": (
                "    arrived = segment_sum(neighbours, targets, NODES)\n"
                '    arrived = lax.all_to_all(arrived, "graph", 0, 0, tiled=True)\n'
                "    summed = arrived.reshape(len(h), -1, WIDTH).sum(1) + h  # wrong"
            )
        },
    ),
    Fault.on_one_line(
        "context over the local node count", "graph", '"graph") / NODES', '"graph") / len(h)'
    ),
    Fault(
        "mean of the ranks' masked means",
        "graph",
        {
            '    labelled = lax.psum((labels >= 0).sum(), "graph")': (
                '    labelled = (labels >= 0).sum() * lax.axis_size("graph")  # wrong'
            )
        },
    ),
    Fault(
        "gather whose gradient is only sliced",
        "graph",
        {
            "def to_owners(": (
                "@jax.custom_vjp\n"
                "def gather(h):\n"
                '    return lax.all_gather(h, "graph", tiled=True)\n'
                "\n"
                "\n"
                "def own_rows(_, g):\n"
                '    count = NODES // lax.axis_size("graph")\n'
                '    start = lax.axis_index("graph") * count\n'
                "    return (lax.dynamic_slice_in_dim(g, start, count),)\n"
                "\n"
                "\n"
                "gather.defvjp(lambda h: (gather(h), None), own_rows)\n"
                "\n"
                "\n"
                "def to_owners("
            ),
            'lax.all_gather(h, "graph", tiled=True)[sources]': "gather(h)[sources]  # wrong",
        },
    ),
    Fault.on_one_line(
        "worst losses added",
        "graph",
        'lax.pmax(losses.max(), "graph")',
        'lax.psum(losses.max(), "graph")',
    ),
    Fault.on_one_line("local dot product in the loop", "solver", "rz / dot(p, q)", "rz / (p @ q)"),
    Fault.on_one_line(
        "copies counted in a dot product",
        "solver",
        "new_rz = dot(r, z)",
        'new_rz = rsdist.all_reduce(r @ z, ("row", "column"))',
    ),
    Fault.on_one_line(
        "vector sliced by the row rank",
        "solver",
        'whole, rsdist.rank("column") * width',
        'whole, rsdist.rank("row") * width',
    ),
    Fault.on_one_line(
        "products summed over the wrong axis",
        "solver",
        'all_reduce(partial, "column")',
        'all_reduce(partial, "row")',
    ),
    Fault.on_one_line(
        "identity in every block",
        "solver",
        "eye = identity(block)",
        "eye = jnp.eye(*block.shape, dtype=block.dtype)",
    ),
    Fault.on_one_line(
        "row sums joined by their maximum",
        "solver",
        'abs(block).sum(1), "column")',
        'abs(block).sum(1), "column", op="max")',
    ),
    Fault(
        "norms added in place of squares",
        "solver",
        {
            "    error = jnp.sqrt(dot(residual, residual))": (
                "    length = jnp.sqrt(residual @ residual)  # wrong\n"
                '    error = rsdist.all_reduce(length, "row")'
            )
        },
    ),
    Fault(
        "shift from the largest local row",
        "solver",
        {
            '    shift = 0.05 * rsdist.all_reduce(row_sums.max(), "row", op="max")': (
                "    shift = 0.05 * row_sums.max()  # wrong"
            )
        },
    ),
    Fault.on_one_line(
        "turns limited by the local size", "solver", "count < TURNS", "count < len(b) // 6"
    ),
    Fault(
        "each block symmetrised on its own",
        "solver",
        {
            "    eye = identity(block)": (
                "    block = (block + block.T) / 2  # wrong\n    eye = identity(block)"
            )
        },
    ),
    Fault(
        "gain's gradient not summed over the sequence",
        "sequence_parallel",
        {
            '    grads["gain"] = lax.psum(grads["gain"], "model")\n': "",
            "* (1 + gain)": "* (1 + gain)  # wrong",
        },
    ),
    Fault(
        "copied gain counted twice in the norm",
        "sequence_parallel",
        {
            '    norm = jnp.sqrt(lax.psum(split, "model") + (grads["gain"] ** 2).sum())': (
                '    squares = split + (grads["gain"] ** 2).sum()  # wrong\n'
                '    norm = jnp.sqrt(lax.psum(squares, "model"))'
            )
        },
    ),
    Fault.on_one_line(
        "tokens counted over data only",
        "sequence_parallel",
        'batch[2].sum(), ("data", "model"))',
        'batch[2].sum(), "data")',
    ),
    Fault(
        "gradients summed again in each microbatch",
        "sequence_parallel",
        {
            "        return jax.tree.map(jnp.add, totals, new), None": (
                "        loss, grads = jax.tree.map(jnp.add, totals, new)\n"
                '        return (loss, lax.psum(grads, "data")), None  # wrong'
            ),
            'lax.psum(g, "data") / count': "g / count",
        },
    ),
    Fault(
        "rotary positions of the local shard",
        "sequence_parallel",
        {
            "    angles = jnp.arange(LENGTH)[:, None, None] *": (
                '    positions = jnp.arange(LENGTH) % (LENGTH // lax.axis_size("model"))  # wrong\n'
                "    angles = positions[:, None, None] *"
            )
        },
    ),
    Fault.on_one_line(
        "scale from the local number of heads",
        "sequence_parallel",
        "/ HEAD**0.5",
        "/ (32 // q.shape[2]) ** 0.5",
    ),
    Fault(
        "queries grouped with another rank's keys",
        "sequence_parallel",
        {
            "    k, v = jnp.repeat(rotate(k), GROUP, 2), jnp.repeat(v, GROUP, 2)": (
                '    k, v = lax.all_gather((rotate(k), v), "model", axis=2, tiled=True)\n'
                "    shared = jnp.arange(q.shape[2]) // GROUP  # wrong\n"
                "    k, v = k[:, :, shared], v[:, :, shared]"
            )
        },
    ),
    Fault(
        "residual added before the reduce-scatter",
        "sequence_parallel",
        {
            '    x = x + scatter(heads @ params["out"])': (
                '    whole = lax.all_gather(x, "model", axis=1, tiled=True)\n'
                '    x = whole + heads @ params["out"]  # wrong\n'
                "    x = scatter(x)"
            )
        },
    ),
    Fault(
        "sequence scattered with the batch first",
        "sequence_parallel",
        {
            '    return lax.psum_scatter(x, "model", scatter_dimension=1, tiled=True)': (
                "    tokens = x.reshape(-1, WIDTH)\n"
                '    tokens = lax.psum_scatter(tokens, "model", tiled=True)\n'
                "    return tokens.reshape(len(x), -1, WIDTH)  # wrong"
            )
        },
    ),
    Fault.on_one_line(
        "split gradients averaged over the model axis",
        "sequence_parallel",
        'lax.psum(g, "data") / count',
        'lax.pmean(lax.psum(g, "data"), "model") / count',
    ),
]
