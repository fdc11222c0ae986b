"""The engine under forks, signals, threads and JAX's settings. Two ranks run this on BACKEND."""

import contextlib
import ctypes
import gc
import logging
import logging.handlers
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rsdist.compat as dist
from tests.checks import Checks
from tests.compat.test_resources import holdings

check = Checks()
BACKEND = os.environ.get("BACKEND", "shm")


@contextlib.contextmanager
def alarm(seconds, handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, before)


@check
def equal_groups_first_used_in_opposite_orders_stay_apart():
    small, large = dist.ProcessGroup(RANK, 2, BACKEND), dist.ProcessGroup(RANK, 2, BACKEND)
    calls = [(small, 1 + RANK), (large, 100 + RANK)][:: -1 if RANK else 1]
    works = {group: group.all_reduce(np.array([x]), async_op=True) for group, x in calls}
    assert (works[small].result(), works[large].result()) == (3, 201)
    for group in (small, large):
        dist.destroy_process_group(group)


@check
def a_forked_child_cannot_communicate():
    dist.all_reduce(np.array([0]))
    if RANK == 0:
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            signal.alarm(30)
            refusals = 0
            for call in (
                lambda x: dist.all_reduce(x),
                lambda x: dist.all_reduce(x, async_op=True).wait(),
                lambda x: dist.send(x, 1),
                lambda x: dist.recv(x, 1),
                lambda x: dist.new_group(),
            ):
                try:
                    call(np.array([100]))
                except BaseException as error:
                    refusals += isinstance(error, dist.DistError) and "fork" in str(error)
            os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    assert dist.all_reduce(np.array([1 + RANK])) == 3


@check
def a_signal_handler_that_communicates_gets_an_error():
    group, errors = dist.new_group(), []

    def handler(*_):
        with pytest.raises(RuntimeError, match="signal handler") as raised:
            dist.barrier(group)
        errors.append(raised.value)

    if RANK == 0:
        with alarm(0.3, handler):
            assert dist.all_reduce(np.ones(1), group=group) == 2
        assert errors
    else:
        time.sleep(1.5)
        assert dist.all_reduce(np.ones(1), group=group) == 2
    dist.destroy_process_group(group)


