"""Trains on the handwritten digits, and ends with the same parameters whichever ranks are lost.

Run it with `rsdist run -n 3 --min-ranks 1 --max-restarts 5 examples/elastic.py`, and kill any of
the processes that it lists.
"""

import argparse
import os
import time

import jax
import numpy as np
import optax
from digits import BATCH_SIZE, initial_state, load_data, predict, train_step

import rsdist

STEPS_BETWEEN_COMMITS = 10


def own_part(data, indices, mask):
    """This rank's share of a global batch. Padding lets any number of ranks divide it."""
    rank, size = jax.process_index(), jax.process_count()
    rows = np.arange(rank, len(indices) + -len(indices) % size, size)
    indices, mask = (
        indices.take(rows, mode="clip"),
        mask.take(rows, mode="clip") & (rows < len(mask)),
    )
    return rsdist.shard_batch([array[indices] for array in data], mask)


def make_sampler(data):
    """Every rank walks through the same global batches, so they do not depend on the world."""
    return rsdist.DistributedSampler(len(data[0]), num_replicas=1, rank=0)


def train(data, args, state, commit):
    print(f"process {os.getpid()} is rank {jax.process_index()} of {jax.process_count()}")
    sampler, step = make_sampler(data), jax.pmap(train_step, "data")
    sampler.load_state_dict(state["sampler"])
    model = rsdist.replicate(state["model"], axis_name="data")
    for epoch in range(sampler.epoch, args.epochs):
        sampler.set_epoch(epoch)
        for count, batch in enumerate(sampler.batches(BATCH_SIZE), 1):
            model, _ = step(model, own_part(data, *batch))
            if count % STEPS_BETWEEN_COMMITS == 0:
                commit({"model": model, "sampler": sampler.state_dict()})
            time.sleep(args.pause)
    return model[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds after each step")
    args = parser.parse_args()

    training, held_out = load_data()
    state = {"model": initial_state(), "sampler": make_sampler(training).state_dict()}
    params = rsdist.elastic.run(lambda *given: train(training, args, *given), state)

    # A rank that is lost from here on ends the job, so this part does without the others.
    params = rsdist.unreplicate(params)
    score = np.mean(predict(params, held_out[0]).argmax(-1) == held_out[1])
    print(f"Held-out accuracy: {score:.2%}; norm of the parameters: {optax.tree.norm(params):.4f}")


if __name__ == "__main__":
    main()
