"""What every backend must do. Each rank runs this, on BACKEND, and expects TRANSPORT.

FOLDER/reductions holds `reference.pickled_reductions`. The backend "device" is the code behind
`nccl`, on CPU devices (see `exclusive`).
"""

import itertools
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsdist
import rsdist.compat as dist
from tests.checks import Checks
from tests.compat.exclusive import stand_in_for_nccl
from tests.compat.reference import DTYPES

# Several slots of shared memory, and no multiple of anything.
LARGE = 700_001
check = Checks()


def values(rank, *shape, dtype="float32"):
    return np.random.default_rng([rank, *shape]).integers(-99, 99, shape).astype(dtype)


def stacked(*shape, dtype="float32"):
    return np.stack([values(rank, *shape, dtype=dtype) for rank in range(SIZE)])


def repeated(row, length):
    return np.tile(row, length // row.size + 1)[:length]


def same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), (actual, expected)


def same_trees(actual, expected):
    jax.tree.map(same_bits, actual, expected)


def same_reduction(actual, expected, op):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if op == "mean":
        tolerance = float(jnp.finfo(actual.dtype).eps)
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), tolerance)
    elif op == "product" and actual.dtype.kind == "c":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        same_bits(actual[~np.isnan(actual)], expected[~np.isnan(actual)])


@check
def every_reduction_of_every_dtype():
    for (_, op), (rows, expected) in REDUCTIONS.items():
        mine = rows[RANK].copy()
        assert dist.all_reduce(mine, op) is mine
        same_reduction(mine, expected, op)


@check
def every_reduction_across_chunks_and_slices():
    """Rows are repeated past two slots of shared memory, and cut to no multiple of anything."""
    for index, ((_, op), (rows, expected)) in enumerate(REDUCTIONS.items()):
        if COMPILES and index % 9:
            continue
        length = ((2 << 20) + 4104) // rows.itemsize + 1
        result = dist.all_reduce(repeated(rows[RANK], length), op)
        period = expected.size
        same_reduction(result[:period], expected, op)
        if op in ("min", "max"):  # These hold NaNs, whose bits are not defined.
            same_reduction(result, repeated(expected, length), op)
        else:
            same_bits(result, repeated(result[:period], length))


@check
def rooted_and_scattered_reductions():
    for index, ((_, op), (rows, expected)) in enumerate(REDUCTIONS.items()):
        root = index % SIZE
        result = dist.reduce(rows[RANK].copy(), root, op.upper())
        same_reduction(result, expected if root == RANK else rows[RANK], op)
        # Compiling all of them would take XLA a minute. Nine is prime to the ops of a dtype.
        if index % 9 == 0 or not COMPILES:
            share = dist.reduce_scatter_tensor(None, rows[RANK], dist.ReduceOp(op))
            same_reduction(share, np.split(expected, SIZE)[RANK], op)


@check
def values_smaller_than_a_byte_are_reduced_and_moved():
    for dtype, make in itertools.product(["int4", "uint2", "float4_e2m1fn"], [np.array, jnp.array]):
        wide = stacked(SIZE, 5, dtype="int8") % 2
        rows, total = wide.astype(dtype), wide.sum(0).astype(dtype)
        same_bits(dist.all_reduce(make(rows[RANK])), total)
        same_bits(dist.reduce_scatter_single(None, make(rows[RANK]))[0], total[RANK])
        same_bits(dist.broadcast(make(rows[RANK]), 0), rows[0])
        same_trees(dist.all_gather(None, make(rows[RANK])), list(rows))
        same_bits(dist.all_to_all_single(None, make(rows[RANK])), rows[:, RANK])
        sent = dist.isend(make(rows[RANK]), (RANK + 1) % SIZE)
        same_bits(dist.recv(None, (RANK - 1) % SIZE), rows[RANK - 1])
        sent.wait()


