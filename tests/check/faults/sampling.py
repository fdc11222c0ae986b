"""Model-written faults, many in sampling and retrieval, on which the checker was tuned.

Where a comment names a public report, the fault is of the kind reported there.
"""

from tests.check.planting import Fault

line = Fault.on_one_line


def lines(*texts, depth=1):
    """Joins lines to stand where a statement began, at that depth of indentation."""
    return ("\n" + "    " * depth).join(texts)


MONTE_CARLO = [
    line(
        "every rank draws the same numbers",
        "monte_carlo",
        'rsdist.rank("chains") * len(spins) + jnp.arange(len(spins))',
        "jnp.arange(len(spins))",
    ),
    line(
        "error bar from one rank's count",
        "monte_carlo",
        "jnp.sqrt(variance / count)",
        "jnp.sqrt(variance / len(energies))",
    ),
    line(
        "jacobian centred on each rank",
        "monte_carlo",
        'rsdist.all_reduce(slopes.mean(0), "chains", op="mean")',
        "slopes.mean(0)",
    ),
    # JAX sums the derivative of a replicated value by itself: netket/netket, pull request 2229.
    Fault(
        "jacobian of replicated parameters",
        "monte_carlo",
        {
            ', tiled=True, to="varying")': ", tiled=True)  # wrong",
            "(log_amplitude), (None, 0))(theta, spins)": (
                "(log_amplitude), (None, 0))(theta, spins)  # wrong"
            ),
        },
    ),
    # A mean over ranks of what is already divided by them: netket/netket, pull request 1356.
    line(
        "force divided by the ranks twice",
        "monte_carlo",
        'energies @ slopes / count, "chains",',
        'energies @ slopes / count, "chains", op="mean",',
    ),
    Fault(
        "diagonal shift added by every rank",
        "monte_carlo",
        {
            "slopes @ whole @ slopes / count": (
                "slopes @ whole @ slopes / count + SHIFT * whole  # wrong"
            ),
            "tiled=True) + SHIFT * v": "tiled=True)",
        },
    ),
    line(
        "inner product of one piece",
        "monte_carlo",
        'rsdist.all_reduce(direction @ image, "chains")',
        "(direction @ image)",
    ),
    Fault(
        "chunks drop a rank's last samples",
        "monte_carlo",
        {
            "own = slopes @ whole @ slopes / count": lines(
                "chunks = slopes[: len(slopes) // 4 * 4].reshape(-1, 4, len(whole))  # wrong",
                "own = lax.map(lambda chunk: chunk @ whole @ chunk, chunks).sum(0) / count",
                depth=2,
            )
        },
    ),
]

RETRIEVAL = [
    line(
        "labels point at the first rank's pairs",
        "retrieval",
        'lax.axis_index("batch") * len(queries) + jnp.arange(len(queries))',
        "jnp.arange(len(queries))",
    ),
    # facebookresearch/SLIP, issue 31.
    Fault(
        "no gradient to other ranks' candidates",
        "retrieval",
        {
            'candidates = lax.all_gather(answers, "batch", tiled=True)': lines(
                'everyone = lax.all_gather(lax.stop_gradient(answers), "batch")  # wrong',
                'everyone = everyone.at[lax.axis_index("batch")].set(answers)',
                "candidates = everyone.reshape(-1, answers.shape[1])",
            )
        },
    ),
    line(
        "slopes for the local number of heads",
        "retrieval",
        "0.5 ** (heads[:, None, None] + 1)",
        "2 ** (-6 * (heads[:, None, None] + 1) / len(heads))",
    ),
    # deepspeedai/DeepSpeed, pull request 5664.
    line(
        "heads interleaved after the exchange",
        "retrieval",
        'lax.all_to_all(mixed, "context", 1, 2,',
        'lax.all_to_all(mixed, "context", 1, 3,',
    ),
    line(
        "rows below the shard are not masked",
        "retrieval",
        "(rows >= 0) & (rows < len(table))",
        "rows < len(table)",
    ),
    line(
        "padding mask repeated and not gathered",
        "retrieval",
        'lax.all_gather(real, "context", axis=1, tiled=True)',
        'jnp.tile(real, (1, lax.axis_size("context")))',
    ),
    line(
        "mean of means over uneven padding",
        "retrieval",
        'lax.psum(summed, "context") / lax.psum(count, "context")',
        'lax.pmean(summed / jnp.maximum(count, 1), "context")',
    ),
    Fault(
        "table read as if dealt out in turn",
        "retrieval",
        {
            'rows = wanted - lax.axis_index("batch") * len(table)': (
                'rows, owners = jnp.divmod(wanted, lax.axis_size("batch"))  # wrong'
            ),
            "(rows >= 0) & (rows < len(table))": 'owners == lax.axis_index("batch")',
        },
    ),
]