@check
def an_interrupted_call_that_was_queued_never_runs():
    group, x = dist.new_group(), np.ones(1 << 20, np.float32)
    if RANK == 0:
        dist.barrier(group, async_op=True)
        with alarm(0.3, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            dist.all_reduce(x, group=group)
    dist.barrier()
    if RANK == 1:
        with pytest.raises(dist.PeerLostError, match="rank 0 broke off"):
            dist.barrier(group)
            dist.all_reduce(x, group=group)
    dist.barrier()
    assert (x == 1).all()
    dist.destroy_process_group(group)


@check
def a_torch_tensor_may_be_freed_after_an_interrupt():
    import torch

    group = dist.new_group()
    if RANK == 0:
        dist.barrier(group, async_op=True)
        with alarm(0.3, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(10 << 20), group=group)
        gc.collect()
    dist.barrier()
    if RANK == 1:
        with pytest.raises(dist.PeerLostError):
            dist.barrier(group)
            dist.all_reduce(torch.ones(10 << 20), group=group)
    dist.barrier()
    dist.destroy_process_group(group)


@check
def torch_autograd_sees_a_write():
    import torch

    y = torch.zeros(1, requires_grad=True).exp()
    dist.all_reduce(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@check
def destroying_a_group_ends_another_threads_call():
    group = dist.new_group()
    if RANK == 0:
        (destroying := threading.Timer(0.3, dist.destroy_process_group, [group])).start()
        with pytest.raises(dist.DistError, match="closed"):
            dist.all_reduce(np.ones(1 << 20), group=group)
        destroying.join()
    dist.barrier()
    dist.destroy_process_group(group)


@check
def a_barriers_timeout_is_its_own():
    group = dist.new_group()
    dist.barrier()
    if RANK == 0:
        barrier = dist.barrier(group, async_op=True, timeout=1.5)
        time.sleep(0.1)
        received = dist.irecv(np.zeros(1), 1, group)
        assert barrier.wait() and received.result() == 1
    else:
        time.sleep(0.4)
        dist.barrier(group)
        time.sleep(2.5)
        dist.send(np.ones(1), 0, group)
    dist.destroy_process_group(group)


@check
def jaxs_profiler_shows_each_call_with_its_shapes():
    folder = Path(os.environ["FOLDER"], f"trace {RANK}")
    with jax.profiler.trace(folder):
        dist.all_reduce(np.ones((3, 2), np.float32))
        dist.broadcast(jnp.ones(5), 0, async_op=True).wait()
    # jaxlib warns about a type of its own as it reads a trace, and aborts if warnings are errors.
    warnings.filterwarnings("ignore", "builtin type event_stats", DeprecationWarning)
    planes = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb")))).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert {(e.name, dict(e.stats)["shapes"]) for e in events if e.name.startswith("rsdist:")} == {
        ("rsdist:all_reduce", "float32[3x2]"),
        ("rsdist:broadcast", "float32[5]"),
    }


@check
def objects_travel_between_two_ranks_and_subgroups_are_made_at_once():
    items = [{"from": RANK}, None]
    assert (dist.recv_object_list(items) if RANK else dist.send_object_list(items, 1) or 0) == 0
    assert items == [{"from": 0}, None]
    own, groups = dist.new_subgroups(1)
    assert groups[RANK] is own and dist.get_process_group_ranks(own) == [RANK]
    own.monitored_barrier(5)
    own.shutdown()
    with pytest.raises(ValueError, match="no rank in common"):
        dist.new_subgroups_by_enumeration([[0], [0, 1]])


@check
def a_subgroup_has_the_timeout_that_it_is_given_or_else_the_worlds():
    dist.barrier()
    given, _ = dist.new_subgroups(2, timeout=3)
    dist.group.WORLD.set_timeout(3)
    inherited = dist.new_group()
    dist.group.WORLD.set_timeout(120)
    if RANK == 0:
        for work in [dist.barrier(group, async_op=True) for group in (given, inherited)]:
            with pytest.raises(dist.DistTimeoutError, match="timed out after 3 s"):
                work.wait(20)
    dist.barrier()
    given.shutdown(), inherited.shutdown()


@check
def a_groups_methods_pass_their_arguments_on_and_count_within_it():
    group = dist.new_group([1, 0], timeout=20, sort_ranks=False)
    me, rows = group.rank(), np.array([[1, 8], [4, 2]])

    def both(method, *arguments):
        """The result of a call, which is the same whether it blocks or not."""
        result = np.asarray(method(*arguments)).tolist()
        assert np.asarray(method(*arguments, async_op=True).result()).tolist() == result
        return result

    own = jnp.array(rows[me])
    assert both(group.all_reduce, own, "max") == [4, 8]
    assert both(group.reduce, own, 1, "max") == ([4, 8] if me else [1, 8])
    assert both(group.reduce_scatter, None, list(own), "max") == [4, 8][me]
    assert both(group.reduce_scatter_single, None, own, "min") == [[1], [2]][me]
    assert both(group.all_gather, None, own) == rows.tolist()
    assert both(group.all_gather_single, None, own) == [1, 8, 4, 2]
    assert both(group.gather, own, None, 1) == (rows.tolist() if me else None)
    assert both(group.scatter, None, list(own) if me else None, 1) == [4, 2][me]
    assert both(group.all_to_all, None, list(own)) == rows[:, me].tolist()
    sizes = [2 * me] * 2, [0, 2]
    assert both(group.all_to_all_single, None, own, *sizes) == [1, 8, 4, 2] * me
    if me:
        works = [group.isend(tag, 0, tag) for tag in (0, 5, 6)]
        group.send(7, 0, 7)
        assert all(work.wait() for work in works)
    else:
        assert [group.recv(None, 1, tag) for tag in (7, 6)] == [7, 6]
        assert [group.irecv(None, 1, tag).result() for tag in (5, 0)] == [5, 0]
    group.shutdown()


@check
def a_root_or_peer_may_be_named_by_its_place_in_the_group():
    group = dist.new_group([1, 0], timeout=20, sort_ranks=False)
    me, own = group.rank(), jnp.array(10 + group.rank())
    # The default root is global rank 0, whose place is 1.
    to, of = {"group": group, "group_dst": 0}, {"group": group, "group_src": 0}
    assert dist.reduce(own, **to) == (11 if me else 21)
    assert dist.gather(own, **to) == (None if me else [10, 11])
    assert dist.gather_object(me, **to) == (None if me else [0, 1])
    assert dist.broadcast(own, **of) == 10
    assert dist.broadcast_object_list([me], **of) == [0]
    assert dist.scatter(None, None if me else [own, own + 5], **of) == 10 + 5 * me
    assert dist.scatter_object_list(None, None if me else ["a", "b"], **of) == "ab"[me]
    group.shutdown()


@check
def destroyed_groups_that_are_still_referred_to_hold_nothing():
    kept = []
    for cycle in range(12):
        kept.append(group := dist.new_group())
        assert dist.all_reduce(jnp.ones(3), group=group)[0] == 2
        dist.recv(None, 0, group) if RANK else dist.send(np.ones(3), 1, group)
        dist.barrier()
        dist.destroy_process_group(group)
        if cycle == 1:
            settled = holdings()
    deadline = time.monotonic() + 40
    while any(count > settled[what] + 2 for what, count in holdings().items()):
        assert time.monotonic() < deadline, (settled, holdings())
        time.sleep(0.2)
    dist.barrier()
    assert not dist.group.WORLD._comm.peers.control._inbox.keys() & {
        (f"{group._comm.peers.name}/left", 1 - RANK) for group in kept
    }


@check
def many_late_messages_give_one_warning_and_find_their_receives():
    group, count = dist.new_group(timeout=12), 300
    log = logging.handlers.BufferingHandler(10 * count)
    logging.getLogger("rsdist").addHandler(log)
    if RANK == 0:
        works = [dist.irecv(np.zeros(1, int), 1, group, tag) for tag in reversed(range(count))]
        while not log.buffer:
            time.sleep(0.05)
        time.sleep(0.6)
        assert len(log.buffer) == 1
    dist.barrier()
    if RANK == 0:
        assert [work.result().item() for work in works] == list(reversed(range(count)))
    else:
        assert all(w.wait() for w in [dist.isend(np.array([n]), 0, group, n) for n in range(count)])
    logging.getLogger("rsdist").removeHandler(log)
    dist.destroy_process_group(group)


SWITCHES = {
    "jax_disable_jit": True,
    "jax_transfer_guard": "disallow_explicit",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_debug_key_reuse": True,
    "jax_no_tracing": True,
    "jax_enable_checks": True,
    "jax_check_tracer_leaks": True,
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
}


@check
def jaxs_debugging_switches_change_nothing():
    for length, (name, value) in enumerate(SWITCHES.items(), 2):
        host = np.full((2, length), RANK + 1, np.float32)
        host[:, 0] = np.nan
        x, large = jnp.array(host), jnp.ones(5 << 20)
        before = {key: jax.config.values[key] for key in jax.config.values if name in key}
        jax.config.update(name, value)
        try:
            sent = dist.isend(x, 1 - RANK)
            results = [
                (dist.all_reduce(x), 3),
                (dist.all_reduce(large), 2),
                (dist.all_reduce(host.copy(), "max", async_op=True).result(), 2),
                (dist.reduce_scatter_single(None, x, "mean"), 1.5),
                (dist.broadcast(x, 1), 2),
                (dist.all_gather(None, x)[0], 1),
                (dist.scatter(None, [x, x]), 1),
                (dist.all_to_all_single(None, x), 2),
                (dist.recv(x, 1 - RANK), 2 - RANK),
            ]
            assert sent.wait() and dist.all_gather_object(None, RANK) == [0, 1]
        finally:
            for key, earlier in before.items():
                jax.config.update(key, earlier)
        assert [np.asarray(r).flat[-1] for r, _ in results] == [e for _, e in results], name


@check
def a_fault_on_the_control_thread_is_named():
    """It fails every group of the job, so the world is made anew."""
    peers = dist.group.WORLD._comm.peers
    peers.subscribe("test", lambda *_: 1 / 0)
    dist.barrier()
    if RANK == 0:
        peers.post([1], "test", None)
    with pytest.raises(dist.DistError, match="thread of rank 1 failed with ZeroDivision") as raised:
        dist.recv(None, 1 - RANK)
    assert raised.value.ranks == (1,)
    dist.destroy_process_group()
    dist.init_process_group(BACKEND, timeout=120)


@check
def a_long_busy_rank_is_waited_for():
    dist.barrier()
    if RANK == 0:
        time.sleep(1)
        works = [dist.isend(np.ones(1), 1, tag=tag) for tag in range(2000)]
        works.append(dist.isend({f"leaf {n:0200}": np.ones(1) for n in range(2000)}, 1, tag=-1))
        assert all(work.wait() for work in works)
    else:
        ctypes.PyDLL(None).sleep(40)  # Unlike `time.sleep`, it keeps the GIL.
        assert all(dist.recv(np.zeros(1), 0, tag=tag) == 1 for tag in range(2000))
        assert len(dist.recv(None, 0, tag=-1)) == 2000


if __name__ == "__main__":
    RANK = dist.init_process_group(BACKEND, timeout=120).rank
    check.run(RANK)
    dist.destroy_process_group()