@check
def every_dtype_moves_bit_for_bit():
    for index, name in enumerate(DTYPES):
        dtype, root = np.dtype(name), index % SIZE
        noise = np.random.default_rng(index).bytes(SIZE * SIZE * 5 * dtype.itemsize)
        rows = np.frombuffer(noise, np.uint8) & (1 if name == "bool" else 255)
        rows = rows.view(dtype).reshape(SIZE, SIZE, 5)
        mine = rows[RANK]
        same_bits(dist.broadcast(mine.copy(), root), rows[root])
        same_trees(dist.all_gather(None, mine), list(rows))
        same_bits(dist.all_gather_single(None, mine), np.concatenate(rows))
        same_trees(dist.gather(mine, dst=root), list(rows) if root == RANK else None)
        same_bits(dist.scatter(None, list(mine), root), rows[root, RANK])
        same_trees(dist.all_to_all(None, list(mine)), list(rows[:, RANK]))
        same_bits(dist.all_to_all_single(None, mine), rows[:, RANK])


@check
def outputs_are_filled_in_place():
    for length in (0, 3, LARGE):
        rows = stacked(SIZE, length)
        mine, total = rows[RANK], rows.sum(0)
        out, one = np.zeros_like(mine), np.zeros(length, np.float32)
        same_bits(dist.all_reduce(mine.copy()), total)
        same_bits(dist.reduce(mine.copy(), 0), total if RANK == 0 else mine)
        same_bits(dist.broadcast(mine.copy(), SIZE - 1), rows[-1])
        for array, expected, call, *arguments in [
            (out, rows[:, 0], dist.all_gather, list(out), mine[0]),
            (out, rows[:, 0], dist.all_gather_into_tensor, out, mine[0]),
            (one, total[RANK], dist.reduce_scatter, one, list(mine)),
            (one, total[RANK], dist.reduce_scatter_single, one, mine),
            (one, rows[0, RANK], dist.scatter, one, list(mine) if RANK == 0 else None),
            (out, rows[:, RANK], dist.all_to_all, list(out), list(mine)),
            (out, rows[:, RANK], dist.all_to_all_single, out, mine),
        ]:
            array[...] = np.nan
            call(*arguments)
            same_bits(array, expected)
        dist.gather(mine[-1], list(out) if RANK == 0 else None)
        if RANK == 0:
            same_bits(out, rows[:, -1])


def calls_on_dense_arrays(rows, make, root, op):
    """Each call as its output, what that must become, the function, and its arguments."""
    mine, total = rows[RANK], getattr(rows, op)(0).astype(rows.dtype)
    x, y, z, one, out = map(make, (mine, mine, mine, mine[0] * 0, mine * 0))
    pieces, outs = [make(row) for row in mine], [make(row * 0) for row in mine]
    is_root = root == RANK
    return [
        (x, total, dist.all_reduce, x, op),
        (y, total if is_root else mine, dist.reduce, y, root, op),
        (z, rows[root], dist.broadcast, z, root),
        (outs, rows[:, 0], dist.all_gather, outs, pieces[0]),
        (out, rows[:, -1], dist.all_gather_single, out, pieces[-1]),
        (one, total[RANK], dist.reduce_scatter, one, pieces, op),
        (one, rows[root, RANK], dist.scatter, one, pieces if is_root else None, root),
        (one, total[RANK], dist.reduce_scatter_single, one, make(mine), op),
        (outs, rows[:, RANK], dist.all_to_all, outs, pieces),
        (outs, rows[:, 0] if is_root else rows[:, RANK], dist.gather, pieces[0], outs, root),
        (out, rows[:, RANK], dist.all_to_all_single, out, make(mine)),
    ]


@check
def repeated_calls_on_any_kind_of_array():
    """In shared memory these are prepared, on the ranks whose arrays are dense."""
    makers = [make for make, mutable in kinds() if mutable]
    dense = [np.copy, makers[4] if WITH_TORCH else np.copy]
    for step in range(2 if COMPILES else 80):
        dice, own = np.random.default_rng(step), np.random.default_rng([step, RANK])
        length, root = dice.choice([0, 3, 3, 20_001]), int(dice.choice([0, SIZE - 1]))
        rows = dice.integers(-99, 99, (SIZE, SIZE, length)).astype(dice.choice(["f4", "f4", "f2"]))
        make = own.choice(dense if own.random() < 0.8 else makers)
        op = ["sum", "max"][step % 5 == 0]
        for output, expected, call, *arguments in calls_on_dense_arrays(rows, make, root, op):
            result = call(*arguments)
            assert result is (None if call is dist.gather and root != RANK else output)
            is_list = isinstance(output, list)
            same_bits(np.stack([*map(plain, output)]) if is_list else plain(output), expected)
        dist.barrier()


