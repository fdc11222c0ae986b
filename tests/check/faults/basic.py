"""Twenty faults that were written along with the checker."""

# ruff: noqa: E501

from tests.check.planting import Fault

FAULTS = [
    Fault(
        "batch norm of one rank",
        "data_parallel",
        {'lax.pmean(h.mean(0), "data")': "h.mean(0)  # wrong"},
    ),
    Fault(
        "mean of means",
        "data_parallel",
        {
            'total = lax.psum((losses * batch["mask"]).sum(), "data")': 'total = (losses * batch["mask"]).sum()',
            'count = lax.psum(batch["mask"].sum(), "data")': 'count = batch["mask"].sum()',
            "loss = total / count": 'loss = lax.pmean(total / count, "data")  # wrong',
        },
    ),
    Fault(
        "gradient summed twice",
        "data_parallel",
        {"    clipped, _ =": '    grads = lax.psum(grads, "data")  # wrong\n    clipped, _ ='},
    ),
    Fault(
        "dropout drawn for each rank",
        "data_parallel",
        {
            "keys = jax.vmap(jax.random.key)(seeds)": 'key = jax.random.fold_in(jax.random.key(0), lax.axis_index("data"))',
            "jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, h.shape[1:]))(keys)": "jax.random.bernoulli(key, 0.8, h.shape)  # wrong",
        },
    ),
    Fault(
        "clipping by the norm of a shard",
        "fully_sharded",
        {
            'rsdist.global_norm(grads, "data", sharded=SPECS)': "jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))  # wrong",
            "    return loss, clipped": '    clipped["layers"]["gain"] = lax.pmean(clipped["layers"]["gain"], "data")\n    return loss, clipped',
        },
    ),
    Fault(
        "shards gathered along another dimension",
        "fully_sharded",
        {
            'rsdist.all_gather(params["embed"], "data", tiled=True)': 'rsdist.all_gather(params["embed"], "data", axis=1).reshape(8, 16)  # wrong'
        },
    ),
    Fault(
        "loss summed where a mean is expected",
        "fully_sharded",
        {
            "return (errors**2).mean()": "return (errors**2).sum()",
            "    loss, grads = gradient(params, batch)": "    loss, grads = gradient(params, batch)  # wrong",
        },
    ),
    Fault(
        "bias before the sum",
        "tensor_parallel",
        {
            'join(hidden @ weights["down"]) + weights["bias"]': 'join(hidden @ weights["down"] + weights["bias"])  # wrong'
        },
    ),
    Fault(
        "no sum in the backward pass",
        "tensor_parallel",
        {'gelu(enter(x) @ weights["up"])': 'gelu(x @ weights["up"])  # wrong'},
    ),
    Fault(
        "maximum of one rank's logits",
        "tensor_parallel",
        {
            'lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")': "lax.stop_gradient(logits).max(-1, keepdims=True)  # wrong"
        },
    ),
    Fault(
        "fused qkv split as if whole",
        "tensor_parallel",
        {
            ".reshape(len(x), LENGTH, -1, 3 * HEAD)": ".reshape(len(x), LENGTH, -1, HEAD)",
            "jnp.split(qkv, 3, axis=-1)": "jnp.split(qkv, 3, axis=-2)  # wrong",
        },
    ),
    Fault(
        "gradient of plain psum without check_vma",
        "tensor_parallel",
        {
            'return join(heads.reshape(len(x), LENGTH, -1) @ weights["out"])': 'return lax.psum(heads.reshape(len(x), LENGTH, -1) @ weights["out"], "model")  # wrong'
        },
    ),
    Fault(
        "loss of one rank declared replicated",
        "tensor_parallel",
        {
            '    loss = lax.pmean(loss, "data")\n': "",
            "tokens[:, 1:]).mean()": "tokens[:, 1:]).mean()  # wrong",
        },
    ),
    Fault(
        "positions restart on each rank",
        "ring_attention",
        {
            'positions = rsdist.rank("sequence") * len(x) + jnp.arange(len(x))': "positions = jnp.arange(len(x))  # wrong"
        },
    ),
    Fault(
        "total not rescaled",
        "ring_attention",
        {
            "total * rescale + weights.sum(1, keepdims=True)": "total + weights.sum(1, keepdims=True)  # wrong"
        },
    ),
    Fault(
        "targets shifted within a block",
        "ring_attention",
        {
            'rsdist.halo_exchange(x, "sequence", wrap=False)[2:]': "jnp.pad(x[1:], [(0, 1), (0, 0)])  # wrong"
        },
    ),
    Fault(
        "layers numbered within a stage",
        "pipeline",
        {"depths = stage * count + jnp.arange(count)": "depths = jnp.arange(count)  # wrong"},
    ),
    Fault(
        "result taken from the first stage",
        "pipeline",
        {
            'rsdist.broadcast(finished, "stage", root=last)': 'rsdist.broadcast(finished, "stage", root=0)  # wrong'
        },
    ),
    Fault(
        "edges wrap within a rank",
        "stencil",
        {
            'rsdist.halo_exchange(padded, "y", axis=1, wrap=True)': 'jnp.pad(padded, [(0, 0), (1, 1)], "wrap")  # wrong'
        },
    ),
    Fault(
        "maxima summed",
        "stencil",
        {'rsdist.all_reduce(u.max(), AXES, op="max")': "rsdist.all_reduce(u.max(), AXES)  # wrong"},
    ),
]
