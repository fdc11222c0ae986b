"""Model-written faults in rings, pipelines, halos and gradients, on which the checker was tuned."""

# ruff: noqa: E501

from tests.check.planting import Fault

SHIFT = 'rsdist.shift((k, v), "sequence")'
SENT = 'rsdist.shift(output, "stage", wrap=False)'
BROADCAST = 'rsdist.broadcast(finished, "stage", root=last)'
EMBED = 'rsdist.all_gather(params["embed"], "data", tiled=True)'
ROWS = 'rsdist.halo_exchange(u, "x", axis=0, wrap=False)'

# Each fault replaces a piece of one line, and that line should be named.
EDITS = {
    "ring_attention": {
        "blocks counted the other way round": ("(rank - moves)", "(rank + moves)"),
        "rows of the mask restart": ("rows = rank * length + ", "rows = "),
        "a triangle in every block": ("rows[:, None] >= columns", "jnp.tri(length, dtype=bool)"),
        "only the own block is seen": ("rows[:, None] >= columns", "(rows[:, None] >= columns) & (moves == 0)"),
        "output not rescaled": ("output * rescale + ", "output + "),
        "ring turns the other way": (SHIFT, 'lax.ppermute((k, v), "sequence", [(i, (i - 1) % size) for i in range(size)])'),
        "no gradient through the ring": (SHIFT, f"lax.stop_gradient({SHIFT})"),
        "scores scaled by the local length": ("/ 8**0.5", "/ length**0.5"),
        "positions interleaved": ('* len(x) + jnp.arange(len(x))', '+ rsdist.size("sequence") * jnp.arange(len(x))'),
        "keys rotated by local positions": ('params["k"], positions)', 'params["k"], jnp.arange(len(x)))'),
        "last turn left out": ("start, jnp.arange(size))", "start, jnp.arange(max(size - 1, 1)))"),
        "rescaled the other way": ("jnp.exp(top - new_top)", "jnp.exp(jnp.where(moves > 0, new_top - top, 0))"),
    },
    "pipeline": {
        "sent backwards": (SENT, 'lax.ppermute(output, "stage", [(i + 1, i) for i in range(last)])'),
        "input sent in place of the output": ("rsdist.shift(output,", "rsdist.shift(x,"),
        "no gradient between stages": (SENT, f"lax.stop_gradient({SENT})"),
        "outputs of all stages summed": (BROADCAST, 'rsdist.all_reduce(finished, "stage")'),
        "every stage adds the input": ("jnp.where(stage == 0, new, arrived)", "new + arrived"),
        "the last stage takes the input": ("stage == 0", "stage == last"),
        "padded in front": ("[(0, last), (0, 0)", "[(last, 0), (0, 0)"),
        "depth without the count": ("stage * count + ", "stage + "),
        "idle ticks counted in the mean": ("(errors**2).mean()", "(errors**2).sum() / outputs.size"),
        "layers of a stage reversed": ("(layers, depths))", "(layers, depths), reverse=True)"),
    },
    "stencil": {
        "halo over the other axis": ('(u, "x", axis=0', '(u, "y", axis=0'),
        "zeros in place of a halo": (ROWS, "jnp.pad(u, [(1, 1), (0, 0)])"),
        "halos swapped": (ROWS, f'jnp.concatenate([(h := {ROWS})[-1:], u, h[:1]])'),
        "rows from the other rank": ('rsdist.rank("x") * height', 'rsdist.rank("y") * height'),
        "boundary held in every block": ("+ source) / 5", "+ source).at[0].set(0) / 5"),
        "means summed": ('u.mean(), AXES, op="mean")', "u.mean(), AXES)"),
        "peaks averaged": ('u.max(), AXES, op="max")', 'u.max(), AXES, op="mean")'),
    },
    "data_parallel": {
        "count averaged": ('lax.psum(batch["mask"]', 'lax.pmean(batch["mask"]'),
        "deviations averaged": ('lax.pmean((centred**2).mean(0), "data")', 'lax.pmean(jnp.sqrt((centred**2).mean(0)), "data") ** 2'),
        "no gradient through the other ranks' mean": ('lax.pmean(h.mean(0), "data")', 'h.mean(0) + lax.stop_gradient(lax.pmean(h.mean(0), "data") - h.mean(0))'),
        "seeds numbered within a rank": ("key)(seeds)", "key)(jnp.arange(len(seeds)))"),
        "mixup within a rank": ('batch_norm(batch["x"] @', 'batch_norm((batch["x"] + 0.3 * batch["x"][::-1]) @'),
    },
    "fully_sharded": {
        "shards interleaved": (EMBED, 'rsdist.all_gather(params["embed"], "data", axis=1).reshape(-1, 16)'),
        "own shard repeated": (EMBED, 'jnp.tile(params["embed"], (rsdist.size("data"), 1))'),
        "norms of shards summed": ('rsdist.global_norm(grads, "data", sharded=SPECS)', 'lax.psum(jnp.linalg.norm(grads["head"]), "data")'),
        "gradients divided again": ("g * factor.astype(g.dtype)", 'g * factor.astype(g.dtype) / rsdist.size("data")'),
    },
    "tensor_parallel": {
        "vocabulary offset by the other axis": ('lax.axis_index("model")', 'lax.axis_index("data")'),
        "gradient averaged on entry": ('(lax.psum(g, "model"),)', '(lax.pmean(g, "model"),)'),
        "gradient summed on leaving": ("lambda _, g: (g,))", 'lambda _, g: (lax.psum(g, "model"),))'),
        "no sum after attention": ('join(heads.reshape(len(x), LENGTH, -1) @ weights["out"])', 'heads.reshape(len(x), LENGTH, -1) @ weights["out"]'),
        "norm over split hidden units": ('jax.nn.gelu(enter(x) @ weights["up"])', 'norm(jax.nn.gelu(enter(x) @ weights["up"]))'),
        "slopes by local head": ("/ HEAD**0.5", "/ HEAD**0.5 * 0.5 ** jnp.arange(q.shape[2])[:, None, None]"),
        "logits without a sum of gradients": ("enter(norm(x)) @ embed.T", "norm(x) @ embed.T"),
    },
    "experts": {
        "slices counted the other way round": ("(rank - moves)", "(rank + moves)"),
        "products overwritten": ("total += ", "total = "),
        "first rows sent as the halo": ("x[-2:]", "x[:2]"),
        "halo after the block": ("[before, x]", "[x, before]"),
        "experts returned interleaved": ('lax.all_to_all(rows, "i", 1, 0, tiled=True)', 'lax.all_to_all(rows.reshape(len(rows), -1, len(x), 8), "i", 1, 1).reshape(sent.shape)'),
        "shares summed": ("lax.pmean(gates", "lax.psum(gates"),
    },
}  # fmt: skip

FAULTS = [
    Fault.on_one_line(name, model, *edit)
    for model, edits in EDITS.items()
    for name, edit in edits.items()
]
