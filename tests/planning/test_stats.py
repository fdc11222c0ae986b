"""`rsdist.stats` of compiled steps, and its table. The conformance suite has the eager calls."""

import time

import jax
import numpy as np

import rsdist
import rsdist.compat as dist
from rsdist.viz import OperationStats, Stats
from tests.worlds import launch


def count_compiled_and_eager_calls():
    rsdist.initialize()
    rank = dist.init_process_group("gloo").rank
    step = jax.pmap(lambda x: jax.lax.all_gather(jax.lax.psum(x, "i")[:2], "i"), "i")
    step(x := np.ones((1, 256), np.float32)).block_until_ready()
    dist.barrier()
    rsdist.stats(reset=True)
    start = time.monotonic()
    for late in (1, 0, 0):
        time.sleep(late * rank)
        step(x).block_until_ready()
    elapsed = time.monotonic() - start
    dist.all_reduce(x)
    gathers, eager, sums = rsdist.stats()
    assert rsdist.stats() == (gathers, eager, sums)
    assert (gathers.operation, gathers.calls, gathers.bytes) == ("all_gather", 3, 24)
    assert (sums.operation, sums.compiled, sums.calls, sums.bytes) == ("all_reduce", True, 3, 3072)
    assert (eager.operation, eager.compiled, eager.calls) == ("all_reduce", False, 1)
    assert sums.moving > 0 and sums.waiting + sums.moving < elapsed
    assert sums.waiting < elapsed - 1 if rank else sums.waiting > 0.5


def test_compiled_steps_count_beside_eager_calls():
    launch(2, count_compiled_and_eager_calls)


def test_the_table():
    stats = Stats(
        [
            OperationStats("all_reduce", True, 1200, 4800, 0.25, 0.002, "shared memory"),
            OperationStats("send", False, 1, 8, None, None, "<MPI>"),
        ]
    )
    assert str(stats).splitlines() == [
        "operation   compiled  calls  bytes  waiting, s  moving, s  transport",
        "----------  --------  -----  -----  ----------  ---------  -------------",
        "all_reduce  yes       1,200  4,800    0.250000   0.002000  shared memory",
        "send        no            1      8           ?          ?  <MPI>",
        "1,201 calls. This rank waited 0.250 s for others, and moved data for 0.002 s, "
        "leaving out each ?.",
    ]
    page = stats._repr_html_()
    assert page.count("<tr>") == 3 and "&lt;MPI&gt;" in page and "<p>1,201 calls." in page
