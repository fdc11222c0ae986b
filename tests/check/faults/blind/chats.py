"""Faults in a split chat model, a ring over video, a staged tagger and electrostatics."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line("query gain not synced", "split_chat", 'enter(params["gain"]))', 'params["gain"])'),
    line(
        "slopes from local head count", "split_chat", '(count * lax.axis_size("model")))', "count)"
    ),
    line(
        "gradients averaged again",
        "split_chat",
        "lax.psum((loss,",
        "lax.pmean((loss,",
        {"lax.psum(is_reply.sum()": "lax.pmean(is_reply.sum()"},
    ),
    line(
        "bias before the sum",
        "split_chat",
        'params["down"]) + params["bias"]',
        'params["down"] + params["bias"])',
    ),
    line("vocabulary bound inclusive", "split_chat", "(local <", "(local <="),
    line(
        "local largest logit",
        "split_chat",
        'lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), "model")',
        "lax.stop_gradient(logits).max(-1, keepdims=True)",
    ),
    line(
        "plain psum repeats in backward",
        "split_chat",
        'leave(mixed.reshape(*x.shape[:2], -1) @ params["out"])',
        'lax.psum(mixed.reshape(*x.shape[:2], -1) @ params["out"], "model")',
    ),
    line(
        "log before the sum",
        "split_chat",
        "jnp.log(leave(jnp.exp(logits).sum(-1)))",
        "leave(jnp.log(jnp.exp(logits).sum(-1)))",
    ),
    line(
        "replies counted on wrong axis",
        "split_chat",
        'lax.psum(is_reply.sum(), "data")',
        'lax.psum(is_reply.sum(), "model")',
    ),
    line(
        "clipped by the local norm",
        "split_chat",
        'jnp.sqrt(lax.psum(split, "model")',
        "jnp.sqrt(split",
    ),
    line(
        "rotary restarts on each rank",
        "ring_video",
        "frames), rotate(k, frames)",
        "own), rotate(k, own)",
    ),
    line(
        "source counted backwards",
        "ring_video",
        "(rank -",
        "(rank +",
        {'(k, v, is_real), "time")': '(k, v, is_real), "time", offset=-1)'},
    ),
    line(
        "values stay at home",
        "ring_video",
        "v, is_real = rsdist.shift((k, v,",
        "is_real = rsdist.shift((k,",
    ),
    line("causal mask on every block", "ring_video", "(ages >= 0)", "(own[:, None] >= own)"),
    Fault(
        "no gradient through the ring",
        "ring_video",
        {'(k, v, is_real), "time")': 'lax.stop_gradient((k, v, is_real)), "time")  # wrong'},
    ),
    line(
        "norm mixes clips",
        "ring_video",
        'keepdims=True), "time",',
        'keepdims=True), ("data", "time"),',
    ),
    line(
        "first frames averaged",
        "ring_video",
        'rsdist.broadcast(x[:, :PATCHES], "time", root=0)',
        'rsdist.all_reduce(x[:, :PATCHES], "time", op="mean")',
    ),
    line("halo sends first frame", "ring_video", "-PATCHES:],", ":PATCHES],"),
    line("frame offset in patches", "ring_video", "rank * count", "rank * q.shape[1]"),
    line("loss summed over replicas", "ring_video", '"data", op="mean")', '"data")'),
    line("depths dealt round robin", "staged_tagger", "* count +", '+ lax.axis_size("stage") *'),
    line(
        "mask of the newest microbatch",
        "staged_tagger",
        "is_word[batch])",
        "is_word[jnp.minimum(time, batches - 1)])",
    ),
    line(
        "drain ticks penalized", "staged_tagger", "(batch >= 0) & (batch < batches)", "batch >= 0"
    ),
    line("stage sends its input", "staged_tagger", "lax.ppermute(y,", "lax.ppermute(x,"),
    line(
        "outputs read before filling", "staged_tagger", "outputs[stages - 1 :]", "outputs[:batches]"
    ),
    line("loss from the first stage", "staged_tagger", "stages - 1,", "0,"),
    line(
        "words counted on every stage",
        "staged_tagger",
        'lax.psum(is_word.sum(), "data")',
        'lax.psum(lax.psum(is_word.sum(), "data"), "stage")',
    ),
    line(
        "penalty averaged over stages",
        "staged_tagger",
        "lax.psum(penalties.sum(),",
        "lax.pmean(penalties.sum(),",
    ),
    Fault(
        "embedding gradient summed twice",
        "staged_tagger",
        {
            "    squares = jax.tree.map(": (
                '    grads["words"] = lax.psum(grads["words"], "stage")  # wrong\n'
                "    squares = jax.tree.map("
            )
        },
    ),
    line("sent to the stage before", "staged_tagger", "(i +", "(i -"),
    line("lower halo from above", "electrostatics", "offset=-1, wrap=False)", "wrap=False)"),
    line(
        "periodic within the tile",
        "electrostatics",
        'rsdist.shift(tall[:, -1:], "y")',
        "tall[:, -1:]",
    ),
    line("dot product over one axis", "electrostatics", "BOTH)", '"x")'),
    line("spacing from local rows", "electrostatics", '(count * rsdist.size("x"))', "count"),
    line("rows from the wrong rank", "electrostatics", 'rsdist.rank("x")', 'rsdist.rank("y")'),
    line(
        "each tile made neutral",
        "electrostatics",
        'rsdist.all_reduce(density.mean(), BOTH, op="mean")',
        "density.mean()",
    ),
    line(
        "permittivity halo not exchanged",
        "electrostatics",
        "neighbours(with_halo(permittivity)))",
        ('neighbours(jnp.pad(jnp.pad(permittivity, [(1, 1), (0, 0)]), [(0, 0), (1, 1)], "wrap")))'),
    ),
    line("peak fields added", "electrostatics", 'BOTH, op="max")', "BOTH)"),
    line(
        "energy reduced twice",
        "electrostatics",
        "dot(density, potential)",
        "rsdist.all_reduce(dot(density, potential), BOTH)",
    ),
    line(
        "only the neighbour's charge",
        "electrostatics",
        'rsdist.scan(per_row.sum(), "x", exclusive=True)',
        'rsdist.shift(per_row.sum(), "x", wrap=False)',
    ),
]
