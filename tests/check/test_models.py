"""The right models pass, and the faults that are planted in them are found."""

import warnings

import jax
import pytest

from rsdist import CheckError, check
from rsdist.planning.check import meshes
from rsdist.planning.check.baseline import Baseline
from rsdist.planning.check.runs import Run
from tests.check import faults, models
from tests.check.faults import basic, blind

DTYPES = ["float32", "bfloat16"]
FAULTS = faults.FAULTS + blind.FAULTS
# In bfloat16, rounding alone flips their choices or drowns their results, and the notes say so.
COARSE = {"monte_carlo", "decoding", "solver", "convolution", "split_chat", "split_translator"}
COARSE |= {"acoustics", "clipped_policy", "ring_encoder", "staged_transformer"}
IN_CI = {
    "edges wrap within a rank": pytest.mark.long,
    "blocks counted the other way round": [pytest.mark.slow, pytest.mark.ci],
    "copied gain counted twice in the norm": [pytest.mark.slow, pytest.mark.ci],
    "halo from the far edge": [pytest.mark.slow, pytest.mark.ci],
    "policy head left out of the sum": [pytest.mark.slow, pytest.mark.ci],
    "head outputs averaged": [pytest.mark.slow, pytest.mark.ci],
    "cell width from the local grid": [pytest.mark.slow, pytest.mark.ci],
    "pipeline never drained": [pytest.mark.slow, pytest.mark.ci],
    "last turn left out": [pytest.mark.slow, pytest.mark.ci],
    "repeat from the clock": [pytest.mark.slow, pytest.mark.ci],
    "sent backwards": [pytest.mark.slow, pytest.mark.newest],
    "no gradient between stages": [pytest.mark.slow, pytest.mark.newest],
}
# These are caught, but at a line other than the marked one.
NAMED_ELSEWHERE = {
    "fully_sharded: replicated gain counted on every rank in the norm",
    "ring_attention: ring turns the other way",
    "pipeline: padded in front",
    "pipeline: layers of a stage reversed",
    "experts: halo after the block",
    "state_space: each block starts from the old state",
    "tensor_parallel: gathered logits in the split cross entropy",
    "monte_carlo: jacobian of replicated parameters",
    "data_parallel: clipped before the gradients are summed",
    "fully_sharded: loss divided by the global microbatch and then averaged",
    "state_space: every block starts from the kept state",
    "particle_mesh: periodic seam left open",
    "data_parallel: unbiased variance by the local batch",
    "fully_sharded: norms of shards averaged",
    "convolution: halo too narrow for the dilation",
    "graph: exchanged blocks summed in the wrong layout",
    "solver: turns limited by the local size",
    "sequence_parallel: gradients summed again in each microbatch",
    "language_head: vocabulary split as if unpadded",
    "diffusion: time embedding left out of the mean",
    "mixture: means of the ranks averaged without their counts",
    "flash_decoding: negative slots wrap round",
    "flash_decoding: shards weighted by their peak score",
    "flash_decoding: token ids left local",
    "recommender: bucket counts of the first tables",
    "recommender: decay counted on each rank",
    "recommender: last bucket of gradients is not sent",
    "kalman: helper sums what is already whole",
    "decoding: slots taken as contiguous",
    "decoding: every rank stores the new token",
    "gpipe: layer offset lacks stride",
    "masked_encoder: logits shifted by local peak",
    "clipped_policy: score slice starts at the rank",
    "sharded_recurrence: mean after an implicit sum",
    "sharded_recurrence: carried state split in another order",
    "split_attention: norm statistic has no backward sum",
    "split_attention: copy before the shared projection",
    "staged_regression: stash ignores the warm-up",
    "staged_regression: bubble gradients accumulated",
    "ring_decoder: document ids stay home",
    "ring_decoder: documents counted over data",
    "ring_decoder: rotary base from block length",
    "staged_transformer: drop key from the clock",
    "staged_transformer: final norm on every stage",
    "acoustics: traces from one row of tiles",
    "acoustics: seams counted twice",
    "causal_ring: values stay home",
    "causal_ring: old max carried on",
    "causal_ring: key offset strides by ring size",
    "zigzag_ring: second chunk not mirrored",
    "zigzag_ring: blocks averaged equally",
    "zigzag_ring: first keys sent again",
    "zigzag_ring: targets not reordered",
    "zigzag_ring: key places taken as contiguous",
    "circular_pipeline: layers dealt in blocks",
    "circular_pipeline: bubbles add to the penalty",
    "circular_pipeline: stages share dropout masks",
    "circular_pipeline: warmup overwrites the queue",
    "circular_pipeline: label count assumed equal",
    "chunked_prefill: bubbles write the cache",
    "chunked_prefill: position from the tick",
    "chunked_prefill: finished packets wrap round",
    "split_translator: vocabulary end inclusive",
    "shallow_water: halo over the wrong axis",
    # Of the blind ones.
    "segmenter: mean of means",
    "sharded_captioner: columns gathered as rows",
    "sharded_captioner: trust ratio per shard",
    "split_reader: foreign tokens not masked",
    "ring_audio: padding mask stays behind",
    "ring_audio: target from the wrong side",
    "staged_denoiser: bubbles penalised",
    "staged_denoiser: input sent",
    "groundwater: offset of other axis",
    "distiller: labels split otherwise",
    "sharded_critic: reduced twice",
    "sharded_critic: replicas not counted",
    "sharded_critic: local loss",
    "sharded_critic: priorities reordered",
    "split_chat: slopes from local head count",
    "split_chat: bias before the sum",
    "split_chat: vocabulary bound inclusive",
    "split_chat: local largest logit",
    "split_chat: clipped by the local norm",
    "ring_video: rotary restarts on each rank",
    "ring_video: source counted backwards",
    "ring_video: values stay at home",
    "ring_video: causal mask on every block",
    "ring_video: halo sends first frame",
    "ring_video: frame offset in patches",
    "staged_tagger: stage sends its input",
    "electrostatics: rows from the wrong rank",
    "electrostatics: permittivity halo not exchanged",
}
if jax.__version_info__ < (0, 12):
    # JAX 0.10 gives the call of the custom_vjp function, and 0.12 the line in its backward rule.
    NAMED_ELSEWHERE |= {
        "ring_attention: gradients go round the same way as the blocks",
        "tensor_parallel: gradient averaged on entry",
        "tensor_parallel: gradient summed on leaving",
    }