@check
def unusual_tensors_are_not_taken_for_the_plain_ones_before_them():
    if not WITH_TORCH:
        return
    import torch

    def plain_one(dtype):
        return torch.tensor([[1, 2], [3, 4]], dtype=dtype)

    for dtype, disguise in [
        (torch.float32, lambda x: x.t().contiguous().t()),
        (torch.float32, lambda x: (-x)._neg_view()),
        (torch.complex64, lambda x: (x * 1j).conj().resolve_conj().conj()),
        (torch.int32, torch.clone),
    ]:
        for _ in range(2):
            dist.all_reduce(plain_one(dtype))
        x = plain_one(dtype) * (1j if dtype.is_complex else 1)
        total = dist.all_reduce(disguise(plain_one(dtype)) if RANK else x.clone())
        assert torch.equal(total, x * SIZE)
    with pytest.raises(TypeError, match="to_dense"):
        dist.all_reduce(plain_one(torch.float32).to_sparse())
    dist.all_reduce(y := plain_one(torch.float32).requires_grad_().exp())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@check
def a_repeated_call_notices_what_has_changed():
    rows = stacked(SIZE, 3)
    for _ in range(3):
        same_trees(dist.all_to_all(list(rows[0] * 0), [rows[RANK, 0]] * SIZE), list(rows[:, 0]))
    same_trees(dist.all_to_all(list(rows[0] * 0), list(rows[RANK])), list(rows[:, RANK]))
    for _ in range(2):
        dist.all_to_all_single(rows[0] * 0, mine := rows[RANK].copy())
    same_bits(dist.all_to_all_single(mine, mine), rows[:, RANK])
    for length in (3, 3, 3, 40_000, 3, 3):  # Only the first and the last rank see a difference.
        ragged = [values(rank, 3 if rank else length) for rank in range(SIZE)]
        gathered = dist.gather(ragged[RANK], [x * 0 for x in ragged], SIZE - 1)
        same_trees(gathered, ragged if RANK == SIZE - 1 else None)
    for call in (dist.all_reduce, lambda x: dist.all_gather([x * 0] * SIZE, x)) * (SIZE > 1):
        for length in (3, 4, 3, 4):
            call(values(RANK, length))
        with pytest.raises(dist.MismatchError, match=r"(?s)\[3\].*conformance.py.*\[4\]"):
            call(mine := values(RANK, 4 if RANK else 3))
        same_bits(mine, values(RANK, mine.size))


@check
def stats_count_calls_and_tell_who_waited():
    def calls():
        dist.all_reduce(values(RANK, 5))
        dist.all_gather(None, {"a": jnp.ones(2), "b": np.ones(3)}, async_op=True).wait()

    calls()
    dist.barrier()
    rsdist.stats(reset=True)
    for late in (1, 0, 0):
        time.sleep(late * (RANK == 0))
        calls()
    gathers, sums = rsdist.stats(reset=True)
    assert (gathers.operation, gathers.calls, gathers.bytes) == ("all_gather", 3, 96)
    assert (sums.operation, sums.calls, sums.bytes, sums.compiled) == ("all_reduce", 3, 60, False)
    assert sums.transport == os.environ["TRANSPORT"] and sums.moving > 0 and not rsdist.stats()
    waits = dist.all_gather(None, sums.waiting)
    assert all(waits[0] < waiting < 60 for waiting in waits[1:]), waits


@check
def outputs_may_overlap_inputs():
    rows = stacked(SIZE, LARGE)
    buffer = rows[RANK].copy()
    same_bits(dist.reduce_scatter_single(buffer[RANK], buffer), rows.sum(0)[RANK])
    same_bits(dist.all_gather_single(buffer, buffer[RANK]), rows.sum(0))
    buffer = rows[RANK].copy()
    same_bits(dist.all_to_all_single(buffer, buffer), rows[:, RANK])
    twice = rows[RANK].copy()
    same_trees(dist.all_reduce([twice, twice[:]]), [rows.sum(0)] * 2)


