import pytest

from tests.checks import World, on_ranks

slow = pytest.mark.slow
MODULE = "tests.compiled.world"
SWEEPS = ["every_", "random", "sizes"]
TWO_DEVICES = {"JAX_NUM_CPU_DEVICES": 2, "SEEDS": "0:3"}

test_compiled_steps = on_ranks(
    World("2x2", MODULE, 2, without=SWEEPS, **TWO_DEVICES),
    World("2x2-sweeps", MODULE, 2, marks=[slow, pytest.mark.ci], only=SWEEPS, **TWO_DEVICES),
    World("2", MODULE, 2, marks=[slow], SEEDS="5:10"),
    World("3", MODULE, 3, marks=[slow], SEEDS="10:15", LATE=60, only=["late", "sizes", "random"]),
    World("3x2", MODULE, 3, marks=[slow], JAX_NUM_CPU_DEVICES=2, SEEDS="15:25", only=["random"]),
)
