"""Model-written faults, five of them in a recurrence, on which the checker was tuned."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line(
        "each block starts from the old state",
        "state_space",
        'jnp.stack(borders)[rsdist.rank("sequence")]',
        "memory",
    ),
    line("halo from the wrong end", "state_space", "x[:, -2:]", "x[:, :2]"),
    line(
        "no gradient through the gather",
        "state_space",
        "(kept[:, -1], added[:, -1])",
        "lax.stop_gradient((kept[:, -1], added[:, -1]))",
    ),
    line(
        "last state averaged over the blocks",
        "state_space",
        "return states, borders[-1]",
        'return states, rsdist.all_reduce(states[:, -1], "sequence", op="mean")',
    ),
    line(
        "divisor leaves out an axis",
        "state_space",
        'AXES, op="mean")',
        'AXES) / rsdist.size("data")',
    ),
    line("mean of local variances", "data_parallel", "(centred**2).mean(0)", "h.var(0)"),
    # As in netket/netket#2229.
    Fault(
        "gradient summed by JAX and by hand",
        "data_parallel",
        {"    clipped, _ =": '    grads = lax.psum(grads, "data")  # wrong\n    clipped, _ ='},
    ),
    Fault(
        "mean of means over unequal counts",
        "data_parallel",
        {
            'lax.psum((losses * batch["mask"]).sum(), "data")': '(losses * batch["mask"]).sum()',
            'lax.psum(batch["mask"].sum(), "data")': 'batch["mask"].sum()',
            "total / count": 'lax.pmean(total / count, "data")  # wrong',
        },
    ),
    Fault(
        "norm counts copies of a whole leaf",
        "fully_sharded",
        {
            'norm = rsdist.global_norm(grads, "data", sharded=SPECS)': (
                "squares = sum((g**2).sum() for g in jax.tree.leaves(grads))  # wrong\n"
                '    norm = jnp.sqrt(rsdist.all_reduce(squares, "data"))'
            )
        },
    ),
    line(
        "shards interleaved by a reshape",
        "fully_sharded",
        'rsdist.unshard(params["head"], SPECS["head"], "data")',
        'rsdist.all_gather(params["head"], "data", axis=1).reshape(-1, 4)',
    ),
    # As in the review of NovaSky-AI/SkyRL#1886.
    line("gradient of the head's input not summed", "tensor_parallel", "enter(norm(x))", "norm(x)"),
    # As in NVIDIA/Megatron-LM#7452.
    Fault(
        "gathered logits in the split cross entropy",
        "tensor_parallel",
        {
            "    return cross_entropy(": (
                '    logits = lax.all_gather(logits, "model", axis=2, tiled=True)\n'
                "    return cross_entropy("
            ),
            "join(jnp.exp(shifted).sum(-1))": "join(jnp.exp(shifted).sum(-1))  # wrong",
        },
    ),
    line(
        "head size from the local count of heads",
        "tensor_parallel",
        "HEAD**0.5",
        "(WIDTH // q.shape[2]) ** 0.5",
    ),
    line("mask follows the ring backwards", "ring_attention", "rank - moves", "rank + moves"),
    # As in ROCm/aiter#3334. A softmax ignores the shift only if all keys share it.
    Fault(
        "keys centred by block",
        "ring_attention",
        {"    y = attend(": "    k = k - k.mean(0)  # wrong\n    y = attend("},
    ),
    line("earlier blocks not rescaled", "ring_attention", "output * rescale", "output"),
    line("depth offset in stages instead of layers", "pipeline", "stage * count", "stage"),
    line("bubble cut from the wrong end", "pipeline", "outputs[last:]", "outputs[: len(inputs)]"),
    line(
        "second halo over the first axis", "stencil", '(padded, "y", axis=1', '(padded, "x", axis=1'
    ),
    line("maximum left to the default op", "stencil", 'u.max(), AXES, op="max"', "u.max(), AXES"),
]