@check
def narrow_floats_accumulate_widely():
    for length in (1, 50_000):
        mine = np.full(length, 256 if RANK == 0 else 1, jnp.bfloat16)
        same_bits(dist.all_reduce(mine), np.full(length, 255 + SIZE, np.float32).astype(mine.dtype))
        same_bits(
            dist.all_reduce(np.full(length, 30000, "f2"), "avg"), np.full(length, 30000, "f2")
        )


@check
def inexact_sums_have_the_same_bits_on_every_rank_every_time():
    for length in (5, LARGE):
        mine = np.random.default_rng(RANK).normal(size=length).astype(np.float32)
        total = dist.all_reduce(mine.copy())
        same_bits(dist.all_reduce(mine.copy()), total)
        same_bits(dist.broadcast(total.copy(), 0), total)
        exact = sum(np.random.default_rng(rank).normal(size=length) for rank in range(SIZE))
        np.testing.assert_allclose(total, exact, atol=1e-5)


@check
def large_sums_of_narrow_floats_are_rounded_once():
    rows = np.random.default_rng(0).integers(-255, 256, (SIZE, 70_001)).astype(np.float32)
    for dtype, op in [(jnp.bfloat16, "sum"), (np.float16, "mean")]:
        total = dist.all_reduce(rows[RANK].astype(dtype), op)
        np.testing.assert_array_equal(total, getattr(rows, op)(0).astype(dtype))


@check
def sizes_may_differ():
    ragged = [values(rank, rank * 3, 2) for rank in range(SIZE)]
    same_trees(dist.all_gather(None, ragged[RANK]), ragged)
    same_trees(dist.all_gather([np.zeros_like(x) for x in ragged], ragged[RANK]), ragged)
    same_bits(dist.scatter(None, ragged, 0), ragged[RANK])
    shares = [x * (RANK + 1) for x in ragged]
    same_bits(dist.reduce_scatter(None, shares), ragged[RANK] * sum(range(SIZE + 1)))
    for seed in range(6):
        counts = np.random.default_rng(seed).integers(0, 4, (SIZE, SIZE))
        blocks = [[values(s * SIZE + d, counts[s, d], 2) for d in range(SIZE)] for s in range(SIZE)]
        expected = np.concatenate([row[RANK] for row in blocks])
        output = np.zeros_like(expected) if seed % 2 else None
        sent = np.concatenate(blocks[RANK])
        same_bits(dist.all_to_all_single(output, sent, counts[:, RANK], counts[RANK]), expected)
        same_trees(dist.all_to_all(None, blocks[RANK]), [row[RANK] for row in blocks])


def kinds():
    """Makers of each kind of array, and whether that kind is updated in place."""

    def strided(x):
        wide = np.zeros((*x.shape, 2), x.dtype)[..., 0]
        wide[...] = x
        return wide

    def read_only(x):
        return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)

    found = [(np.copy, True), (strided, True), (np.asfortranarray, True), (read_only, False)]
    found += [(jnp.array, False), (lambda x: jax.new_ref(jnp.array(x)), True)]
    if WITH_TORCH:
        import torch

        found += [(torch.tensor, True), (lambda x: torch.tensor(x.T.copy()).t(), True)]
        found += [(lambda x: torch.tensor(x, requires_grad=True), True)]
        found += [(lambda x: torch.tensor(x).cuda(), True)] * torch.cuda.is_available()
    return found


def plain(array):
    if hasattr(array, "detach"):
        return array.detach().cpu().numpy()
    return np.asarray(array[...])


@check
def every_kind_of_array_comes_back_as_that_kind():
    rows = stacked(2 * SIZE, 3)
    for make, mutable in kinds():
        for call, expected in [
            (dist.all_reduce, rows.sum(0)),
            (lambda x: dist.broadcast(x, 0), rows[0]),
        ]:
            given = make(rows[RANK].copy())
            result = call(given)
            assert type(result) is type(given) and (result is given or not mutable)
            same_bits(plain(result), expected)
            same_bits(plain(given), expected if mutable else rows[RANK])
        given = make(rows[RANK].copy())
        kind = jax.Array if isinstance(given, jax.Ref) else type(given)
        for result, expected in [
            (dist.all_gather(None, given)[-1], rows[-1]),
            (dist.all_gather_single(None, given), np.concatenate(rows)),
            (dist.reduce_scatter_single(None, given), np.split(rows.sum(0), SIZE)[RANK]),
            (dist.scatter(None, [given] * SIZE), rows[0]),
            (
                dist.all_to_all_single(make(rows[0] * 0), given),
                np.concatenate(rows[:, 2 * RANK :][:, :2]),
            ),
        ]:
            assert isinstance(result, kind | type(given))
            same_bits(plain(result), expected)


