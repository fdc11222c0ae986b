"""`examples/elastic.py`, with and without faults."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.launch.jobs import eventually, launch
from tests.processes import ROOT, run

EXAMPLE = ROOT / "examples/elastic.py", "--epochs", 8


def results(output):
    return np.float64(re.findall(r"accuracy: ([\d.]+)%; norm of the parameters: ([\d.]+)", output))


@pytest.mark.slow
@pytest.mark.ci
def test_it_ends_as_on_one_process_though_rank_0_is_killed():
    (expected,) = results(run(sys.executable, *EXAMPLE, "--pause", 0).stdout)
    with launch("-n", 3, "--min-ranks", 1, *EXAMPLE, "--pause", 0.05) as launcher:
        eventually(lambda: "is rank 0 of 3" in launcher.output)
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.finish(4)
        os.kill(int(re.search(r"process (\d+) is rank 0", launcher.output)[1]), signal.SIGKILL)
        assert launcher.finish() == 0 and "world size 2" in launcher.output
        np.testing.assert_allclose(results(launcher.output), [expected] * 2, rtol=1e-4)
    assert expected[0] > 95
