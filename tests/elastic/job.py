"""Elastic training that goes on until a file appears: `job.py MODE FOLDER`."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

SAMPLES, BATCH, RATE = 50, 12, 0.002
INPUTS = np.random.default_rng(0).normal(size=(SAMPLES, 3)).astype(np.float32)
TARGETS = np.sin(INPUTS).sum(1)


class KillsInCommit:
    """`commit` copies this, and so a rank dies in the middle of one if a file says so."""

    def __deepcopy__(self, _):
        if Path(sys.argv[2], f"die in commit {os.getpid()}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return self


def die_on_request_in_a_recovery():
    """A file can say after how many more of the exchanges that form a world this rank dies."""
    from rsdist.control.peers import Peers

    exchange, request = Peers.exchange, Path(sys.argv[2], f"die in recovery {os.getpid()}")

    def counting(peers, what, *arguments, **settings):
        answers = exchange(peers, what, *arguments, **settings)
        if what != "commit" and request.exists():
            request.write_text(left := request.read_text()[1:])
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)
        return answers

    Peers.exchange = counting


def undisturbed(steps):
    """The parameters and the visits to each sample, from NumPy on one process."""
    from rsdist import DistributedSampler

    w, momentum, visits = np.zeros(3), np.zeros(3), np.zeros(SAMPLES)
    sampler, done = DistributedSampler(SAMPLES, 1, 0), 0
    while done < steps:
        order = np.array(sampler.get_indices())
        for first in range(0, SAMPLES, BATCH)[: steps - done]:
            rows = order[first : first + BATCH]
            momentum = 0.9 * momentum + 2 * (INPUTS[rows] @ w - TARGETS[rows]) @ INPUTS[rows] / len(
                rows
            )
            w, done = w - RATE * momentum, done + 1
            visits[rows] += done
        sampler.set_epoch(sampler.epoch + 1)
    return w, visits


def make_step(mode):
    """A function of the weights and this rank's batch, to the gradient, the rows and the end."""
    import jax

    import rsdist
    import rsdist.compat as dist

    def squares(w, rows, mask):
        errors = jax.numpy.asarray(INPUTS)[rows] @ w - jax.numpy.asarray(TARGETS)[rows]
        return (errors**2 * mask).sum(), mask.sum()

    def facts(rows, mask, enough):
        return jax.numpy.zeros(SAMPLES).at[rows].add(mask), enough.sum()

    def on_rank(w, batch):
        (rows, enough), mask = batch
        _, gradient = rsdist.value_and_grad(squares, "i", weighted=True)(w, rows, mask)
        return gradient, *rsdist.all_reduce(facts(rows, mask, enough), "i")

    if mode == "pmap":
        step = jax.pmap(on_rank, "i")
        return lambda w, *batch: rsdist.unreplicate(
            step(rsdist.replicate(w, axis_name="i"), rsdist.shard_batch(*batch))
        )
    if mode == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices(), ("i",))
        specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P()}
        step = jax.jit(jax.shard_map(on_rank, mesh=mesh, **specs))
        return lambda w, *batch: rsdist.to_host(
            step(rsdist.replicate(w, mesh=mesh), rsdist.shard_batch(*batch, mesh=mesh))
        )
    size = dist.init_process_group("tcp" if mode == "ddp-tcp" else "gloo").size()
    ddp = dist.DistributedDataParallel(jax.numpy.zeros(3))
    gradient_of = ddp.value_and_grad(lambda w, rows, mask: squares(w, rows, mask)[0])

    def eager(w, batch, mask):
        used, enough = dist.all_reduce(jax.jit(facts)(batch[0], mask, batch[1]))
        return np.asarray(gradient_of(w, batch[0], mask)[1] * size / used.sum()), used, enough

    return eager


def train(state, commit):
    import rsdist

    mode, folder = sys.argv[1], Path(sys.argv[2])
    sampler, step = rsdist.DistributedSampler(SAMPLES), make_step(mode)
    sampler.load_state_dict(state["sampler"])
    size, first = sampler.num_replicas, state["step"]
    while True:
        for rows, mask in sampler.batches(BATCH // size):
            enough = np.full(len(rows), (folder / "enough").exists(), np.float32)
            gradient, used, enough = step(state["w"], (rows, enough), mask)
            state["step"] += 1
            state["momentum"] = 0.9 * state["momentum"] + gradient
            state["w"] = state["w"] - RATE * state["momentum"]
            # Weighted by the step, so that a sample that is dropped, repeated or moved shows.
            state["visits"] += state["step"] * np.asarray(used, float)
            if state["step"] % 3 == 0:
                commit({**state, "sampler": sampler.state_dict()})
            if state["step"] == first + 3:
                note_progress(folder, size)
            if enough:
                return state
            if (request := folder / f"hang {os.getpid()}").exists():
                request.unlink()
                threading.Event().wait()
            time.sleep(0.01)
        sampler.set_epoch(sampler.epoch + 1)


def note_progress(folder, size):
    me = psutil.Process()
    facts = {"pid": me.pid, "size": size, "time": time.time(), "bytes": me.memory_info().rss}
    facts |= {"threads": me.num_threads(), "descriptors": me.num_fds()}
    with open(folder / "progress", "a") as log:
        log.write(json.dumps({**facts, "python threads": threading.active_count()}) + "\n")


def main():
    import jax

    import rsdist

    faulthandler.register(signal.SIGUSR2)
    die_on_request_in_a_recovery()
    zeros, sampler = np.zeros(3, np.float32), rsdist.DistributedSampler(SAMPLES)
    state = {"w": zeros, "momentum": zeros, "visits": np.zeros(SAMPLES), "step": 0}
    state |= {"sampler": sampler.state_dict(), "trap": KillsInCommit()}
    try:
        state = rsdist.elastic.run(train, state, timeout=90)
    except rsdist.PeerLostError as error:
        state = error.state
        print("saving after the loss of", *error.ranks, jax.numpy.ones(2).sum())
    result = {name: np.asarray(state[name]).tolist() for name in ("w", "visits", "step")}
    Path(sys.argv[2], f"result {os.getpid()}").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