else:
    NAMED_ELSEWHERE |= {
        "graph: gather whose gradient is only sliced",
        "sharded_decoder: backward slices without summing",
    }
ADVICE = {
    "gathered negatives carry no gradient": "Remove the stop_gradient",
    "gathered logits given to the split loss": "none sums it over the ranks",
    "labels smoothed over a part of the vocabulary": "Average first: rsdist.all_reduce(shifted.",
    "values stay while keys go round": "all that belongs together is sent",
    "side input from another microbatch": "all that belongs together is sent",
    "mean over one axis of two": 'Add "y" to the axes',
    "blocks counted the other way round": "other positions",
    "no gradient through the other ranks' mean": "Remove the stop_gradient",
    "sent backwards": "Check the direction",
    "maximum of one rank's logits": "reduces only this rank's part",
    "maxima summed": "Check the op",
    "jacobian of replicated parameters": 'to="varying"',
    "softmax over local edges": "before line 33 uses it",
    "smoothing over the local vocabulary": "gives another number",
    "no gradient through the halo": "Remove the stop_gradient",
    "merge in base two of natural logarithms": "merges the ranks' own results",
    "pipeline never drained": "more turns than it has microbatches",
    "cooldown bubbles counted": "the turns in which it works on nothing",
    "pipeline runs backwards": "Check the direction",
    "policy head left out of the sum": "leaves out one that is partial too",
    "cell width from the local grid": "gives another number",
    "shared seed offset by the rank": "draws random numbers",
    "last turn left out": "uses what the last one brings",
    "document ids stay home": "all that belongs together is sent",
    "positions interleaved": "the length that multiplies it",
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", models.NAMES)
def test_a_right_model_passes_with_100_seeds(name, dtype):
    model = models.load(name)
    args, mesh = models.arguments(model, dtype), meshes.read_mesh(model.MESH)
    if (name, dtype) == ("decoding", "bfloat16"):
        with pytest.raises(CheckError, match="3 of 3 leaves can show no fault"):
            check(model.build, *args, mesh=model.MESH)
    else:
        with warnings.catch_warnings():
            if dtype == "bfloat16" and name in COARSE:
                warnings.filterwarnings("ignore", ".* leaves can show no fault")
            assert check(model.build, *args, mesh=model.MESH)
    # `check` would compile for each seed anew.
    alone, ranks = Run(model.build, meshes.along(mesh, ()), args), Run(model.build, mesh, args)
    rows = []
    for seed in range(100):
        alone.arrays = jax.tree.leaves(models.arguments(model, dtype, seed))
        alone.results = alone(alone.arrays)
        found = Baseline(alone, None).compare("", ranks(alone.arrays))
        assert not any(row.differs for row in found), (seed, found)
        if dtype == "float32" or name not in COARSE:
            assert 2 * sum(bool(row.note) for row in found) < len(found), (seed, found)
        rows += found
    worst = max(x.error / x.tolerance for x in rows if x.tolerance)
    widest = max(x.tolerance for x in rows)
    print(f"{name}, {dtype}: errors reach {worst:.2f} of the tolerance, and that {widest:.1e}")


@pytest.mark.parametrize(
    "fault",
    [pytest.param(x, id=x.name, marks=IN_CI.get(x.name, pytest.mark.slow)) for x in faults.FAULTS]
    + [pytest.param(x, id=f"blind: {x.name}", marks=pytest.mark.slow) for x in blind.FAULTS],
)
def test_a_fault_is_caught_and_its_line_named(fault):
    error, is_named = fault.run()
    assert error and error.axes
    assert is_named or f"{fault.model}: {fault.name}" in NAMED_ELSEWHERE, error
    assert ADVICE.get(fault.name, "") in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("fault", basic.FAULTS, ids=lambda fault: fault.name)
def test_a_fault_is_caught_in_bfloat16(fault):
    error, _ = fault.run("bfloat16")
    assert error and error.axes


@pytest.mark.slow
@pytest.mark.parametrize("fault", [x for x in FAULTS if x.mends], ids=lambda fault: fault.name)
def test_a_fault_that_another_line_mends_passes_then(fault):
    for mend in fault.mends.items():
        model, _ = fault.plant(mend)
        assert check(model.build, *models.arguments(model), mesh=model.MESH)
