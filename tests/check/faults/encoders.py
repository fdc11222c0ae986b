"""Faults in a tagger, a sharded recurrence, split attention and a ring encoder."""

from functools import partial

from tests.check.planting import Fault

tagger = partial(Fault.on_one_line, model="tagger")
recurrence = partial(Fault.on_one_line, model="sharded_recurrence")
attention = partial(Fault.on_one_line, model="split_attention")
encoder = partial(Fault.on_one_line, model="ring_encoder")

FAULTS = [
    tagger(
        "batch mean of own sentences",
        old="lax.psum((x * mask[..., None]).sum((0, 1)), AXES) / tokens",
        new="(x * mask[..., None]).sum((0, 1)) / mask.sum()",
    ),
    tagger(
        "bessel correction from own tokens",
        old="variance * tokens / (tokens - 1)",
        new="variance * mask.sum() / (mask.sum() - 1)",
    ),
    tagger(
        "dropout repeats on each host",
        old="lax.axis_index(AXES)",
        new='lax.axis_index("chip")',
    ),
    tagger(
        "tag counts averaged",
        old="lax.psum(targets.sum((0, 1)), AXES)",
        new="lax.pmean(targets.sum((0, 1)), AXES)",
    ),
    tagger(
        "mean of weighted means",
        old="lax.psum(weighted.sum(), AXES)",
        new="weighted.sum() * lax.axis_size(AXES)",
    ),
    tagger(
        "penalty on every rank",
        old="penalty / lax.axis_size(AXES)",
        new="penalty",
        mends={"penalty = DECAY *": "penalty = DECAY / lax.axis_size(AXES) *"},
    ),
    tagger(
        "gradients stay on their host",
        old="lax.psum(grads, AXES)",
        new='lax.psum(grads, "chip")',
    ),
    Fault(
        "clipped before the sum",
        "tagger",
        {
            "    grads = lax.psum(grads, AXES)\n    grads = clip(grads)\n": (
                "    grads = lax.psum(clip(grads), AXES)  # wrong\n"
            )
        },
    ),
    tagger("seen words summed", old="lax.pmax(seen, AXES)", new="lax.psum(seen, AXES)"),
    tagger(
        "first rank's loss reported",
        old="lax.psum(share, AXES)",
        new="share * lax.axis_size(AXES)",
    ),
    recurrence(
        "bias shards interleaved",
        old='gather(params["bias"])',
        new='gather(params["bias"][:, None], 1).ravel()',
    ),
    recurrence(
        "column lengths of one shard",
        old='rsdist.all_reduce((params["state"] ** 2).sum(0), "shard")',
        new='(params["state"] ** 2).sum(0)',
    ),
    recurrence("scatter sums", old='"shard", op="mean", axis=axis', new='"shard", axis=axis'),
    Fault(
        "own gradient sliced",
        "sharded_recurrence",
        {
            'piece = rsdist.reduce_scatter(grad, "shard", op="mean", axis=axis, tiled=True)': (
                "width = params[name].shape[axis]\n"
                '        start = rsdist.rank("shard") * width\n'
                "        piece = lax.dynamic_slice_in_dim(grad, start, width, axis)  # wrong"
            )
        },
    ),
    Fault(
        "mean after an implicit sum",
        "sharded_recurrence",
        {
            '    weights = lax.pcast(weights, "replica", to="varying")\n': "",
            '"replica", op="mean")': '"replica", op="mean")  # wrong',
        },
        mends={"    weights, hidden,": '    lax.pcast(weights, "replica", to="varying"), hidden,'},
    ),
    recurrence(
        "pieces averaged over all ranks",
        old='all_reduce(piece, "replica",',
        new="all_reduce(piece, BATCH,",
    ),
    recurrence(
        "rows frozen in every shard",
        old='rsdist.rank("shard") * len(params["head"]) + jnp.arange',
        new="jnp.arange",
    ),
    recurrence(
        "norms of shards added",
        old='jnp.sqrt(rsdist.all_reduce(squares, "shard"))',
        new='rsdist.all_reduce(jnp.sqrt(squares), "shard")',
    ),
    recurrence("peak taken over replicas", old='"shard", op="max"', new='"replica", op="max"'),
    recurrence(
        "carried state split in another order",
        old="in_specs = SPECS, P(BATCH),",
        new='in_specs = SPECS, P(("shard", "replica")),',
    ),
    attention(
        "heads numbered by the data rank",
        old='lax.axis_index("model")',
        new='lax.axis_index("data")',
    ),
    attention(
        "slopes from own head count", old="(heads + 1) / HEADS", new="(heads + 1) / local_heads"
    ),
    attention(
        "score scale from the shard's width",
        old="* DEPTH**-0.5",
        new="* (local_heads * DEPTH / HEADS) ** -0.5",
    ),
    Fault(
        "norm statistic has no backward sum",
        "split_attention",
        {'squares = lax.psum(squares, "model")': "squares = sum_over_heads(squares)  # wrong"},
        mends={"lax.rsqrt(squares /": "lax.rsqrt(copy_to_heads(squares) /"},
    ),
    attention(
        "shared gain's gradient left partial",
        old='copy_to_heads(params["gain"])',
        new='params["gain"]',
        mends={"pmean(grads,": 'pmean(grads | {"gain": lax.psum(grads["gain"], "model")},'},
    ),
    attention(
        "copy before the shared projection",
        old='copy_to_heads(x @ params["kv"])',
        new='copy_to_heads(x) @ params["kv"]',
        mends={"pmean(grads,": 'pmean(grads | {"kv": lax.psum(grads["kv"], "model")},'},
    ),
    Fault(
        "output bias added before the sum",
        "split_attention",
        {
            'mixed @ params["out"]': 'mixed @ params["out"] + params["bias"]  # wrong',
            'y = x + y + params["bias"]': "y = x + y",
        },
    ),
    Fault(
        "output sum repeated in backward",
        "split_attention",
        {
            "lambda _, g: (g,))": 'lambda _, g: (lax.psum(g, "model"),))  # wrong',
            "y = sum_over_heads(partial)": "y = sum_over_heads(partial)  # wrong",
        },
    ),
    attention(
        "head gradients averaged together",
        old='lax.pmean(grads, "data")',
        new='lax.pmean(grads, ("data", "model"))',
    ),
    Fault(
        "shared weights recounted in the norm",
        "split_attention",
        {
            'split = lax.psum(squares["q"] + squares["out"], "model")': (
                'total = lax.psum(sum(squares.values()), "model")  # wrong'
            ),
            'split + squares["kv"] + squares["gain"] + squares["bias"]': "total",
        },
    ),
    encoder(
        "zeros before every block",
        old='rsdist.shift(x[:, -1:], "ring", wrap=False)',
        new="jnp.zeros_like(x[:, -1:])",
    ),
    encoder("halo from the far edge", old="rsdist.shift(x[:, :1],", new="rsdist.shift(x[:, -1:],"),
    encoder(
        "source counted the other way",
        old="(rank - hop) % size",
        new="(rank + hop) % size",
    ),
    Fault(
        "values stay home",
        "ring_encoder",
        {'k, v = rsdist.shift((k, v), "ring")': 'k = rsdist.shift(k, "ring")  # wrong'},
        mends={"is_real = rsdist.shift(is_real,": "v, is_real = rsdist.shift((v, is_real),"},
    ),
    encoder(
        "padding mask goes against the keys",
        old='rsdist.shift(is_real, "ring")',
        new='rsdist.shift(is_real, "ring", offset=-1)',
    ),
    encoder("denominator not rescaled", old="total * rescale +", new="total +"),
    encoder(
        "no gradient through visiting blocks",
        old='rsdist.shift((k, v), "ring")',
        new='rsdist.shift(lax.stop_gradient((k, v)), "ring")',
    ),
    encoder(
        "lengths compared with block positions",
        old="positions < lengths",
        new="jnp.arange(x.shape[1]) < lengths",
    ),
    encoder(
        "first token of every block",
        old='rsdist.broadcast(encoded[:, 0], "ring")',
        new='lax.pmean(encoded[:, 0], "ring")',
    ),
    encoder(
        "losses of replicas added", old="lax.pmean(losses.mean()", new="lax.psum(losses.mean()"
    ),
]
