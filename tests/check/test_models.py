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
    "replicated gain counted on every rank in the norm",
    "ring turns the other way",
    "padded in front",
    "layers of a stage reversed",
    "halo after the block",
    "each block starts from the old state",
    "gathered logits in the split cross entropy",
    "jacobian of replicated parameters",
    "clipped before the gradients are summed",
    "loss divided by the global microbatch and then averaged",
    "every block starts from the kept state",
    "periodic seam left open",
    "unbiased variance by the local batch",
    "norms of shards averaged",
    "halo too narrow for the dilation",
    "exchanged blocks summed in the wrong layout",
    "turns limited by the local size",
    "gradients summed again in each microbatch",
    "vocabulary split as if unpadded",
    "time embedding left out of the mean",
    "means of the ranks averaged without their counts",
    "negative slots wrap round",
    "shards weighted by their peak score",
    "token ids left local",
    "bucket counts of the first tables",
    "decay counted on each rank",
    "last bucket of gradients is not sent",
    "helper sums what is already whole",
    "slots taken as contiguous",
    "every rank stores the new token",
    "layer offset lacks stride",
    "logits shifted by local peak",
    "score slice starts at the rank",
    "mean after an implicit sum",
    "carried state split in another order",
    "norm statistic has no backward sum",
    "copy before the shared projection",
    "stash ignores the warm-up",
    "bubble gradients accumulated",
    "document ids stay home",
    "documents counted over data",
    "rotary base from block length",
    "drop key from the clock",
    "final norm on every stage",
    "traces from one row of tiles",
    "seams counted twice",
    "values stay home",
    "old max carried on",
    "key offset strides by ring size",
    "second chunk not mirrored",
    "blocks averaged equally",
    "first keys sent again",
    "targets not reordered",
    "key places taken as contiguous",
    "layers dealt in blocks",
    "bubbles add to the penalty",
    "stages share dropout masks",
    "warmup overwrites the queue",
    "label count assumed equal",
    "bubbles write the cache",
    "position from the tick",
    "finished packets wrap round",
    "vocabulary end inclusive",
    "halo over the wrong axis",
    # Of the blind ones.
    "mean of means",
    "columns gathered as rows",
    "trust ratio per shard",
    "foreign tokens not masked",
    "padding mask stays behind",
    "target from the wrong side",
    "bubbles penalised",
    "input sent",
    "offset of other axis",
    "labels split otherwise",
    "reduced twice",
    "replicas not counted",
    "local loss",
    "priorities reordered",
    "slopes from local head count",
    "bias before the sum",
    "vocabulary bound inclusive",
    "local largest logit",
    "clipped by the local norm",
    "rotary restarts on each rank",
    "source counted backwards",
    "values stay at home",
    "causal mask on every block",
    "halo sends first frame",
    "frame offset in patches",
    "stage sends its input",
    "rows from the wrong rank",
    "permittivity halo not exchanged",
}
if jax.__version_info__ < (0, 12):
    # JAX 0.10 gives the call of the custom_vjp function, and 0.12 the line in its backward rule.
    NAMED_ELSEWHERE |= {
        "gradients go round the same way as the blocks",
        "gradient averaged on entry",
        "gradient summed on leaving",
    }
else:
    NAMED_ELSEWHERE |= {"gather whose gradient is only sliced", "backward slices without summing"}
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
    assert is_named or fault.name in NAMED_ELSEWHERE, error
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