@check
def unusual_arrays():
    assert dist.all_reduce(RANK + 0.5) == sum(range(SIZE)) + SIZE / 2
    same_bits(dist.all_reduce(np.array(RANK, "int16"), "max"), np.int16(SIZE - 1))
    same_bits(dist.all_reduce(np.array([RANK], ">i4")), np.array([sum(range(SIZE))], ">i4"))
    key = dist.broadcast(jax.random.key(RANK), SIZE - 1)
    assert key == jax.random.key(SIZE - 1)
    device = jax.local_devices()[-1]
    assert dist.all_reduce(jax.device_put(values(RANK, 3), device)).devices() == {device}
    if WITH_TORCH:
        import torch

        total = dist.all_reduce(torch.full((3,), RANK + 1, dtype=torch.bfloat16))
        assert dist.all_reduce(torch.ones(1).expand(3)).tolist() == [SIZE] * 3
        assert total.dtype == torch.bfloat16 and total.tolist() == [sum(range(SIZE + 1))] * 3


@check
def sixty_four_bits_survive_with_jax_in_32_bit_mode():
    assert not jax.config.jax_enable_x64
    mine, total = np.array([2**32 if RANK == 0 else 1]), np.array([2**32 + SIZE - 1])
    same_bits(dist.all_reduce(mine.copy()), total)
    with jax.enable_x64():
        wide = jnp.array(mine)
    same_bits(dist.all_reduce(wide), total)
    same_bits(dist.broadcast(wide, 0), np.array([2**32]))


@check
def pytrees():
    def tree(rank):
        small = {f"w{i}": values(rank + i, SIZE, 2) for i in range(5)}
        odd = values(rank, SIZE, 3, dtype="int8")
        return {
            "odd": odd,
            "small": small,
            "large": (values(rank, SIZE, 40_000), jnp.array(odd, "f2")),
        }

    def across(function):
        return jax.tree.map(lambda *xs: function(np.stack(xs)), *map(tree, range(SIZE)))

    total = across(lambda xs: xs.sum(0, xs.dtype))
    same_trees(dist.all_reduce(tree(RANK)), total)
    same_trees(dist.broadcast(tree(RANK), SIZE - 1), tree(SIZE - 1))
    same_trees(dist.broadcast_coalesced(None, tree(RANK), 40), tree(0))
    same_trees(dist.all_gather(None, tree(RANK)), [tree(rank) for rank in range(SIZE)])
    same_trees(dist.all_gather_single(None, tree(RANK)), across(np.concatenate))
    same_trees(dist.all_to_all_single(tree(9), tree(RANK)), across(lambda xs: xs[:, RANK]))
    same_trees(dist.scatter(None, [tree(rank) for rank in range(SIZE)]), tree(RANK))
    shares = jax.tree.map(lambda x: x[RANK : RANK + 1], total)
    same_trees(dist.reduce_scatter_single(None, tree(RANK)), shares)
    assert dist.all_reduce({}) == {} and dist.broadcast([], 0) == []


@check
def asynchronous_calls_run_in_order():
    rows = stacked(4)
    shared = rows[RANK].copy()
    time.sleep(0.05 * RANK)
    works = [dist.all_reduce(shared, async_op=True) for _ in range(3)]
    gathered = dist.all_gather(None, jnp.array(rows[RANK]), async_op=True)
    works += [gathered, dist.barrier(async_op=True)]
    same_bits(dist.broadcast(shared, 0), rows.sum(0) * SIZE**2)
    assert all(work.wait() and work.is_completed() and work.is_success() for work in works)
    same_trees(gathered.result(), list(rows))


