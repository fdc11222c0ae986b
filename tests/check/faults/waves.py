"""Model-written faults in a language head, exchanged heads, diffusion and waves."""

from tests.check.planting import Fault

FAULTS = [
    Fault(
        "foreign tokens read the first row",
        "language_head",
        {
            "    is_here = (rows >= 0) & (rows < len(table))": (
                "    is_here = rows < len(table)  # wrong"
            ),
        },
    ),
    Fault(
        "vocabulary split as if unpadded",
        "language_head",
        {
            '    rows = tokens - rsdist.rank("vocab") * len(table)': (
                '    rows = tokens - rsdist.rank("vocab") * (WORDS //'
                ' rsdist.size("vocab"))  # wrong'
            )
        },
    ),
    Fault(
        "targets shifted within a shard",
        "language_head",
        {
            "    targets = following(tokens)": (
                "    targets = jnp.pad(tokens[:, 1:], ((0, 0), (0, 1)))  # wrong"
            ),
        },
    ),
    Fault(
        "padding masked in every shard",
        "language_head",
        {
            "    is_word = words < WORDS": (
                "    is_word = jnp.arange(len(words)) < len(words) - (24 - WORDS)  # wrong"
            ),
        },
    ),
    Fault(
        "exponentials shifted by the local maximum",
        "language_head",
        {
            "    exponentials = jnp.exp(logits - peak[..., None]) * is_word": (
                "    own_peak = lax.stop_gradient(logits).max(-1)  # wrong\n"
                "    exponentials = jnp.exp(logits - own_peak[..., None]) * is_word"
            )
        },
    ),
    Fault(
        "smoothing over the local vocabulary",
        "language_head",
        {
            '    average = rsdist.all_reduce((logits * is_word).sum(-1), "vocab") / WORDS': (
                "    classes = jnp.minimum(logits.shape[-1], WORDS)  # wrong\n"
                '    average = rsdist.all_reduce((logits * is_word).sum(-1), "vocab") / classes'
            )
        },
    ),
    Fault(
        "logarithm before the sum",
        "language_head",
        {
            '    log_z = peak + jnp.log(rsdist.all_reduce(exponentials.sum(-1), "vocab"))': (
                "    logs = jnp.log(exponentials.sum(-1))  # wrong\n"
                '    log_z = peak + rsdist.all_reduce(logs, "vocab")'
            )
        },
    ),
    Fault(
        "mean of the means of shards",
        "language_head",
        {
            '    count = rsdist.all_reduce(mask.sum(), "seq")': (
                '    count = mask.sum() * rsdist.size("seq")  # wrong'
            ),
            '.sum(), "seq") / count': '.sum() / count, "seq")',
        },
    ),
    Fault(
        "replicated gain counted twice in the norm",
        "language_head",
        {
            (
                '    split = rsdist.all_reduce(squares["table"] + squares["head"], "vocab")\n'
                '    norm = jnp.sqrt(split + squares["gain"])'
            ): (
                '    own = squares["table"] + squares["head"] + squares["gain"]  # wrong\n'
                '    norm = jnp.sqrt(rsdist.all_reduce(own, "vocab"))'
            )
        },
    ),
    Fault(
        "summed gradient summed again",
        "language_head",
        {
            "    squares = {name": (
                '    grads["gain"] = rsdist.all_reduce(grads["gain"], "seq")  # wrong\n'
                "    squares = {name"
            )
        },
    ),
    Fault(
        "slopes of the first heads on every rank",
        "head_exchange",
        {
            '    numbers = lax.axis_index("seq") * heads + jnp.arange(heads)': (
                "    numbers = jnp.arange(heads)  # wrong"
            ),
        },
    ),
    Fault(
        "slopes from the local number of heads",
        "head_exchange",
        {
            "    slopes = 2 ** (-8 * (numbers + 1) / HEADS)": (
                "    slopes = 2 ** (-8 * (numbers + 1) / heads)  # wrong"
            ),
        },
    ),
    Fault(
        "amax averaged",
        "head_exchange",
        {
            '    amax = lax.pmax(jnp.abs(lax.stop_gradient(x)).max(), "seq")': (
                '    amax = lax.pmean(jnp.abs(lax.stop_gradient(x)).max(), "seq")  # wrong'
            ),
        },
    ),
    Fault(
        "local scale undone after the exchange",
        "head_exchange",
        {
            '    amax = lax.pmax(jnp.abs(lax.stop_gradient(x)).max(), "seq")': (
                "    amax = jnp.abs(lax.stop_gradient(x)).max()  # wrong"
            ),
            "jnp.stack([q_unit, k_unit])": 'lax.pmax(jnp.stack([q_unit, k_unit]), "seq")',
        },
    ),
    Fault(
        "tokens interleaved after the exchange",
        "head_exchange",
        {
            "    v = to_heads(v)": (
                '    v = v.reshape(len(v), lax.axis_size("seq"), -1, WIDTH)\n'
                '    v = lax.all_to_all(v, "seq", 1, 1)\n'
                "    v = v.reshape(-1, *v.shape[2:])  # wrong"
            )
        },
    ),
    Fault(
        "heads return in reverse rank order",
        "head_exchange",
        {
            '    mixed = lax.all_to_all(mixed, "seq", 0, 1, tiled=True)': (
                '    size = lax.axis_size("seq")\n'
                "    pieces = lax.all_to_all(mixed.reshape(size, -1, *mixed.shape[1:]),"
                ' "seq", 0, 0)\n'
                "    mixed = jnp.concatenate(list(pieces)[::-1], 1)  # wrong"
            )
        },
    ),
    Fault(
        "causal window of the local length",
        "head_exchange",
        {
            "def attend(q, k, v):": "def attend(q, k, v, window):",
            "    weights = jax.nn.softmax(jnp.where(distance >= 0, scores, -1e9))": (
                "    is_seen = (distance >= 0) & (distance < window)  # wrong\n"
                "    weights = jax.nn.softmax(jnp.where(is_seen, scores, -1e9))"
            ),
            "mixed = attend(q, k, v)": "mixed = attend(q, k, v, len(x))",
        },
    ),
    Fault(
        "head width from the local heads",
        "head_exchange",
        {
            '    scores = jnp.einsum("qhd,khd->hqk", q, k).astype("float32") / WIDTH**0.5': (
                '    scores = jnp.einsum("qhd,khd->hqk", q, k).astype("float32") / (64'
                " // heads) ** 0.5  # wrong"
            )
        },
    ),
    Fault(
        "means of shards summed",
        "head_exchange",
        {
            '    return lax.pmean(errors.mean(), "seq"), jnp.stack([q_unit, k_unit])': (
                '    return lax.psum(errors.mean(), "seq"), jnp.stack([q_unit, k_unit])  # wrong'
            ),
        },
    ),
    Fault(
        "no gradient through other ranks' keys",
        "head_exchange",
        {
            "    k = to_heads(k) * k_unit": (
                '    start, own = lax.axis_index("seq") * len(k), k\n'
                '    k = lax.all_gather(lax.stop_gradient(own), "seq", tiled=True)  # wrong\n'
                "    k = lax.dynamic_update_slice_in_dim(k, own, start, 0)\n"
                '    heads = KEY_HEADS // lax.axis_size("seq")\n'
                '    k = lax.dynamic_slice_in_dim(k, lax.axis_index("seq") * heads,'
                " heads, 1) * k_unit"
            )
        },
    ),
    Fault(
        "the same noise on every rank",
        "diffusion",
        {
            "    keys = jax.vmap(jax.random.fold_in, (None, 0))(noise_key, numbers)": (
                "    keys = jax.vmap(jax.random.fold_in, (None, 0))(noise_key,"
                " jnp.arange(len(x)))  # wrong"
            )
        },
    ),
    Fault(
        "shared seed offset by the rank",
        "diffusion",
        {
            "    time_key, noise_key = jax.random.split(jax.random.key(seed))": (
                "    time_key, noise_key = jax.random.split(jax.random.key(seed +"
                ' lax.axis_index("data")))  # wrong'
            )
        },
    ),
    Fault(
        "strata of the local batch",
        "diffusion",
        {
            "    t = (offset + numbers * STEPS // total) % STEPS": (
                "    t = (offset + numbers * STEPS // len(x)) % STEPS  # wrong"
            ),
        },
    ),
    Fault(
        "mean squares summed",
        "diffusion",
        {
            '    spread = jnp.sqrt(lax.pmean((x**2).mean(), "data"))': (
                '    spread = jnp.sqrt(lax.psum((x**2).mean(), "data"))  # wrong'
            ),
        },
    ),
    Fault(
        "weights normalised on each rank",
        "diffusion",
        {
            '    weights = weights / lax.pmean(weights.mean(), "data")': (
                "    weights = weights / weights.mean()  # wrong"
            ),
        },
    ),
    Fault(
        "clipped before the mean",
        "diffusion",
        {
            (
                '    grads = lax.pmean(grads, "data")\n'
                "    grads = jax.tree.map(lambda g: jnp.clip(g, -0.15, 0.15), grads)"
            ): (
                "    grads = jax.tree.map(lambda g: jnp.clip(g, -0.15, 0.15), grads)  # wrong\n"
                '    grads = lax.pmean(grads, "data")'
            )
        },
    ),
    Fault(
        "time embedding left out of the mean",
        "diffusion",
        {
            '    grads = lax.pmean(grads, "data")': (
                '    grads |= lax.pmean({name: grads[name] for name in ("up", "out")}, "data")'
            ),
            '[:, None] * params["time"]': '[:, None] * params["time"]  # wrong',
        },
    ),
    Fault(
        "half life counted in local examples",
        "diffusion",
        {
            '    decay = 0.5 ** (len(x) * lax.axis_size("data") / HALF_LIFE)': (
                "    decay = 0.5 ** (len(x) / HALF_LIFE)  # wrong"
            ),
        },
    ),
    Fault(
        "histogram of one rank",
        "diffusion",
        {'    counts = lax.psum(bins.sum(0), "data")': "    counts = bins.sum(0)  # wrong"},
    ),
    Fault(
        "minimum of the maxima",
        "diffusion",
        {
            '    worst = lax.pmax(errors.max(), "data")': (
                '    worst = lax.pmin(errors.max(), "data")  # wrong'
            ),
        },
    ),
    Fault(
        "free surface on every rank",
        "waves",
        {"    above = jnp.where(is_top, -u[:1], above)": "    above = -u[:1]  # wrong"},
    ),
    Fault(
        "bottom taken for the first rank",
        "waves",
        {
            '    is_bottom = rsdist.rank("z") == rsdist.size("z") - 1': (
                '    is_bottom = rsdist.rank("z") == 0  # wrong'
            ),
        },
    ),
    Fault(
        "halo sent along the other axis",
        "waves",
        {
            '    left = rsdist.shift(u[:, -1:], "x", wrap=False)': (
                '    left = rsdist.shift(u[:, -1:], "z", wrap=False)  # wrong'
            ),
        },
    ),
    Fault(
        "halo from the far edge",
        "waves",
        {
            '    right = rsdist.shift(u[:, :1], "x", offset=-1, wrap=False)': (
                '    right = rsdist.shift(u[:, -1:], "x", offset=-1, wrap=False)  # wrong'
            ),
        },
    ),
    Fault(
        "halo without a gradient",
        "waves",
        {
            '    below = rsdist.shift(u[:1], "z", offset=-1, wrap=False)': (
                '    below = rsdist.shift(lax.stop_gradient(u[:1]), "z", offset=-1,'
                " wrap=False)  # wrong"
            )
        },
    ),
    Fault(
        "time step from one axis",
        "waves",
        {
            (
                '    fastest = rsdist.all_reduce(lax.stop_gradient(speed).max(), ("z",'
                ' "x"), op="max")'
            ): (
                '    fastest = rsdist.all_reduce(lax.stop_gradient(speed).max(), "x",'
                ' op="max")  # wrong'
            )
        },
    ),
    Fault(
        "sponge at the edges of every block",
        "waves",
        {
            "    to_side = jnp.minimum(columns, LENGTH - 1 - columns)": (
                "    to_side = jnp.minimum(jnp.arange(width), jnp.arange(width)[::-1])  # wrong"
            ),
        },
    ),
    Fault(
        "source injected by every rank",
        "waves",
        {
            "    source = (rows == SOURCE[0])[:, None] & (columns == SOURCE[1])": (
                "    source = jnp.zeros((height, width), bool).at[SOURCE].set(True)  # wrong"
            ),
        },
    ),
    Fault(
        "column offset from the height",
        "waves",
        {
            '    columns = rsdist.rank("x") * width + jnp.arange(width)': (
                '    columns = rsdist.rank("x") * height + jnp.arange(width)  # wrong'
            ),
        },
    ),
    Fault(
        "traces averaged over depth",
        "waves",
        {
            '        trace = rsdist.all_reduce((after * is_receiver).sum(0), "z")': (
                '        trace = rsdist.all_reduce((after * is_receiver).sum(0), "z",'
                ' op="mean")  # wrong'
            )
        },
    ),
]
