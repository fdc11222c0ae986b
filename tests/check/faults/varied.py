"""Faults in a recommender, swapped views, a Kalman filter and a decoder."""

from tests.check.planting import Fault

FAULTS = [
    Fault.on_one_line(
        "bucket counts of the first tables",
        "recommender",
        "[first + local]",
        "[local]",
    ),
    Fault(
        "tables taken as dealt in turn",
        "recommender",
        {
            '    return rsdist.all_to_all(bags, "data", split_axis=0, concat_axis=1, tiled=True)': (
                '    bags = bags.reshape(rsdist.size("data"), -1, len(tables), WIDTH)\n'
                '    bags = rsdist.all_to_all(bags, "data", split_axis=0, concat_axis=0)\n'
                "    return bags.transpose(1, 2, 0, 3).reshape(-1, TABLES, WIDTH)  # wrong"
            )
        },
    ),
    Fault.on_one_line(
        "mean of weighted means",
        "recommender",
        'rsdist.all_reduce(weight.sum(), "data")',
        'weight.sum() * rsdist.size("data")',
    ),
    Fault.on_one_line(
        "decay counted on each rank",
        "recommender",
        'squared_norm(params["dense"]) / rsdist.size("data")',
        'squared_norm(params["dense"])',
    ),
    Fault.on_one_line(
        "gradients of different tables added",
        "recommender",
        'tables = grads["tables"]',
        'tables = rsdist.all_reduce(grads["tables"], "data")',
    ),
    Fault.on_one_line(
        "norms added instead of squares",
        "recommender",
        'rsdist.all_reduce(squared_norm(tables), "data")',
        'rsdist.all_reduce(jnp.sqrt(squared_norm(tables)), "data") ** 2',
    ),
    Fault(
        "norm taken before the gradients are summed",
        "recommender",
        {
            "    norm = jnp.sqrt(of_tables + squared_norm(dense))": (
                '    of_dense = squared_norm(grads["dense"])  # wrong\n'
                '    norm = jnp.sqrt(of_tables + rsdist.all_reduce(of_dense, "data"))'
            )
        },
    ),
    Fault(
        "metric of one rank",
        "recommender",
        {
            'rsdist.all_reduce((chances.sum(), batch["click"].sum()), "data")': (
                'chances.sum(), batch["click"].sum()  # wrong'
            )
        },
    ),
    Fault(
        "last bucket of gradients is not sent",
        "recommender",
        {
            '    dense = rsdist.all_reduce(grads["dense"], "data")': (
                '    bucket = {name: grads["dense"][name] for name in ("out", "top")}\n'
                '    dense = grads["dense"] | rsdist.all_reduce(bucket, "data")'
            ),
            '@ dense["bottom"])': '@ dense["bottom"])  # wrong',
        },
    ),
    Fault(
        "backward exchange averages",
        "recommender",
        {
            "def look_up(tables, ids):": (
                "@jax.custom_vjp\n"
                "def exchange(x):\n"
                '    return rsdist.all_to_all(x, "data", split_axis=0, concat_axis=1, tiled=True)\n'
                "\n\n"
                "def exchange_back(_, g):\n"
                '    g = rsdist.all_to_all(g, "data", split_axis=1, concat_axis=0, tiled=True)\n'
                '    return (g / rsdist.size("data"),)\n'
                "\n\n"
                "exchange.defvjp(lambda x: (exchange(x), None), exchange_back)\n"
                "\n\n"
                "def look_up(tables, ids):"
            ),
            'rsdist.all_to_all(bags, "data", split_axis=0, concat_axis=1, tiled=True)': (
                "exchange(bags)  # wrong"
            ),
        },
    ),
    Fault.on_one_line(
        "count over all devices",
        "swapped_views",
        'lax.axis_size("data")',
        "lax.axis_size(BOTH)",
    ),
    Fault(
        "unbiased by the local count",
        "swapped_views",
        {
            "    unbiased = variance * count / (count - 1)": (
                "    unbiased = variance / (1 - 1 / h[..., 0].size)  # wrong"
            )
        },
    ),
    Fault(
        "no gradient through the mean of other ranks",
        "swapped_views",
        {
            '    mean = lax.psum(h.sum((0, 1)), "data") / count': (
                "    own = h.sum((0, 1))\n"
                '    mean = (own + lax.stop_gradient(lax.psum(own, "data") - own)) / count  # wrong'
            )
        },
    ),
    Fault.on_one_line(
        "prototypes balanced within a rank",
        "swapped_views",
        'lax.psum(codes.sum(1, keepdims=True), "data")',
        "codes.sum(1, keepdims=True)",
    ),
    Fault.on_one_line(
        "marginal summed over both axes",
        "swapped_views",
        'codes.sum(2, keepdims=True), "model")',
        "codes.sum(2, keepdims=True), BOTH)",
    ),
    Fault.on_one_line(
        "codes scaled by the local batch",
        "swapped_views",
        "return codes * BATCH",
        "return codes * codes.shape[1]",
    ),
    Fault.on_one_line(
        "each rank subtracts its own peak",
        "swapped_views",
        'lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")',
        "lax.stop_gradient(logits).max(-1, keepdims=True)",
    ),
    Fault.on_one_line(
        "entropy of the local usage",
        "swapped_views",
        'lax.pmean(jnp.exp(log_chances).mean((0, 1)), "data")',
        "jnp.exp(log_chances).mean((0, 1))",
    ),
    Fault(
        "summed gradients summed again",
        "swapped_views",
        {
            "    running = 0.5 * running": (
                '    grads["gain"] = lax.psum(grads["gain"], "model")  # wrong\n'
                "    running = 0.5 * running"
            )
        },
    ),
    Fault.on_one_line(
        "cross entropy averaged over the shards",
        "swapped_views",
        "-lax.psum((codes[::-1]",
        "-lax.pmean((codes[::-1]",
    ),
    Fault.on_one_line(
        "halo wraps within the rank",
        "kalman",
        'lax.ppermute(x[:, :1], "site", [(to, source) for source, to in up])',
        "x[:, :1]",
    ),
    Fault.on_one_line(
        "halo sent along the members",
        "kalman",
        'lax.ppermute(x[:, -2:], "site", up)',
        'rsdist.shift(x[:, -2:], "member", offset=1, wrap=True)',
    ),
    Fault.on_one_line(
        "time step agreed over one axis",
        "kalman",
        '("member", "site"), op="max")',
        '"site", op="max")',
    ),
    Fault.on_one_line(
        "one degree of freedom lost on each rank",
        "kalman",
        'rsdist.all_reduce(a.T @ b, "member") / (MEMBERS - 1)',
        'rsdist.all_reduce(a.T @ b / (len(a) - 1), "member", op="mean")',
    ),
    Fault.on_one_line(
        "taper at local sites",
        "kalman",
        "taper(start + jnp.arange(x.shape[1]))",
        "taper(jnp.arange(x.shape[1]))",
    ),
    Fault.on_one_line(
        "station on a border has two owners",
        "kalman",
        "(index < x.shape[1])",
        "(index <= x.shape[1])",
    ),
    Fault.on_one_line(
        "offset from the other axis",
        "kalman",
        'rsdist.rank("site") * x.shape[1]',
        'rsdist.rank("member") * x.shape[1]',
    ),
    Fault(
        "sites perturb one reading differently",
        "kalman",
        {
            "    errors = jax.vmap(": (
                '    keys = keys + rsdist.rank("site").astype("uint32")  # wrong\n'
                "    errors = jax.vmap("
            )
        },
    ),
    Fault(
        "noise added before the sum",
        "kalman",
        {
            "    among = covariance(departures, departures) * taper(STATIONS)\n"
            "    among = among + NOISE**2 * jnp.eye(len(STATIONS))": (
                "    among = departures.T @ departures / (MEMBERS - 1) * taper(STATIONS)\n"
                "    among = among + NOISE**2 * jnp.eye(len(STATIONS))  # wrong\n"
                '    among = rsdist.all_reduce(among, "member")'
            )
        },
    ),
    Fault(
        "helper sums what is already whole",
        "kalman",
        {
            "    among = covariance(departures, departures) * taper(STATIONS)": (
                '    everyone = rsdist.all_gather(departures, "member", tiled=True)\n'
                "    among = covariance(everyone, everyone) * taper(STATIONS)  # wrong"
            )
        },
    ),
    Fault(
        "slots taken as contiguous",
        "decoding",
        {
            "(jnp.arange(pages)[:, None] * page * ranks + rank * page + jnp.arange(page))"
            ".ravel()": "rank * pages * page + jnp.arange(pages * page)  # wrong"
        },
    ),
    Fault(
        "every rank stores the new token",
        "decoding",
        {
            "        is_new = positions[:, None] == lengths": (
                "        slot = lengths // (page * ranks) * page + lengths % page\n"
                "        is_new = jnp.arange(len(slots))[:, None] == slot  # wrong"
            )
        },
    ),
    Fault(
        "sink counted on each rank",
        "decoding",
        {
            'lax.psum(weights.sum(1, keepdims=True), "tp") + jnp.exp(sink - top)': (
                'lax.psum(weights.sum(1, keepdims=True) + jnp.exp(sink - top), "tp")  # wrong'
            )
        },
    ),
    Fault(
        "values of other ranks left out",
        "decoding",
        {
            "weights, cache[:, 1])": "weights, cache[:, 1])  # wrong",
            '(lax.psum(mixed, "tp") / total)': "(mixed / total)",
        },
    ),
    Fault(
        "scale of the shard",
        "decoding",
        {'lax.pmax(jnp.abs(head).max(), "tp") / 7': "jnp.abs(head).max() / 7  # wrong"},
    ),
    Fault.on_one_line(
        "padding masked by local column",
        "decoding",
        "ids < VOCABULARY",
        "jnp.arange(len(ids)) < VOCABULARY",
    ),
    Fault.on_one_line(
        "largest id instead of the id of the largest",
        "decoding",
        "jnp.take_along_axis(candidates, best.argmax(0)[None], 0)[0]",
        "candidates.max(0)",
    ),
    Fault.on_one_line(
        "logarithms of normalizers added",
        "decoding",
        "jax.nn.logsumexp(normalizers, 0)",
        "normalizers.sum(0)",
    ),
    Fault.on_one_line(
        "shards start as if unpadded",
        "decoding",
        "ids = rank * columns",
        "ids = rank * (VOCABULARY // ranks)",
    ),
    Fault(
        "gathered logits reshaped without a transpose",
        "decoding",
        {
            '    normalizers = lax.all_gather(jax.nn.logsumexp(logits, 1), "tp")\n'
            "    return tokens, best.max(0) - jax.nn.logsumexp(normalizers, 0)": (
                '    gathered = lax.all_gather(logits, "tp")\n'
                "    whole = gathered.reshape(BATCH, PADDED)  # wrong\n"
                "    return tokens, best.max(0) - jax.nn.logsumexp(whole, 1)"
            )
        },
    ),
]
