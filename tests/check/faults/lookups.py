"""Faults in a split translator, shallow water and a ring over genomes."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line(
        "query gain gradient not summed",
        "split_translator",
        'enter(params["gain"]))',
        'params["gain"])',
    ),
    line(
        "slopes of the first heads",
        "split_translator",
        'lax.axis_index("model") * q.shape[2] + jnp.arange(q.shape[2])',
        "jnp.arange(q.shape[2])",
    ),
    line(
        "plain sum multiplies the gradient",
        "split_translator",
        'leave(jnp.einsum("bhts,bshe,hed->btd", weights, v, params["out"]))',
        'lax.psum(jnp.einsum("bhts,bshe,hed->btd", weights, v, params["out"]), "model")',
    ),
    line(
        "scores scaled by the rank count",
        "split_translator",
        "q.shape[-1]",
        '(q.shape[-1] / lax.axis_size("model"))',
    ),
    line(
        "norm over the local width",
        "split_translator",
        'hidden.shape[-1] * lax.axis_size("model")',
        "hidden.shape[-1]",
    ),
    line(
        "bias added on every rank",
        "split_translator",
        'params["down"]) + params["bias"]',
        'params["down"] + params["bias"])',
    ),
    line("vocabulary end inclusive", "split_translator", "(ids <", "(ids <="),
    line(
        "local largest logit",
        "split_translator",
        'lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")',
        "lax.stop_gradient(logits).max(-1, keepdims=True)",
    ),
    line(
        "foreign labels not masked",
        "split_translator",
        "leave(picked * is_mine[:, 1:])",
        "leave(picked)",
    ),
    line(
        "smoothing by the mean of local logits",
        "split_translator",
        'leave(logits.sum(-1)) / (rows * lax.axis_size("model"))',
        "logits.mean(-1)",
    ),
    line(
        "tile wraps onto itself",
        "shallow_water",
        'rsdist.halo_exchange(field, "x", axis=0)',
        'jnp.pad(field, [(1, 1), (0, 0)], mode="wrap")',
    ),
    line(
        "halo over the wrong axis",
        "shallow_water",
        'rsdist.halo_exchange(field, "y",',
        'rsdist.halo_exchange(field, "x",',
    ),
    line("spacing from the tile", "shallow_water", '(nx * rsdist.size("x"))', "nx"),
    line("latitude restarts on each tile", "shallow_water", "((column", "((jnp.arange(ny)"),
    line(
        "walls at tile edges",
        "shallow_water",
        "(column == 0) | (column == width",
        "(jnp.arange(ny) == 0) | (jnp.arange(ny) == ny",
    ),
    line(
        "local time step",
        "shallow_water",
        'rsdist.all_reduce(speed.max(), GRID, op="max")',
        "speed.max()",
        {"dx / fastest": 'dx / rsdist.all_reduce(fastest, GRID, op="max")'},
    ),
    line(
        "zonal mean over the whole grid",
        "shallow_water",
        'rsdist.all_reduce(u.mean(0), "x",',
        "rsdist.all_reduce(u.mean(0), GRID,",
    ),
    Fault(
        "corners not exchanged",
        "shallow_water",
        {
            '    field = rsdist.halo_exchange(field, "x", axis=0)\n': (
                '    sides = rsdist.halo_exchange(field, "y", axis=1, wrap=False, mode="edg'
                'e")\n'
                '    ends = rsdist.halo_exchange(field, "x", axis=0)\n'
            ),
            'return rsdist.halo_exchange(field, "y", axis=1, wrap=False, mode="edge")': (
                'return jnp.pad(ends, [(0, 0), (1, 1)], mode="edge").at[1:-1].set(sides)  # wrong'
            ),
        },
    ),
    line(
        "energy of one strip",
        "shallow_water",
        'rsdist.all_reduce(density.astype("float32").sum(), GRID)',
        'rsdist.all_reduce(density.astype("float32").sum(), "x")',
    ),
    line(
        "offset from the wrong side",
        "shallow_water",
        'rsdist.scan(transport.sum(1, keepdims=True), "y", exclusive=True)',
        'rsdist.shift(transport.sum(1, keepdims=True), "y", offset=-1, wrap=False)',
    ),
    line(
        "keys rotated by local position",
        "ring_genome",
        "rotate(k, positions),",
        "rotate(k, jnp.arange(length)),",
    ),
    line("source counted the wrong way", "ring_genome", "(rank -", "(rank +"),
    Fault(
        "contig ids stay at home",
        "ring_genome",
        {
            '        key_contigs = rsdist.shift(key_contigs, "seq")\n': "",
            "key_contigs[:, None, None, :])": "key_contigs[:, None, None, :])  # wrong",
        },
    ),
    line("output not rescaled", "ring_genome", "mixed * decay +", "mixed +"),
    line(
        "ring stops a hop early",
        "ring_genome",
        "range(size):",
        "range(min(size, 1 + WINDOW // length)):",
    ),
    line(
        "contig offset from one neighbour",
        "ring_genome",
        'rsdist.scan(starts.sum(1, keepdims=True), "seq", exclusive=True)',
        'rsdist.shift(starts.sum(1, keepdims=True), "seq", wrap=False)',
    ),
    line(
        "convolution padded on each shard",
        "ring_genome",
        'rsdist.shift(x[:, -2:], "seq", wrap=False)',
        "jnp.zeros_like(x[:, -2:])",
    ),
    line(
        "labels shifted within the shard",
        "ring_genome",
        "jax.nn.one_hot(following(bases),",
        "jax.nn.one_hot(jnp.roll(bases, -1, 1),",
    ),
    line(
        "last base of each shard dropped",
        "ring_genome",
        'length * rsdist.size("seq") - 1',
        "positions[-1]",
    ),
    line(
        "received keys detached",
        "ring_genome",
        "rsdist.shift((k, v),",
        "rsdist.shift(lax.stop_gradient((k, v)),",
    ),
]
