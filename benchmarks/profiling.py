"""What the check for a running profiler adds to an eager sum of 8 bytes.

    rsdist run -n 2 benchmarks/profiling.py

The rival is the same code with a check that does nothing, in C, and so costs almost no time.
"""

import statistics
import time

import numpy as np
import torch

import rsdist.compat as dist
from rsdist.engine.operations import reducing

CALLS, ROUNDS = 2000, 100

dist.init_process_group("shm")
checks = {"with": reducing.is_profiled, "without": bool}
for kind, x in {"NumPy": np.zeros(2, "f"), "torch": torch.zeros(2)}.items():
    times = {name: [] for name in checks}
    for _ in range(ROUNDS):
        for name, check in checks.items():
            reducing.is_profiled, start = check, time.perf_counter()
            for _ in range(CALLS):
                dist.all_reduce(x)
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    ratio = statistics.median(np.divide(*times.values()))
    if dist.is_master():
        print(
            f"{kind}: {statistics.median(times['with']):.2f} µs, {ratio - 1:.1%} more than without"
        )
