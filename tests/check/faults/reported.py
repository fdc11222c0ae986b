"""Model-written faults on which the checker was tuned.

A comment names the public report that suggested the kind of fault.
"""

from tests.check.planting import Fault

VARIANCE = 'variance = lax.pmean((centred**2).mean(0), "data")'
PENALTY = '1e-3 * (params["out"].astype("float32") ** 2).sum()'
SHIFT = 'k, v = rsdist.shift((k, v), "sequence")'

FAULTS = [
    Fault(
        "variance without the spread between ranks",
        "data_parallel",
        {VARIANCE: 'variance = lax.pmean(h.var(0), "data")  # wrong'},
    ),
    # NetKet 1771: a statistic that changes with the number of ranks.
    Fault(
        "unbiased variance from the count of one rank",
        "data_parallel",
        {
            VARIANCE: f"""{VARIANCE}
    variance = variance * (len(h) / (len(h) - 1))  # wrong"""
        },
    ),
    Fault(
        "weight penalty counted on every rank",
        "data_parallel",
        {
            'total = lax.psum((losses * batch["mask"]).sum(), "data")': (
                'total = (losses * batch["mask"]).sum()'
            ),
            "loss = total / count": f"penalty = {PENALTY}",
            f"return loss + {PENALTY}": (
                'return lax.psum(total / count + penalty, "data")  # wrong'
            ),
        },
    ),
    Fault(
        "gathered negatives carry no gradient",
        "data_parallel",
        {
            "loss = total / count": """\
others = lax.all_gather(lax.stop_gradient(h), "data", tiled=True)  # wrong
    others = lax.dynamic_update_slice_in_dim(others, h, lax.axis_index("data") * len(h), 0)
    contrast = jax.nn.logsumexp((h @ others.T).astype("float32") / 32, axis=1)
    loss = total / count + lax.pmean(contrast.mean(), "data")"""
        },
    ),
    Fault(
        "quantized by the largest value of a shard",
        "fully_sharded",
        {
            'embed = rsdist.all_gather(params["embed"], "data", tiled=True)': """\
shard = params["embed"]
    scale = jnp.abs(shard).max() / 127  # wrong
    shard = shard + lax.stop_gradient(jnp.round(shard / scale) * scale - shard)
    embed = rsdist.all_gather(shard, "data", tiled=True)"""
        },
    ),
    Fault(
        "replicated gain counted on every rank in the norm",
        "fully_sharded",
        {
            'norm = rsdist.global_norm(grads, "data", sharded=SPECS)': """\
squares = sum((g.astype("float32") ** 2).sum() for g in jax.tree.leaves(grads))
    norm = jnp.sqrt(lax.psum(squares, "data"))  # wrong"""
        },
    ),
    Fault(
        "first row frozen in every shard",
        "fully_sharded",
        {
            "loss, grads = gradient(params, batch)": """\
loss, grads = gradient(params, batch)
    grads["embed"] = grads["embed"].at[0].set(0)  # wrong"""
        },
    ),
    # Megatron-LM 7452, first case.
    Fault(
        "labels smoothed over a part of the vocabulary",
        "tensor_parallel",
        {
            "return jnp.log(total) - chosen": """\
uniform = shifted.mean(-1)  # wrong
    return jnp.log(total) - 0.9 * chosen - 0.1 * uniform"""
        },
    ),
    # Megatron-LM 7452, second case.
    Fault(
        "gathered logits given to the split loss",
        "tensor_parallel",
        {
            "return cross_entropy(logits, tokens[:, 1:]).mean()": """\
logits = lax.all_gather(logits, "model", axis=2, tiled=True)  # wrong
    return cross_entropy(logits, tokens[:, 1:]).mean()"""
        },
    ),
    # Megatron-LM 1446: the gradient of a norm's gain differs between ranks.
    Fault(
        "gain shared by all heads gets a part of its gradient",
        "tensor_parallel",
        {
            '"bias": P()}': '"bias": P(), "gain": P()}',
            '"bias": normal(layers, WIDTH, scale=0.3),': """\
"bias": normal(layers, WIDTH, scale=0.3),
        "gain": normal(layers, HEAD),""",
            "q, k, v = jnp.split(qkv, 3, axis=-1)": """\
q, k, v = jnp.split(qkv, 3, axis=-1)
    q = norm(q) * weights["gain"]  # wrong""",
        },
    ),
    Fault(
        "gradients of different shards averaged",
        "tensor_parallel",
        {'lax.pmean(grads, "data")': 'lax.pmean(grads, ("data", "model"))  # wrong'},
    ),
    Fault(
        "values stay while keys go round",
        "ring_attention",
        {SHIFT: 'k = rsdist.shift(k, "sequence")  # wrong'},
    ),
    # TransformerEngine 1557: a ring whose forward pass is right and whose backward pass is not.
    Fault(
        "gradients go round the same way as the blocks",
        "ring_attention",
        {
            "def attend(q, k, v):": """\
@jax.custom_vjp
def pass_on(blocks):
    return rsdist.shift(blocks, "sequence")


def pass_back(_, grads):
    return (rsdist.shift(grads, "sequence"),)  # wrong


pass_on.defvjp(lambda blocks: (pass_on(blocks), None), pass_back)


def attend(q, k, v):""",
            SHIFT: "k, v = pass_on((k, v))",
        },
    ),
    Fault(
        "running sum takes nothing from earlier ranks",
        "ring_attention",
        {
            'y = attend(q, k, x @ params["v"]) @ params["o"]': """\
history = jnp.cumsum(x, axis=0)  # wrong
    mixed = x + history / (positions[:, None] + 1).astype(x.dtype)
    y = attend(q, k, mixed @ params["v"]) @ params["o"]"""
        },
    ),
    Fault(
        "outputs read before the pipeline has filled",
        "pipeline",
        {"finished = outputs[last:]": "finished = outputs[: len(inputs)]  # wrong"},
    ),
    Fault(
        "final norm applied by every stage",
        "pipeline",
        {
            "return lax.scan(layer, x, (layers, depths))[0]": """\
x = lax.scan(layer, x, (layers, depths))[0]
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)  # wrong"""
        },
    ),
    Fault(
        "side input from another microbatch",
        "pipeline",
        {
            "def run_stage(x, layers, stage):": "def run_stage(x, context, layers, stage):",
            '+ weights["b"])': '+ weights["b"] + context)',
            'run_stage(x, params["layers"], stage)': (
                'run_stage(x, context, params["layers"], stage)'
            ),
            "x = jnp.where(stage == 0, new, arrived)": """\
x = jnp.where(stage == 0, new, arrived)
        context = new.mean(0)  # wrong""",
        },
    ),
    Fault(
        "mean over one axis of two",
        "stencil",
        {'u.mean(), AXES, op="mean")': 'u.mean(), "x", op="mean")  # wrong'},
    ),
    Fault(
        "red and black swap on blocks of odd height",
        "stencil",
        {
            "normal(16, 24)": "normal(18, 24)",
            "new = sweep(u, source)": """\
is_red = jnp.indices(u.shape).sum(0) % 2 == 0  # wrong
        new = jnp.where(is_red, sweep(u, source), u)
        new = jnp.where(is_red, new, sweep(new, source))""",
        },
    ),
    Fault(
        "axes swapped in the result's spec",
        "stencil",
        {"(P(*AXES), P(), P())}": '(P("y", "x"), P(), P())}  # wrong'},
    ),
]
