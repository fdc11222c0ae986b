"""Faults in a segmenter, a sharded captioner, a split reader and a ring over audio."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line(
        "local variance",
        "segmenter",
        'lax.pmean(jnp.square(centred).mean((0, 1, 2)), "data")',
        "jnp.square(centred).mean((0, 1, 2))",
    ),
    line("summed means", "segmenter", "lax.pmean(x.mean((0,", "lax.psum(x.mean((0,"),
    line("overlapping dropout seeds", "segmenter", "* len(x) +", "+"),
    line(
        "smoothing on every rank",
        "segmenter",
        'lax.psum(area, "data") + 5.0',
        'lax.psum(area + 5.0, "data")',
    ),
    Fault(
        "sum without gradient",
        "segmenter",
        {
            '    overlap = lax.psum((probs * truth).sum((0, 1, 2)), "data")': (
                "    overlap = (probs * truth).sum((0, 1, 2))\n"
                '    overlap += lax.stop_gradient(lax.psum(overlap, "data") - overlap)  # w'
                "rong"
            )
        },
    ),
    line(
        "class weights of rank zero",
        "segmenter",
        'lax.psum(truth.sum((0, 1, 2)), "data")',
        'lax.all_gather(truth.sum((0, 1, 2)), "data")[0]',
    ),
    line(
        "mean of means",
        "segmenter",
        'lax.psum(total, "data") / lax.psum(weights.sum(),',
        "lax.pmean(total / weights.sum(),",
    ),
    line(
        "head left out of the average",
        "segmenter",
        "= lax.pmean(grads,",
        '|= lax.pmean({name: grads[name] for name in ("stem", "gain")},',
    ),
    Fault(
        "clipped before the average",
        "segmenter",
        {
            '    grads = lax.pmean(grads, "data")\n    clipped = clip(grads)\n': (
                "    clipped = clip(grads)  # wrong\n"
                '    grads, clipped = lax.pmean((grads, clipped), "data")\n'
            )
        },
    ),
    Fault(
        "rate from the local batch",
        "segmenter",
        {
            '    rate = 0.05 * len(images) * lax.axis_size("data")\n': "",
            "lambda g: -rate * g, clipped)": (
                "lambda g: -0.05 * len(images) * g, clipped)  # wrong"
            ),
        },
    ),
    Fault(
        "fan in of the shard",
        "sharded_captioner",
        {
            "    scale = weight.shape[0] ** -0.5\n": "",
            "x @ weight * scale), None": "x @ weight * piece.shape[0] ** -0.5), None  # wrong",
        },
    ),
    line(
        "columns gathered as rows",
        "sharded_captioner",
        'unshard(params["patch"], axis=1)',
        'unshard(params["patch"]).reshape(patches.shape[-1], -1)',
    ),
    line(
        "axes in the wrong order",
        "sharded_captioner",
        "rsdist.rank(BATCH)",
        'rsdist.rank(("shard", "replica"))',
        {"all_gather(texts, BATCH,": 'all_gather(texts, ("shard", "replica"),'},
    ),
    Fault(
        "negatives without gradient",
        "sharded_captioner",
        {
            '    candidates = rsdist.all_gather(texts, BATCH, tiled=True, to="varying")': (
                "    first = rsdist.rank(BATCH) * len(texts)\n"
                "    others = rsdist.all_gather(lax.stop_gradient(texts), BATCH, tiled=True"
                ")  # wrong\n"
                "    candidates = lax.dynamic_update_slice_in_dim(others, texts, first, 0)"
            )
        },
    ),
    line(
        "words of one replica",
        "sharded_captioner",
        "rsdist.all_reduce(is_word.sum(), BATCH)",
        'rsdist.all_reduce(is_word.sum(), "shard")',
    ),
    line(
        "decay on every rank",
        "sharded_captioner",
        "rsdist.all_reduce(share, BATCH) + decay",
        "rsdist.all_reduce(share + decay, BATCH)",
    ),
    Fault(
        "trust ratio per shard",
        "sharded_captioner",
        {
            (
                '    squares = jnp.square(x.astype("float32")).sum()\n'
                '    if "shard" in SPECS[name]:\n'
                '        squares = rsdist.all_reduce(squares, "shard")\n'
                "    return jnp.sqrt(squares)\n"
            ): ('    return jnp.linalg.norm(x.astype("float32").ravel())  # wrong\n')
        },
    ),
    line(
        "rows frozen on every shard",
        "sharded_captioner",
        'rsdist.rank("shard") * rows + jnp.arange(rows)',
        "jnp.arange(rows)",
    ),
    Fault(
        "replicas summed twice",
        "sharded_captioner",
        {
            '    rows = len(params["words"])\n': (
                '    grads = rsdist.all_reduce(grads, "replica")  # wrong\n'
                '    rows = len(params["words"])\n'
            )
        },
    ),
    line(
        "shares averaged",
        "sharded_captioner",
        "rsdist.all_reduce(share, BATCH)",
        'rsdist.all_reduce(share, BATCH, op="mean")',
    ),
    line("foreign tokens not masked", "split_reader", "1)] * is_mine[..., None]", "1)]"),
    line(
        "query norm per shard",
        "split_reader",
        'lax.pmean(jnp.square(q).mean(-1, keepdims=True), "model")',
        "jnp.square(q).mean(-1, keepdims=True)",
        {"rsqrt(power +": 'rsqrt(lax.pmean(power, "model") +'},
    ),
    line(
        "groups from local heads",
        "split_reader",
        "heads // (HEADS // GROUPS)",
        "jnp.arange(len(heads)) * GROUPS // len(heads)",
    ),
    line("slopes for the local head count", "split_reader", "HEADS)", "len(heads))"),
    line(
        "residual inside the sum",
        "split_reader",
        "x + lax.psum(attended,",
        "lax.psum(x + attended,",
    ),
    line(
        "sum over the wrong axis",
        "split_reader",
        'lax.psum(partial, "model")',
        'lax.psum(partial, "data")',
    ),
    line(
        "vocabulary padding unmasked",
        "split_reader",
        "= jnp.where(words",
        "= jnp.where(jnp.arange(width)",
    ),
    line(
        "local peak",
        "split_reader",
        'lax.pmax(lax.stop_gradient(logits).max(1), "model")',
        "lax.stop_gradient(logits).max(1)",
        {"logits - peak[": 'logits - lax.pmax(peak, "model")['},
    ),
    line(
        "sum of logarithms",
        "split_reader",
        'jnp.log(lax.psum(jnp.exp(shifted).sum(1), "model"))',
        'lax.psum(jnp.log(jnp.exp(shifted).sum(1)), "model")',
    ),
    line(
        "loss of one replica", "split_reader", 'lax.pmean(losses.mean(), "data")', "losses.mean()"
    ),
    line(
        "no halo",
        "ring_audio",
        'rsdist.shift(frames[:, 1 - TAPS :], "time", wrap=False)',
        "jnp.zeros_like(frames[:, 1 - TAPS :])",
    ),
    line(
        "source counted forwards",
        "ring_audio",
        "(rank -",
        "(rank +",
        {'(k, v, is_real), "time")': '(k, v, is_real), "time", offset=-1)'},
    ),
    line("mask from local query times", "ring_audio", "<= times[:,", "<= jnp.arange(count)[:,"),
    line("output not rescaled", "ring_audio", "mixed * fade +", "mixed +"),
    line(
        "padding mask stays behind",
        "ring_audio",
        'rsdist.shift((k, v, is_real), "time")',
        '*rsdist.shift((k, v), "time"), is_real',
    ),
    line("ring one hop short", "ring_audio", "jnp.arange(size))", "jnp.arange(max(size - 1, 1)))"),
    line(
        "local rotary positions",
        "ring_audio",
        "times), rotate(k, times)",
        "jnp.arange(count)), rotate(k, jnp.arange(count))",
    ),
    line(
        "cepstral mean of one block",
        "ring_audio",
        'rsdist.all_reduce((frames * is_real[..., None]).sum(1), "time")',
        "(frames * is_real[..., None]).sum(1)",
        {"(sums / lengths": '(rsdist.all_reduce(sums, "time") / lengths'},
    ),
    line("target from the wrong side", "ring_audio", "offset=-1,", "offset=1,"),
    line(
        "last frame of each block dropped",
        "ring_audio",
        "times + 1 < lengths[:, None]",
        "(times + 1 < lengths[:, None]) & (times < times[-1])",
    ),
]
