"""A user's program: it sums over the ranks, and the last of them outlives the others."""

import signal
import socket
import sys
import time

import jax
import numpy as np

import rsdist
import rsdist.compat as dist

asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
rsdist.initialize(90)
rank, size = jax.process_index(), jax.process_count()
if "until-signal" in sys.argv:
    print("waiting for the signal", flush=True)
    while not asked:
        time.sleep(0.05)
    time.sleep(1)
total = jax.pmap(lambda x: rsdist.all_reduce(x, "i"), "i")(np.array([rank + 1]))
total = np.asarray(total).item()
if rank == size - 1 > 0:
    time.sleep(3)
where = f"{socket.gethostname()}:{dist.get_local_rank()}"
print(f"\nrank {rank} of {size} on {where} has {total}.", flush=True)
