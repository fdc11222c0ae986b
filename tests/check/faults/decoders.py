"""Faults in a sharded decoder, a ring decoder, a staged transformer and an acoustic solver."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    Fault(
        "backward slices without summing",
        "sharded_decoder",
        {
            'lax.psum_scatter(grad.astype("float32"), "shard", scatter_dimension=1, tiled=True)': (
                'grad.reshape(len(grad), lax.axis_size("shard"), -1)[:, lax.axis_index("shard")]'
                "  # wrong"
            ),
            "jax.tree.map(gather, shards)": "jax.tree.map(gather, shards)  # wrong",
            'gather(params["embed"])': 'gather(params["embed"])  # wrong',
        },
    ),
    line(
        "gathered columns interleaved",
        "sharded_decoder",
        'gather(params["embed"])',
        'lax.all_gather(params["embed"], "shard", axis=2).reshape(len(params["embed"]), -1)',
    ),
    line(
        "embedding scaled by shard width",
        "sharded_decoder",
        "table.shape[1]",
        'params["embed"].shape[1]',
    ),
    line(
        "token count assumed equal",
        "sharded_decoder",
        "lax.psum(is_real.sum(), BATCH)",
        "is_real.sum() * lax.axis_size(BATCH)",
    ),
    line(
        "gain treated as sharded",
        "sharded_decoder",
        'grads.pop("gain"), BATCH',
        'grads.pop("gain"), "replica"',
    ),
    line("replicas averaged", "sharded_decoder", "lax.psum(grads, ", "lax.pmean(grads, "),
    line(
        "gain repeated in the norm",
        "sharded_decoder",
        'squares(grads), "shard") + squares(gain)',
        'squares(grads) + squares(gain), "shard")',
    ),
    line(
        "trust ratio of one shard",
        "sharded_decoder",
        'lax.psum(squares(weight), "shard")',
        "squares(weight)",
    ),
    line(
        "shard norms added",
        "sharded_decoder",
        'jnp.sqrt(lax.psum(squares(grad), "shard"))',
        'lax.psum(jnp.sqrt(squares(grad)), "shard")',
    ),
    Fault(
        "loss summed before differentiating",
        "sharded_decoder",
        {
            "(losses * is_real).sum() / count": (
                "lax.psum((losses * is_real).sum(), BATCH) / count  # wrong"
            ),
            "    loss = lax.psum(loss, BATCH)\n": "",
        },
    ),
    line(
        "keys rotated from zero",
        "ring_decoder",
        'params["k"], positions',
        'params["k"], jnp.arange(block)',
    ),
    line(
        "origin counted forwards",
        "ring_decoder",
        "(rank - hop)",
        "(rank + hop)",
        {'key_documents), "context")': 'key_documents), "context", offset=-1)'},
    ),
    line(
        "document ids stay home",
        "ring_decoder",
        "k, v, key_documents = rsdist.shift((k, v, key_documents),",
        "k, v = rsdist.shift((k, v),",
    ),
    line("old blocks not rescaled", "ring_decoder", "mixed * decay + ", "mixed + "),
    line(
        "visiting keys detached",
        "ring_decoder",
        "shift((k, v, key_documents),",
        "shift(jax.lax.stop_gradient((k, v, key_documents)),",
    ),
    line(
        "labels rolled within the block",
        "ring_decoder",
        "jnp.concatenate([tokens[:, 1:], following], 1)",
        "jnp.roll(tokens, -1, 1)",
    ),
    line(
        "documents counted over data",
        "ring_decoder",
        '"context", exclusive=True',
        '"data", exclusive=True',
    ),
    line(
        "rotary base from block length",
        "ring_decoder",
        'params["q"]), positions, length',
        'params["q"]), positions, block',
    ),
    line(
        "last label of each block dropped",
        "ring_decoder",
        "positions < length - 1",
        "jnp.arange(block) < block - 1",
    ),
    line(
        "blocks weighted equally",
        "ring_decoder",
        'rsdist.weighted_mean(losses, has_label.astype("float32"), AXES)',
        "jax.lax.pmean(losses.mean(where=has_label), AXES)",
    ),
    line(
        "layers numbered round robin",
        "staged_transformer",
        "* count + jnp.arange(count)",
        '+ lax.axis_size("stage") * jnp.arange(count)',
    ),
    line(
        "padding of the newest microbatch", "staged_transformer", "lengths[index]", "lengths[time]"
    ),
    line("drop key from the clock", "staged_transformer", "key(3), index", "key(3), time"),
    line(
        "drain counted as work",
        "staged_transformer",
        "(time >= stage) & (time < stage + microbatches)",
        "time >= stage",
    ),
    line(
        "activations sent upstream",
        "staged_transformer",
        "(i, (i + 1) % stages)",
        "((i + 1) % stages, i)",
    ),
    line(
        "outputs read before the fill",
        "staged_transformer",
        "pooled[-microbatches:]",
        "pooled[:microbatches]",
    ),
    line("loss from the first stage", "staged_transformer", "stage == stages - 1", "stage == 0"),
    line(
        "penalty divided by ticks",
        "staged_transformer",
        '"stage") / microbatches',
        '"stage") / len(energies)',
    ),
    line(
        "gradients summed again",
        "staged_transformer",
        "return loss, grads",
        'return loss, lax.psum(grads, "data")',
    ),
    line(
        "final norm on every stage",
        "staged_transformer",
        "lax.ppermute(y, ",
        "lax.ppermute(jax.nn.standardize(y), ",
    ),
    line(
        "halo axes swapped",
        "acoustics",
        "pressure, AXES, axis=(0, 1)",
        "pressure, AXES, axis=(1, 0)",
    ),
    line(
        "medium padded at every seam",
        "acoustics",
        'rsdist.halo_exchange(1 / density, AXES, axis=(0, 1), wrap=False, mode="edge")',
        'jnp.pad(1 / density, 1, mode="edge")',
    ),
    line("spacing from tile width", "acoustics", '(width * rsdist.size("x"))', "width"),
    line(
        "time step of each tile",
        "acoustics",
        'rsdist.all_reduce(lax.stop_gradient(speed).max(), AXES, op="max")',
        "lax.stop_gradient(speed).max()",
    ),
    line(
        "sponge under every tile",
        "acoustics",
        'height * rsdist.size("z") - 1 - rows',
        "height - 1 - jnp.arange(height)[:, None]",
    ),
    line("column offset by height", "acoustics", 'rank("x") * width', 'rank("x") * height'),
    line("receiver owned twice", "acoustics", "(x >= 0) & (x < width)", "(x < width)"),
    line("traces from one row of tiles", "acoustics", "(traces, AXES)", '(traces, "x")'),
    line("seams counted twice", "acoustics", "padded[:, 1:], axis=1", "padded, axis=1"),
    line("roughness averaged", "acoustics", ".sum(), AXES)", '.sum(), AXES, op="mean")'),
]
