"""Model-written faults, fourteen of them in a policy gradient and a particle mesh."""

from tests.check.planting import Fault

FAULTS = [
    Fault(
        "variance within ranks only",
        "policy",
        {
            "    squares = (x - mean) ** 2 * live": (
                "    squares = (x - (x * live).sum() / live.sum()) ** 2 * live  # wrong"
            )
        },
    ),
    # As in https://github.com/deepspeedai/DeepSpeed/issues/490.
    Fault.on_one_line(
        "trust ratio of a partition", "policy", 'lax.psum(squares, "data")', "squares"
    ),
    Fault.on_one_line(
        "partitions start as if unpadded",
        "policy",
        'lax.axis_index("data") * length',
        'lax.axis_index("data") * (COUNT // lax.axis_size("data"))',
    ),
    Fault.on_one_line(
        "shares of a global mean averaged again",
        "policy",
        'lax.psum_scatter(gradient, "data", tiled=True)',
        'lax.psum_scatter(gradient, "data", tiled=True) / lax.axis_size("data")',
    ),
    Fault(
        "each rank decides to drop a spike",
        "policy",
        {
            "    momentum = 0.9 * momentum + gradient": (
                "    is_spike = jnp.abs(gradient).max() > 0.2  # wrong\n"
                "    momentum = jnp.where(is_spike, momentum, 0.9 * momentum + gradient)"
            )
        },
    ),
    Fault.on_one_line(
        "buckets scattered one by one",
        "policy",
        '(gradient, "data", tiled=True)',
        '(gradient.reshape(3, -1), "data", scatter_dimension=1, tiled=True).ravel()',
    ),
    Fault(
        "updated partitions never gathered",
        "policy",
        {
            '    flat = lax.all_gather(weights, "data", tiled=True)': (
                '    flat, start = jnp.pad(flat, (0, PADDED - COUNT)), lax.axis_index("data")\n'
                "    flat = lax.dynamic_update_slice(flat, weights, [start * len(weights)])"
                "  # wrong"
            )
        },
    ),
    Fault.on_one_line(
        "nyquist frequency of the local width",
        "particle_mesh",
        "columns < COLUMNS // 2",
        "columns < width // 2",
    ),
    Fault.on_one_line(
        "every rank clears a zero mode",
        "particle_mesh",
        "jnp.where(squares == 0, 0, -1 / jnp.maximum(squares, 1))",
        "(-1 / jnp.maximum(squares, 1)).at[0, 0].set(0)",
    ),
    Fault(
        "transform along the split axis",
        "particle_mesh",
        {
            "    half = jnp.fft.fft(density, axis=1)": "    half = jnp.fft.fft2(density)  # wrong",
            "spectrum = jnp.fft.fft(half, axis=0)": "spectrum = half",
        },
    ),
    Fault(
        "transposed blocks unpacked in the wrong order",
        "particle_mesh",
        {
            '    half = rsdist.all_to_all(half, "slab", split_axis=0, concat_axis=1, tiled=True)': (
                '    blocks = half.reshape(rsdist.size("slab"), -1, width)\n'
                '    blocks = rsdist.all_to_all(blocks, "slab")\n'
                "    half = blocks.reshape(-1, COLUMNS)  # wrong"
            )
        },
    ),
    Fault(
        "mass on other slabs is dropped",
        "particle_mesh",
        {
            '    density = rsdist.reduce_scatter(deposit, "slab", tiled=True)': (
                '    height = ROWS // rsdist.size("slab")\n'
                '    density = lax.dynamic_slice_in_dim(deposit, rsdist.rank("slab") * height, '
                "height)  # wrong"
            )
        },
    ),
    Fault(
        "periodic seam left open",
        "particle_mesh",
        {
            '    padded = rsdist.halo_exchange(phi, "slab")': (
                '    if rsdist.size("slab") == 1:\n'
                '        padded = jnp.pad(phi, [(1, 1), (0, 0)], mode="wrap")\n'
                "    else:\n"
                '        padded = rsdist.halo_exchange(phi, "slab", wrap=False)  # wrong'
            )
        },
    ),
    Fault.on_one_line("time step from the calmest rank", "particle_mesh", 'op="max"', 'op="min"'),
    Fault(
        "ranks of unequal counts weighted alike",
        "data_parallel",
        {
            '    total = lax.psum((losses * batch["mask"]).sum(), "data")\n'
            '    count = lax.psum(batch["mask"].sum(), "data")\n'
            "    loss = total / count": (
                '    own = (losses * batch["mask"]).sum() / batch["mask"].sum()  # wrong\n'
                '    loss = lax.pmean(own, "data")'
            )
        },
    ),
    Fault(
        "unbiased variance by the local batch",
        "data_parallel",
        {
            "    return centred * lax.rsqrt": (
                "    correction = len(h) / (len(h) - 1)\n"
                "    variance = variance * correction  # wrong\n"
                "    return centred * lax.rsqrt"
            )
        },
    ),
    Fault(
        "summed gradients summed again",
        "data_parallel",
        {"    clipped, _ =": '    grads = lax.psum(grads, "data")  # wrong\n    clipped, _ ='},
    ),
    # As in https://github.com/deepspeedai/DeepSpeed/issues/8475.
    Fault(
        "norms of shards averaged",
        "fully_sharded",
        {
            '    norm = rsdist.global_norm(grads, "data", sharded=SPECS)': (
                '    squares = sum((g.astype("float32") ** 2).sum() for g in '
                "jax.tree.leaves(grads))\n"
                '    norm = lax.pmean(jnp.sqrt(squares), "data")  # wrong'
            )
        },
    ),
    Fault(
        "weights gathered with another rank's scale",
        "fully_sharded",
        {
            '    embed = rsdist.all_gather(params["embed"], "data", tiled=True)': (
                '    scale = lax.stop_gradient(jnp.abs(params["embed"]).max())  # wrong\n'
                '    embed = rsdist.all_gather(params["embed"] / scale, "data", tiled=True) * scale'
                "  # wrong"
            )
        },
    ),
    Fault(
        "shards orthogonalized alone",
        "fully_sharded",
        {
            "    return loss, clipped": (
                '    g = clipped["head"] * 2\n'
                "    gram = g.T @ g  # wrong\n"
                '    clipped["head"] = 1.5 * g - 0.5 * g @ gram\n'
                "    return loss, clipped"
            )
        },
    ),
    Fault(
        "fused gate split on each rank",
        "tensor_parallel",
        {
            '    hidden = jax.nn.gelu(enter(x) @ weights["up"])': (
                '    gate, value = jnp.split(enter(x) @ weights["up"], 2, axis=-1)  # wrong\n'
                "    hidden = jax.nn.silu(gate) * value"
            ),
            "normal(layers, WIDTH, 32, scale=0.25)": "normal(layers, WIDTH, 64, scale=0.25)",
        },
    ),
    # As in https://github.com/NVIDIA/Megatron-LM/issues/7452.
    Fault(
        "gradient of a gain for all heads not summed",
        "tensor_parallel",
        {
            '"bias": P()}': '"bias": P(), "gain": P()}',
            '"bias": normal(': '"gain": normal(layers, HEAD),\n        "bias": normal(',
            "    return join(heads.reshape": (
                '    heads = norm(heads) * weights["gain"]  # wrong\n    return join(heads.reshape'
            ),
        },
    ),
    Fault(
        "labels smoothed over the local vocabulary",
        "tensor_parallel",
        {
            "    return jnp.log(total) - chosen": (
                "    uniform = shifted.mean(-1)  # wrong\n"
                "    return jnp.log(total) - 0.9 * chosen - 0.1 * uniform"
            )
        },
    ),
    Fault.on_one_line(
        "plain sum whose transpose sums too",
        "tensor_parallel",
        'join(hidden @ weights["down"])',
        'lax.psum(hidden @ weights["down"], "model")',
    ),
    Fault(
        "blocks travel against their positions",
        "ring_attention",
        {
            "% size * length + jnp.arange(length)": "% size * length + jnp.arange(length)  # wrong",
            'shift((k, v), "sequence")': 'shift((k, v), "sequence", offset=-1)  # wrong',
        },
    ),
    Fault.on_one_line(
        "targets shifted after the split",
        "ring_attention",
        'rsdist.halo_exchange(x, "sequence", wrap=False)[2:]',
        "jnp.pad(x[1:], [(0, 1), (0, 0)])",
    ),
    Fault(
        "penalty counts the bubbles",
        "pipeline",
        {
            "    finished = outputs[last:]": (
                '    is_last = (stage == last).astype("float32")\n'
                '    sizes = (outputs.astype("float32") ** 2).mean((1, 2))\n'
                "    penalty = sizes.sum() / len(inputs)  # wrong\n"
                '    penalty = rsdist.all_reduce(is_last * penalty, "stage")\n'
                "    finished = outputs[last:]"
            ),
            "    return (errors**2).mean()": "    return (errors**2).mean() + 0.5 * penalty",
        },
    ),
    Fault(
        "final norm on every stage",
        "pipeline",
        {
            "    return lax.scan(layer, x, (layers, depths))[0]": (
                "    x = lax.scan(layer, x, (layers, depths))[0]\n"
                "    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-2)  # wrong"
            )
        },
    ),
    Fault(
        "corners of the halo not exchanged",
        "stencil",
        {
            '    padded = rsdist.halo_exchange(padded, "y", axis=1, wrap=True)': (
                '    sides = rsdist.halo_exchange(u, "y", axis=1, wrap=True)\n'
                "    sides = jnp.pad(sides, [(1, 1), (0, 0)])  # wrong\n"
                "    padded = jnp.hstack([sides[:, :1], padded, sides[:, -1:]])"
            ),
            "    return (vertical + horizontal + source) / 5": (
                "    diagonal = padded[:-2, :-2] + padded[2:, 2:]\n"
                "    return (vertical + horizontal + diagonal + source) / 7"
            ),
        },
    ),
    Fault(
        "coordinate from the other mesh axis",
        "stencil",
        {
            'rsdist.rank("x") * height + jnp.arange(height)': (
                'rsdist.rank("y") * height + jnp.arange(height)  # wrong'
            )
        },
    ),
]
