"""Faults in a GPipe schedule, a masked encoder, a clipped policy and a heated box."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line("pipeline never drained", "gpipe", "microbatches + stages - 1", "microbatches"),
    line("pipeline runs backwards", "gpipe", "(i, (i + 1) % stages)", "((i + 1) % stages, i)"),
    line("labels of the entering microbatch", "gpipe", "labels[index]", "labels[t]"),
    line("cooldown bubbles counted", "gpipe", " & (index < microbatches)", ""),
    line("layer offset lacks stride", "gpipe", "first = stage * count", "first = stage"),
    line("head on the first stage", "gpipe", "stage == stages - 1", "stage == 0"),
    line(
        "last stage loss averaged",
        "gpipe",
        'lax.psum(errors.sum(), "stage")',
        'lax.pmean(errors.sum(), "stage")',
    ),
    line(
        "activation detached before send",
        "gpipe",
        "lax.ppermute(y,",
        "lax.ppermute(lax.stop_gradient(y),",
    ),
    line(
        "shared weights normalized over data",
        "gpipe",
        "weights / weights.sum()",
        'weights / lax.psum(weights.sum(), "data")',
    ),
    line(
        "stem added at every stage",
        "gpipe",
        "jnp.where(stage == 0, embedded[index], arrived)",
        "embedded[index] + jnp.where(stage == 0, 0, arrived)",
    ),
    line("shard end is inclusive", "masked_encoder", "(local < rows)", "(local <= rows)"),
    line(
        "places added on every shard",
        "masked_encoder",
        'found, "model") + params["places"]',
        'found + params["places"], "model")',
    ),
    Fault(
        "head size from local heads",
        "masked_encoder",
        {
            "SMOOTHING, MASK_ID = 0.2, 1": "SMOOTHING, MASK_ID, INNER = 0.2, 1, 40",
            "q.shape[-1] ** -0.5": "(INNER // q.shape[1]) ** -0.5  # wrong",
        },
    ),
    line(
        "head outputs averaged",
        "masked_encoder",
        'all_reduce(mixed, "model")',
        'all_reduce(mixed, "model", op="mean")',
    ),
    line("logits shifted by local peak", "masked_encoder", "logits - peak[", "logits - best["),
    line(
        "logs summed over shards",
        "masked_encoder",
        'jnp.log(rsdist.all_reduce(jnp.exp(shifted).sum(-1), "model"))',
        'rsdist.all_reduce(jnp.log(jnp.exp(shifted).sum(-1)), "model")',
    ),
    line(
        "smoothing over local vocabulary",
        "masked_encoder",
        '"model") / vocabulary',
        '"model") / rows',
    ),
    line(
        "argmax lacks vocabulary offset",
        "masked_encoder",
        "start + logits.argmax(-1)",
        "logits.argmax(-1)",
        {"best == peak, winner,": "best == peak, start + winner,"},
    ),
    line(
        "masked loss is a mean of means",
        "masked_encoder",
        '(losses * chosen).sum(), "data") / count',
        '(losses * chosen).sum() / chosen.sum(), "data", op="mean")',
    ),
    line(
        "summed gradients summed again",
        "masked_encoder",
        "return loss, accuracy, grads",
        'return loss, accuracy, jax.tree.map(lambda g: lax.psum(g, "data"), grads)',
    ),
    line(
        "advantages centred on each rank",
        "clipped_policy",
        "x - masked_mean(x, mask)",
        "x - (x * mask).sum() / mask.sum()",
    ),
    line(
        "variances averaged without their counts",
        "clipped_policy",
        "masked_mean(centred**2, mask)",
        'lax.pmean((centred**2 * mask).sum() / mask.sum(), "data")',
    ),
    line(
        "bessel correction from a local count",
        "clipped_policy",
        'count = lax.psum(mask.sum(), "data")',
        "count = mask.sum()",
    ),
    line(
        "gathered scores interleaved",
        "clipped_policy",
        'lax.all_gather(scores, "data", tiled=True)',
        'lax.all_gather(scores, "data", axis=1).ravel()',
    ),
    line(
        "score slice starts at the rank",
        "clipped_policy",
        'lax.axis_index("data") * len(scores)',
        'lax.axis_index("data")',
    ),
    line("largest scores averaged", "clipped_policy", "lax.pmax(", "lax.pmean("),
    Fault(
        "policy gradients clipped before their sum",
        "clipped_policy",
        {
            '    grads = lax.psum(grads, "data")\n    grads = clip(grads)\n': (
                '    grads = clip(grads)  # wrong\n    grads = lax.psum(grads, "data")\n'
            )
        },
    ),
    line(
        "kl controller counts local answers",
        "clipped_policy",
        'len(mask) * lax.axis_size("data")',
        "len(mask)",
    ),
    line(
        "normalized policy loss averaged again",
        "clipped_policy",
        'lax.psum(loss, "data")',
        'lax.pmean(loss, "data")',
    ),
    line(
        "policy head left out of the sum",
        "clipped_policy",
        'lax.psum(grads, "data")',
        'grads | {k: lax.psum(grads[k], "data") for k in ("embed", "hidden")}',
    ),
    line(
        "time step agreed along x only", "heated_box", "lax.pmax(rate, AXES)", 'lax.pmax(rate, "x")'
    ),
    line("halo sends the near edge", "heated_box", "ppermute(u[:, -1:],", "ppermute(u[:, :1],"),
    line("both halos travel upward", "heated_box", "axis, downward)", "axis, upward)"),
    line(
        "wall at every lower edge",
        "heated_box",
        "jnp.where(rank == 0, u[:, :1].at[dim].multiply(-1), below)",
        "u[:, :1].at[dim].multiply(-1)",
    ),
    line(
        "far wall placed by the other axis",
        "heated_box",
        "rank == size - 1",
        'rank == lax.axis_size("x") - 1',
    ),
    line("cell width from the local grid", "heated_box", '1 / (ny * lax.axis_size("y"))', "1 / ny"),
    line(
        "cell offset counts ghost cells",
        "heated_box",
        'lax.axis_index("x") * nx',
        'lax.axis_index("x") * (nx + 2)',
    ),
    line(
        "heater normalised per tile", "heated_box", "lax.psum(heater.sum(), AXES)", "heater.sum()"
    ),
    line(
        "energy integral averaged",
        "heated_box",
        "lax.psum(kinetic.sum()",
        "lax.pmean(kinetic.sum()",
    ),
    line(
        "inner edges add to the wall force",
        "heated_box",
        'jnp.where(lax.axis_index("x") == 0, pressure(u)[0], 0)',
        "pressure(u)[0]",
    ),
]
