"""Faults in two rings and two pipelines whose turns are unlike those of one device."""

from tests.check.planting import Fault

line = Fault.on_one_line

FAULTS = [
    line(
        "rotary positions restart",
        "causal_ring",
        'lax.axis_index("context") * tokens.shape[1] + jnp.arange(tokens.shape[1])',
        "jnp.arange(tokens.shape[1])",
    ),
    line(
        "source counted forwards",
        "causal_ring",
        "(rank -",
        "(rank +",
        {"(i + 1) % size": "(i - 1) % size"},
    ),
    line("accumulator not rescaled", "causal_ring", "* decay[..., None] +", "+"),
    line("values stay home", "causal_ring", 'lax.ppermute(v, "context", ring)', "v"),
    line(
        "triangle on every block",
        "causal_ring",
        "jnp.where(rows[:, None] >= columns,",
        "jnp.where(jnp.tri(length, dtype=bool),",
    ),
    line("query rank from data axis", "causal_ring", "= rank", '= lax.axis_index("data")'),
    line(
        "loss summed over context",
        "causal_ring",
        'lax.pmean(losses.mean(), ("data", "context"))',
        'lax.pmean(lax.psum(losses.mean(), "context"), "data")',
    ),
    line("old max carried on", "causal_ring", "new_top,", "top,"),
    line(
        "sent keys detached", "causal_ring", "lax.ppermute(k,", "lax.ppermute(lax.stop_gradient(k),"
    ),
    line("key offset strides by ring size", "causal_ring", "source * length", "source * size"),
    line(
        "second chunk not mirrored",
        "zigzag_ring",
        '2 * lax.axis_size("ring") - 1 -',
        'lax.axis_size("ring") +',
        {"(i, 2 * n - 1 - i)": "(i, n + i)"},
    ),
    line(
        "owner not wrapped",
        "zigzag_ring",
        '(rank - hop) % lax.axis_size("ring")',
        "rank - hop",
        {"places(owner,": 'places(owner % lax.axis_size("ring"),'},
    ),
    line(
        "blocks averaged equally", "zigzag_ring", "jax.nn.sigmoid(block_lse - lse)", "1 / (hop + 1)"
    ),
    line(
        "first keys sent again", "zigzag_ring", "send(keys), send(values)),", "send(k), send(v)),"
    ),
    line("targets not reordered", "zigzag_ring", "targets[:, order])", "targets)"),
    line(
        "loss of one shard",
        "zigzag_ring",
        'lax.pmean(jnp.mean(errors.astype("float32") ** 2), "ring")',
        'jnp.mean(errors.astype("float32") ** 2)',
    ),
    line(
        "key places taken as contiguous",
        "zigzag_ring",
        "places(owner, length)",
        "owner * length + jnp.arange(length)",
    ),
    Fault(
        "key gradients do not travel",
        "zigzag_ring",
        {
            "k, v, dk, dv = send((k, v, dk, dv))": "k, v = send((k, v))  # wrong",
            "mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)": (
                "mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)  # wrong"
            ),
        },
    ),
    Fault(
        "backward softmax per block",
        "zigzag_ring",
        {
            "p = jnp.exp(masked_scores(q, k, hop) - lse)": (
                "p = jax.nn.softmax(masked_scores(q, k, hop))  # wrong"
            ),
            "mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)": (
                "mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)  # wrong"
            ),
        },
    ),
    Fault(
        "query gradient overwritten",
        "zigzag_ring",
        {
            "dq + ds @ k, dk + ds.mT @ q, dv + p.mT @ grad": (
                "ds @ k, dk + ds.mT @ q, dv + p.mT @ grad  # wrong"
            ),
            "mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)": (
                "mixed = ring_attention(q * q.shape[-1] ** -0.5, k, v)  # wrong"
            ),
        },
    ),
    line(
        "layers dealt in blocks",
        "circular_pipeline",
        "w.reshape(REPEATS, stages, -1, *w.shape[1:])",
        "w.reshape(stages, REPEATS, -1, *w.shape[1:]).swapaxes(0, 1)",
    ),
    line(
        "stage ring reversed",
        "circular_pipeline",
        "[(i, (i + 1) % stages)",
        "[((i + 1) % stages, i)",
    ),
    line("repeat from the clock", "circular_pipeline", "jnp.clip(work", "jnp.clip(t"),
    line(
        "bubbles add to the penalty",
        "circular_pipeline",
        "jnp.where(is_busy, penalty, 0)",
        "penalty",
    ),
    line(
        "stages share dropout masks",
        "circular_pipeline",
        "(repeat * stages + stage)",
        "repeat * stages",
    ),
    line("ring not drained", "circular_pipeline", "microbatches + stages - 1)", "microbatches)"),
    line(
        "warmup overwrites the queue",
        "circular_pipeline",
        "jnp.where(returned >= 0, stored, queue)",
        "stored",
        {"returned % microbatches": "jnp.maximum(returned, 0) % microbatches"},
    ),
    line(
        "queue of the last stage",
        "circular_pipeline",
        "lax.psum(jnp.where(stage == 0,",
        "lax.psum(jnp.where(stage == stages - 1,",
    ),
    line(
        "penalty averaged over stages",
        "circular_pipeline",
        "lax.psum(penalties.sum(),",
        "lax.pmean(penalties.sum(),",
    ),
    line(
        "label count assumed equal",
        "circular_pipeline",
        'lax.psum((labels >= 0).sum(), "data")',
        '(labels >= 0).sum() * lax.axis_size("data")',
    ),
    line(
        "windows by local layer number",
        "chunked_prefill",
        'rsdist.rank("stage") * depth + jnp.arange(depth)',
        "jnp.arange(depth)",
    ),
    line(
        "slopes from local head count",
        "chunked_prefill",
        '(heads * rsdist.size("tensor")))',
        "heads)",
    ),
    line(
        "bias added on each shard",
        "chunked_prefill",
        'rsdist.all_reduce(part, "tensor") + weights["bias"],',
        'rsdist.all_reduce(part + weights["bias"], "tensor"),',
    ),
    line(
        "heads not summed",
        "chunked_prefill",
        'rsdist.all_reduce(part, "tensor")',
        "part",
        {
            'jnp.einsum("hte,hed->td", mixed, weights["out"])': (
                'rsdist.all_reduce(jnp.einsum("hte,hed->td", mixed, weights["out"]), "tensor")'
            )
        },
    ),
    line(
        "bubbles write the cache",
        "chunked_prefill",
        "jnp.where(is_live, written, cache)",
        "written",
    ),
    line(
        "position from the tick",
        "chunked_prefill",
        'run_stage(params["layers"], cache, x, start)',
        'run_stage(params["layers"], cache, x, tick * CHUNK)',
    ),
    line("finished packets wrap round", "chunked_prefill", '"stage", wrap=False)', '"stage")'),
    line(
        "outputs taken too early",
        "chunked_prefill",
        "jnp.concatenate(outputs[last:])",
        "jnp.concatenate(outputs[: len(chunks)])",
    ),
    line(
        "hidden states of all stages added",
        "chunked_prefill",
        'rsdist.broadcast(hidden, "stage", root=last)',
        'rsdist.all_reduce(hidden, "stage")',
        {
            "jnp.concatenate(outputs[last:])": (
                "jnp.where(stage == last, jnp.concatenate(outputs[last:]), 0)"
            )
        },
    ),
    line("peak over the wrong axis", "chunked_prefill", '"tensor",', '"stage",'),
]