OTHERS = [
    line(
        "variance within ranks only",
        "data_parallel",
        "(centred**2).mean(0)",
        "h.var(0)",
    ),
    Fault(
        "penalty summed with the ranks' losses",
        "data_parallel",
        {
            'lax.psum((losses * batch["mask"]).sum(), "data")': '(losses * batch["mask"]).sum()',
            'return loss + 1e-3 * (params["out"].astype("float32") ** 2).sum()': lines(
                'penalty = 1e-3 * (params["out"].astype("float32") ** 2).sum()',
                'return lax.psum(loss + penalty, "data")  # wrong',
            ),
        },
    ),
    Fault(
        "clipped before the gradients are summed",
        "data_parallel",
        {
            "loss, grads = jax.value_and_grad(loss_fn)(params, batch)": lines(
                'own = lax.pcast(params, "data", to="varying")',
                "loss, grads = jax.value_and_grad(loss_fn)(own, batch)",
            ),
            ".update(grads, ())": lines(
                ".update(grads, ())  # wrong",
                'grads, clipped = lax.psum((grads, clipped), "data")',
                'loss = lax.pmean(loss, "data")',
            ),
        },
    ),
    Fault(
        "norm counts a replicated leaf on every rank",
        "fully_sharded",
        {
            'norm = rsdist.global_norm(grads, "data", sharded=SPECS)': lines(
                "squares = sum((g**2).sum() for g in jax.tree.leaves(grads))  # wrong",
                'norm = jnp.sqrt(rsdist.all_reduce(squares, "data"))  # wrong',
            )
        },
    ),
    Fault(
        "shards scaled by maxima of their own",
        "fully_sharded",
        {
            'embed = rsdist.all_gather(params["embed"], "data", tiled=True)': lines(
                'amax = lax.stop_gradient(jnp.abs(params["embed"]).max())  # wrong',
                'scaled = params["embed"] / amax  # wrong',
                'embed = rsdist.all_gather(scaled, "data", tiled=True) * amax  # wrong',
            )
        },
    ),
    line(
        "loss divided by the global microbatch and then averaged",
        "fully_sharded",
        "(errors**2).mean()",
        '(errors**2).sum() / (errors.size * rsdist.size("data"))',
    ),
    # NVIDIA/Megatron-LM, issue 7452.
    Fault(
        "gathered logits enter the split loss",
        "tensor_parallel",
        {
            "return cross_entropy(logits,": lines(
                'logits = lax.all_gather(logits, "model", axis=2, tiled=True)  # wrong',
                "return cross_entropy(logits,",
            ),
            "join(jnp.exp(shifted).sum(-1))": "join(jnp.exp(shifted).sum(-1))  # wrong",
        },
    ),
    # NovaSky-AI/SkyRL, pull request 1886.
    line(
        "head's input gradient is not summed",
        "tensor_parallel",
        "enter(norm(x)) @ embed.T",
        "norm(x) @ embed.T",
    ),
    Fault(
        "fused projection cut in thirds on each rank",
        "tensor_parallel",
        {
            '(enter(x) @ weights["qkv"]).reshape(len(x), LENGTH, -1, 3 * HEAD)': (
                'jnp.split(enter(x) @ weights["qkv"], 3, axis=-1)  # wrong'
            ),
            "jnp.split(qkv, 3, axis=-1)": "(t.reshape(len(x), LENGTH, -1, HEAD) for t in qkv)",
        },
    ),
    line(
        "score scale from the local width",
        "tensor_parallel",
        "/ HEAD**0.5",
        '/ (len(weights["out"]) // (WIDTH // HEAD)) ** 0.5',
    ),
    # ROCm/aiter, pull request 3334.
    line(
        "keys smoothed block by block",
        "ring_attention",
        "attend(q, k, x @",
        "attend(q, k - k.mean(0), x @",
    ),
    Fault(
        "ring turns against the mask",
        "ring_attention",
        {
            "% size * length + jnp.arange(length)": "% size * length + jnp.arange(length)  # wrong",
            'shift((k, v), "sequence")': 'shift((k, v), "sequence", offset=-1)  # wrong',
        },
    ),
    line(
        "targets shifted within each block",
        "ring_attention",
        'rsdist.halo_exchange(x, "sequence", wrap=False)[2:]',
        "jnp.pad(x[1:], [(0, 1), (0, 0)])",
    ),
    line(
        "layers numbered as if interleaved",
        "pipeline",
        "stage * count + jnp.arange(count)",
        'stage + rsdist.size("stage") * jnp.arange(count)',
    ),
    line(
        "outputs read before the pipe has filled",
        "pipeline",
        "outputs[last:]",
        "outputs[: len(inputs)]",
    ),
    line(
        "activations detached between stages",
        "pipeline",
        "rsdist.shift(output,",
        "rsdist.shift(lax.stop_gradient(output),",
    ),
    line(
        "periodic border within each block",
        "stencil",
        'rsdist.halo_exchange(padded, "y", axis=1, wrap=True)',
        'jnp.pad(padded, [(0, 0), (1, 1)], mode="wrap")',
    ),
    line(
        "spacing from the number of all ranks",
        "stencil",
        'rsdist.size("x") * height',
        "rsdist.size(AXES) * height",
    ),
    Fault(
        "balance loss of each rank's tokens",
        "experts",
        {
            'lax.pmean(gates.mean(0), "i")': "gates.mean(0)  # wrong",
            "(share**2).sum()": 'lax.pmean((share**2).sum(), "i")  # wrong',
        },
    ),
    line(
        "halo from the wrong end",
        "experts",
        "lax.ppermute(x[-2:],",
        "lax.ppermute(x[:2],",
    ),
    Fault(
        "different experts' gradients averaged",
        "experts",
        {
            "def build(mesh):": lines(
                "def step(params, x):",
                "loss, grads = jax.value_and_grad(loss_fn)(params, x)",
                'grads["experts"] = lax.pmean(grads["experts"], "i")  # wrong',
                "return loss, grads\n\n\ndef build(mesh):",
            ),
            "jax.shard_map(jax.value_and_grad(loss_fn),": "jax.shard_map(step,",
        },
    ),
    line(
        "kept state taken from the first block",
        "state_space",
        "return states, borders[-1]",
        'return states, rsdist.broadcast(states[:, -1], "sequence")',
    ),
    line(
        "halo sent along the batch axis",
        "state_space",
        'x[:, -2:], "sequence"',
        'x[:, -2:], "data"',
    ),
    line(
        "every block starts from the kept state",
        "state_space",
        'jnp.stack(borders)[rsdist.rank("sequence")]',
        "memory",
    ),
]

FAULTS = [*MONTE_CARLO, *RETRIEVAL, *OTHERS]
