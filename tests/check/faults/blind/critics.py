"""Faults in a staged denoiser, groundwater, a distiller and a sharded critic."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line(
        "same noise",
        "staged_denoiser",
        'lax.axis_index("data") * rows + jnp.arange(rows)',
        "jnp.arange(rows)",
    ),
    line("interleaved depths", "staged_denoiser", "* held +", '+ lax.axis_size("stage") *'),
    line("condition by tick", "staged_denoiser", "conditions[slot])", "conditions[time])"),
    line(
        "bubbles penalised",
        "staged_denoiser",
        "energy = jnp.where(is_busy,",
        "energy = jnp.where(micro < count,",
    ),
    line("input sent", "staged_denoiser", "lax.ppermute(y,", "lax.ppermute(x,"),
    line("no drain", "staged_denoiser", "jnp.arange(count + stages - 1))", "jnp.arange(count))"),
    line("first stage read", "staged_denoiser", "stages - 1,", "0,"),
    line(
        "mean weight",
        "staged_denoiser",
        "lax.psum(weights.sum(),",
        "lax.pmean(weights.sum(),",
        {"lax.psum((weights * errors)": "lax.pmean((weights * errors)"},
    ),
    line("divided by ticks", "staged_denoiser", "/ count", "/ len(energies)"),
    line("penalty summed", "staged_denoiser", "lax.pmean(penalty,", "lax.psum(penalty,"),
    line("local spacing", "groundwater", "/ all_columns", "/ width"),
    line("offset of other axis", "groundwater", 'rsdist.rank("north")', 'rsdist.rank("east")'),
    line(
        "river in every tile", "groundwater", "columns == all_columns", "jnp.arange(width) == width"
    ),
    line(
        "soil of one strip",
        "groundwater",
        "rsdist.all_reduce(conductivity.sum(), AXES)",
        'rsdist.all_reduce(conductivity.sum(), "east")',
    ),
    line(
        "padded faces",
        "groundwater",
        "neighbours(with_halo(own))",
        'neighbours(jnp.pad(own, 1, mode="edge"))',
    ),
    line("least stiffness", "groundwater", 'op="max")', 'op="min")'),
    line(
        "discharge of the root",
        "groundwater",
        "rsdist.all_reduce((dt * leakage).sum(), AXES)",
        "rsdist.broadcast((dt * leakage).sum(), AXES, root=rsdist.size(AXES) - 1)",
    ),
    line(
        "halo axes swapped",
        "groundwater",
        "neighbours(with_halo(head))",
        ('neighbours(rsdist.halo_exchange(head, AXES, axis=(1, 0), wrap=False, mode="edge"))'),
    ),
    line("profile summed", "groundwater", '"north", op="mean")', '"north")'),
    line(
        "mean of roots",
        "groundwater",
        'jnp.sqrt(rsdist.all_reduce(jnp.square(drawdown).mean(), AXES, op="mean"))',
        'rsdist.all_reduce(jnp.sqrt(jnp.square(drawdown).mean()), AXES, op="mean")',
    ),
    line(
        "local variance",
        "distiller",
        "rsdist.all_reduce(jnp.square(h - mean).mean(0),",
        "rsdist.all_reduce(h.var(0),",
    ),
    line(
        "detached statistics",
        "distiller",
        'rsdist.all_reduce(h.mean(0), AXES, op="mean")',
        "h.mean(0) + lax.stop_gradient(lax.pmean(h.mean(0), AXES) - h.mean(0))",
    ),
    line(
        "count of one host",
        "distiller",
        "rsdist.all_reduce(is_kept.sum(), AXES)",
        'rsdist.all_reduce(is_kept.sum(), "chip")',
    ),
    line(
        "count guessed",
        "distiller",
        "rsdist.all_reduce((labels >= 0).sum(), AXES)",
        "(labels >= 0).sum() * rsdist.size(AXES)",
    ),
    line(
        "decay on every rank",
        "distiller",
        "decay / rsdist.size(AXES)",
        "decay",
        {"decay = 0.01 *": "decay = 0.01 / rsdist.size(AXES) *"},
    ),
    line(
        "mean of quantiles",
        "distiller",
        "jnp.quantile(rsdist.all_gather(confidence, AXES, tiled=True), 0.3)",
        'rsdist.all_reduce(jnp.quantile(confidence, 0.3), AXES, op="mean")',
    ),
    line(
        "head not synced",
        "distiller",
        "grads = rsdist.all_reduce(grads,",
        'grads["hidden"] = rsdist.all_reduce(grads["hidden"],',
    ),
    line(
        "norm of copies",
        "distiller",
        "lax.rsqrt(squares))",
        "lax.rsqrt(rsdist.all_reduce(squares, AXES)))",
    ),
    line(
        "centre from rank zero",
        "distiller",
        'rsdist.all_reduce(scores.mean(0), AXES, op="mean")',
        "rsdist.broadcast(scores.mean(0), AXES)",
    ),
    line("labels split otherwise", "distiller", "P(AXES), P(AXES)", 'P(AXES), P(("chip", "host"))'),
    Fault(
        "sliced not summed",
        "sharded_critic",
        {
            'summed = lax.psum_scatter(whole.astype("float32"), "shard", tiled=True)': (
                'rows = len(whole) // lax.axis_size("shard")\n'
                '    summed = lax.dynamic_slice_in_dim(whole, lax.axis_index("shard") * row'
                "s, rows)  # wrong"
            ),
            "states = jnp.tanh(states @ unshard(params[name]))": (
                "states = jnp.tanh(states @ unshard(params[name]))  # wrong"
            ),
        },
    ),
    line(
        "rows interleaved",
        "sharded_critic",
        'lax.all_gather(piece, "shard", tiled=True)',
        'lax.all_gather(piece, "shard", axis=1).reshape(-1, piece.shape[1])',
    ),
    Fault(
        "reduced twice",
        "sharded_critic",
        {
            'summed = lax.psum_scatter(whole.astype("float32"), "shard", tiled=True)': (
                'summed = lax.psum_scatter(whole.astype("float32"), "shard", tiled=True)\n'
                '    summed = lax.psum(summed, "replica")  # wrong'
            ),
            "states = jnp.tanh(states @ unshard(params[name]))": (
                "states = jnp.tanh(states @ unshard(params[name]))  # wrong"
            ),
        },
        {"grads = lax.psum(grads,": 'grads["head"] = lax.psum(grads["head"],'},
    ),
    line(
        "local largest weight", "sharded_critic", "lax.pmax(weights.max(), AXES)", "weights.max()"
    ),
    line("replicas not counted", "sharded_critic", "lax.axis_size(AXES)", 'lax.axis_size("shard")'),
    line("head averaged", "sharded_critic", 'lax.psum(grads["head"],', 'lax.pmean(grads["head"],'),
    line("shards added", "sharded_critic", '"replica")', "AXES)"),
    line(
        "trust of a shard",
        "sharded_critic",
        "jnp.sqrt(squared_norm(name, weight) / squared_norm(name, grads[name]))",
        "jnp.linalg.norm(weight) / jnp.linalg.norm(grads[name])",
    ),
    line("local loss", "sharded_critic", "lax.psum(share, AXES),", "share,"),
    line(
        "priorities reordered",
        "sharded_critic",
        "SPECS, SPECS, SPECS, P(AXES)",
        'SPECS, SPECS, SPECS, P(("shard", "replica"))',
    ),
]