@check
def overlapping_subgroups_at_once():
    subsets = [[0, SIZE - 1], [SIZE - 1, SIZE // 2], list(range(SIZE))]
    subsets = [sorted(set(ranks)) for ranks in subsets]
    groups = [(dist.new_group(ranks), ranks) for ranks in subsets]
    mine = [(group, ranks) for group, ranks in groups if RANK in ranks]
    works = []
    # Odd ranks start the groups' calls in the opposite order.
    for group, ranks in mine[:: -1 if RANK % 2 else 1]:
        assert dist.get_process_group_ranks(group) == ranks
        assert dist.get_rank(group) == ranks.index(RANK)
        works += [
            (
                dist.all_reduce(values(RANK, LARGE), group=group, async_op=True),
                stacked(LARGE)[ranks].sum(0),
            ),
            (
                dist.broadcast(values(RANK, 3), ranks[-1], group, async_op=True),
                values(ranks[-1], 3),
            ),
        ]
    for work, expected in works:
        same_bits(work.result(), expected)
    for group, _ in groups:
        dist.destroy_process_group(group)


@check
def calls_from_different_lines():
    def here():
        return dist.all_reduce(jnp.array(values(RANK, 11)))

    result = here() if RANK % 2 else dist.all_reduce(values(RANK, 11), op="SUM")
    same_bits(result, stacked(11).sum(0))


@check
def sends_and_receives():
    right, left = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    for length in (0, 3, LARGE):
        sends = [dist.isend(values(RANK + tag, length), right, tag=tag) for tag in (0, 7, 7)]
        tagged = [dist.irecv(np.zeros(length, np.float32), left, tag=7) for _ in range(2)]
        dist.all_reduce(values(RANK, 3))
        same_bits(dist.recv(jnp.zeros(length), left), values(left, length))
        same_trees([work.result() for work in tagged], [values(left + 7, length)] * 2)
        assert all(work.wait() for work in sends)
    tree = {"a": np.array([RANK]), "b": jnp.ones(2)}
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, None, left), dist.P2POp(dist.isend, tree, right)]
    )
    same_trees(works[0].result(), {**tree, "a": np.array([left])})
    assert works[1].wait()
    batch = [dist.P2POp(dist.isend, np.array([RANK, tag]), right, tag=tag) for tag in (2, 3)]
    batch += [dist.P2POp(dist.irecv, None, tag=tag, group_peer=left) for tag in (3, 2)]
    results = [work.result() for work in dist.batch_isend_irecv(batch)]
    assert [each.tolist() for each in results[2:]] == [[left, 3], [left, 2]]
    if RANK:
        for number in range(3):
            dist.send(np.array([RANK, number]), 0, tag=1)
    else:
        works = [dist.irecv(np.zeros(2, int), tag=1) for _ in range(3 * (SIZE - 1))]
        for rank in range(1, SIZE):
            theirs = [work.result().tolist() for work in works if work.source_rank() == rank]
            assert theirs == [[rank, 0], [rank, 1], [rank, 2]]


@check
def everyone_sends_to_everyone():
    order = np.random.default_rng(RANK).permutation(SIZE).tolist()
    sends = [dist.isend(values(RANK * SIZE + dst, LARGE), dst) for dst in order]
    receives = {src: dist.irecv(None, src) for src in order}
    for src, work in receives.items():
        same_bits(work.result(), values(src * SIZE + RANK, LARGE))
    assert all(work.wait() for work in sends)


@check
def many_messages_of_mixed_sizes_keep_their_order():
    """More than shared memory has envelopes for, and some larger than any of them."""
    right, left = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    for seed in range(1 if COMPILES else 4):
        dice = np.random.default_rng(seed)
        lengths = dice.choice([3, 100_000, LARGE], 30, p=[0.75, 0.2, 0.05])
        messages = list(enumerate(zip(lengths, dice.integers(2, size=30), strict=True)))

        def receive(some):
            return [(dist.irecv(None, left, tag=tag), left + k, n) for k, (n, tag) in some]

        receives = receive(messages[: 10 * seed])
        sends = [dist.isend(values(RANK + k, n), right, tag=tag) for k, (n, tag) in messages]
        receives += receive(messages[10 * seed :])
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda r: same_bits(r[0].result(), values(*r[1:])), receives[::-1]))
        assert all(work.wait() for work in sends)


@check
def a_receive_proceeds_while_nobody_waits_for_it():
    if RANK == 1:
        works = [dist.irecv(np.zeros(1, int), 0) for _ in range(20)]
    dist.barrier()
    if RANK == 0 and SIZE > 1:
        for number in range(20):
            dist.send(np.array([number]), 1)
    dist.barrier()
    if RANK == 1:
        while not works[-1].is_completed():
            time.sleep(0.001)
        assert [work.result().item() for work in works] == list(range(20))


@check
def a_sent_array_may_be_donated():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    for length in (3, LARGE):
        for settle in (jax.block_until_ready, lambda x: x):
            x = settle(step(jnp.array(values(RANK, length))))
            work = dist.isend(x, (RANK + 1) % SIZE)
            step(x).block_until_ready()
            dist.barrier()
            left = (RANK - 1) % SIZE
            same_bits(dist.recv(None, left), values(left, length) + 1)
            assert work.wait()


@check
def objects():
    items = [{"rank": rank, "text": "é" * 1000 * rank} for rank in range(SIZE)]
    found = [None] * SIZE
    assert dist.all_gather_object(found, items[RANK]) is found and found == items
    assert dist.gather_object(items[RANK], dst=SIZE - 1) == (items if RANK == SIZE - 1 else None)
    pair = [RANK, items[RANK]]
    dist.broadcast_object_list(pair, SIZE - 1)
    assert pair == [SIZE - 1, items[-1]]
    dist.scatter_object_list(found, items if RANK == 0 else None)
    assert found[0] == items[RANK]


@check
def mismatches_are_reported_and_survived():
    if SIZE == 1:
        return
    odd = RANK == 1
    for call, *words in [
        (
            lambda x: dist.all_reduce(x[:409_598] if odd else x),
            "float32[409598]",
            "float32[409600]",
        ),
        (lambda x: dist.all_reduce(x.astype(jnp.bfloat16) if odd else x), "bfloat16", "float32"),
        (
            lambda x: dist.broadcast(x, 0) if odd else dist.all_reduce(x),
            "broadcast(",
            "all_reduce(",
        ),
        (lambda x: dist.all_gather(None, x) if odd else dist.all_reduce(x), "all_gather("),
        (lambda x: dist.all_reduce(x, "max" if odd else "sum"), "op=MAX", "op=SUM"),
        (lambda x: dist.broadcast(x, int(odd), async_op=True).wait(), "root=1", "root=0"),
        (lambda x: dist.all_gather([x[odd:]] * SIZE, x[odd:]), "expects float32[409599]"),
        (lambda x: dist.all_reduce([x[:3]] * 8 + [x[: 3 + odd]]), "9 arrays", "[8]: float32[4]"),
    ]:
        mine = values(RANK, 409_600)
        with pytest.raises(dist.MismatchError) as raised:
            call(mine)
        assert all(word in str(raised.value) for word in [*words, "rank 1: ", "conformance.py:"])
        assert raised.value.ranks == ((1,) if SIZE > 2 else (0, 1))
        same_bits(mine, values(RANK, 409_600))
    if RANK < 2:
        with pytest.raises(dist.MismatchError, match=r"(?s)send\(float32\[3\].*recv\(float32\[4\]"):
            dist.recv(values(0, 4), 0) if odd else dist.send(values(0, 3), 1)
    same_bits(dist.all_reduce(values(RANK, 3)), stacked(3).sum(0))


if __name__ == "__main__":
    REDUCTIONS = pickle.loads(Path(os.environ["FOLDER"], "reductions").read_bytes())
    if (backend := os.environ["BACKEND"]) == "device":
        backend = stand_in_for_nccl()
    world = dist.init_process_group(backend, timeout=90)
    RANK, SIZE, WITH_TORCH = world.rank(), world.size(), "WITH_TORCH" in os.environ
    transport = world._comm.backend.transport
    assert transport == os.environ["TRANSPORT"]
    COMPILES = transport not in ("shared memory", "MPI", "a local copy")
    check.run(RANK)
    dist.destroy_process_group()
