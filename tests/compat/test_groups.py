"""The group classes and backend objects, on real ranks."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rsdist.compat as dist
from harness.processes import free_port
from tests.worlds import launch


def mine(extra=0):
    return np.array([1.0, 2.0]) * (dist.get_rank() + 1) + extra


def use_c10d_methods(group):
    rank = group.rank()
    if rank:
        time.sleep(1.5)
    work = group.allreduce(x := mine(), "sum")
    if not rank:
        assert not work.isCompleted() and not work.isSuccess() and work.exception() is None
        with pytest.raises(dist.DistTimeoutError, match="all_reduce is still waiting for rank 1"):
            work.wait(0.05)
    work.synchronize()
    assert work.result() is x and x.tolist() == [3, 6] and "done" in repr(work)

    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.AVG
    group.allreduce(pair := [mine(), mine(10)], options).wait()
    assert_array_equal(pair, [[6.5, 8]] * 2)

    options = dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    pair = [mine(), mine(10)]
    assert group.broadcast(pair, options).is_completed()
    assert_array_equal(pair, [[12, 14]] * 2)
    assert_array_equal(group.broadcast(jnp.array(mine()), root=1).result(), [2, 4])
    assert group.barrier().is_success()
    assert_array_equal(
        dist._dist_broadcast_coalesced(group, [mine(), mine(1)], 8), [[1, 2], [2, 3]]
    )

    work = group.allreduce(np.zeros(rank + 1))
    with pytest.raises(dist.MismatchError):
        work.wait()
    assert isinstance(work.exception(), dist.MismatchError) and not work.is_success()


def use_named_backend(backend, transport):
    rank = dist.get_rank()
    assert_array_equal(backend.all_reduce(mine(), "max"), [2, 4])
    assert_array_equal(backend.all_gather(mine()), [[1, 2], [2, 4]])
    assert_array_equal(backend.broadcast(mine(), 1), [2, 4])
    assert_array_equal(backend.gather(mine(), 1), [[1, 2], [2, 4]] if rank else [])
    assert_array_equal(
        backend.scatter([] if rank else [mine(), mine(5)], 0), mine(0) / (rank + 1) + 5 * rank
    )
    assert_array_equal(backend.reduce(mine(), 0, "product"), mine() if rank else [2, 8])
    assert backend._comm.backend.transport == transport


def groups_without_a_global_init(path, port):
    rank = dist.get_rank()
    store = dist.FileStore(path, 2)
    options = dist.ProcessGroupGloo.Options()
    options.devices = [dist.ProcessGroupGloo.create_tcp_device("127.0.0.7")]
    options.timeout, options.transport, options.cacheNumAlgorithmEntries = 60, "TCP", 2
    first, second = (
        dist.ProcessGroupGloo(store, rank, 2, options),
        dist.ProcessGroupGloo(store, rank, 2),
    )
    for group in (first, second):
        use_c10d_methods(group)
    assert first._comm.peers.control.address == "127.0.0.7"
    assert first._comm.backend._program.cache_info().currsize == 2
    assert not dist.is_initialized() and jax.process_count() == 1

    lazy = dist.ProcessGroup(rank, 2, "gloo", "127.0.0.1", int(port))
    assert_array_equal(lazy.all_gather([], mine()), [[1, 2], [2, 4]])
    use_named_backend(dist.BackendFactory.create_backend(lazy), "shared memory")
    use_named_backend(dist.GlooBackend(lazy, dist.GlooTransport.SHARED_MEMORY), "shared memory")
    use_named_backend(dist.TCPBackend(lazy), "Gloo over TCP")


@pytest.mark.long
def test_groups_without_a_global_init(tmp_path):
    launch(2, groups_without_a_global_init, tmp_path / "store", free_port())


def every_way_to_init(folder, port):
    rank, before = dist.get_rank(), jnp.arange(3.0)
    for keywords in [
        {"init_method": f"tcp://127.0.0.1:{port}"},
        {"init_method": f"file://{folder}/method", "rank": 1 - rank, "world_size": 2},
        {"store": dist.FileStore(f"{folder}/store"), "group_name": "named"},
    ]:
        world = dist.init_process_group("shm", timeout=60, **keywords)
        assert world.rank == dist.get_rank() == keywords.get("rank", rank)
        assert dist.all_reduce(np.array([2**32 if rank else 1])) == 4294967297
        assert jax.process_count() == 1
        if store := keywords.get("store"):
            assert {key.partition("/")[0] for key in store.list_keys()} == {"named"}
        dist.destroy_process_group()

    with pytest.raises(dist.MismatchError, match="rank 0 for the shm backend; rank 1 for the tcp"):
        dist.init_process_group(["shm", "tcp"][rank])

    dist.init_distributed("gloo")
    assert jax.device_count() == 2 == jax.process_count() and jax.process_index() == rank
    assert_array_equal(
        jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(before[None] + rank), [[1, 3, 5]]
    )
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    everywhere = jax.make_array_from_callback(
        (2,), jax.NamedSharding(mesh, jax.P()), lambda _: mine()
    )
    assert_array_equal(dist.broadcast(everywhere, 1), [2, 4])
    with pytest.raises(TypeError, match="sharded over several processes"):
        dist.all_reduce(
            jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("i")), mine())
        )
    alone = dist.new_group([1])
    if rank == 0:
        assert alone == dist.GroupMember.NON_GROUP_MEMBER and dist.get_rank(alone) == -1
        with pytest.warns(UserWarning, match="not in the group"):
            assert dist.all_reduce(mine(), group=alone) is None
    else:
        assert (dist.get_global_rank(alone, 0), dist.get_group_rank(alone, 1)) == (1, 0)
    backwards = dist.new_group([1, 0], sort_ranks=False)
    assert_array_equal(dist.broadcast(mine(), group=backwards, group_src=0), [2, 4])
    with pytest.raises(dist.MismatchError, match=r"rank 0: reduce\(.*root=0\)"):
        dist.reduce(mine(), rank, group=backwards)
    assert_array_equal(dist.ProcessGroup(rank, 2).all_reduce(mine()), [3, 6])
    dist.cleanup_distributed()
    assert jax.process_count() == 1

    backend = dist.DistributedBackend("shm")
    backend.init_process_group(dist.DistributedConfig.from_env())
    assert_array_equal(backend.all_reduce(x := mine()), [3, 6])
    assert_array_equal(backend.broadcast(x, 0), [1, 2])
    assert_array_equal(backend.all_gather(x), [[1, 2], [2, 4]])
    with pytest.raises(ValueError, match="Use 0 to 1"):
        backend.broadcast(x, 2)
    backend.barrier()
    backend.destroy_process_group()
    assert not backend.is_initialized()


def test_every_way_to_init(tmp_path):
    launch(2, every_way_to_init, tmp_path, free_port())


def repeated_calls_compile_nothing():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if "backend_compile" in event else None
    )
    dist.init_process_group("tcp")
    for repeat in range(3):
        dist.all_reduce(mine())
        assert len(compiled) == 1, repeat
    for length in range(0, 20_000, 100):
        assert dist.all_gather_object(None, "a" * length) == ["a" * length] * 2
    assert len(compiled) <= 10


@pytest.mark.long
def test_repeated_calls_compile_nothing():
    launch(2, repeated_calls_compile_nothing)


def make_equal_calls_with_two_partners():
    rank = dist.init_process_group("tcp", timeout=30).rank
    for partner, group in enumerate([dist.new_group([0, 2]), dist.new_group([1, 2])]):
        for length in (3, 1 << 18) if rank in (partner, 2) else ():
            assert (dist.all_reduce(np.full(length, rank), group=group) == partner + 2).all()
    for partner in (0, 1) if rank == 2 else ():
        dist.send(np.arange(3), partner)
    assert rank == 2 or dist.recv(None, 2).tolist() == [0, 1, 2]
    dist.barrier()


@pytest.mark.long
def test_a_rank_runs_the_same_program_in_two_groups():
    launch(3, make_equal_calls_with_two_partners)


def agree_with_torch():
    import torch
    import torch.distributed as reference

    reference.init_process_group("gloo")
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    ops = ["SUM", "PRODUCT", "MIN", "MAX"]
    dtypes = {
        "float32": [*ops, "AVG"],
        "float64": ops,
        "bfloat16": ops,
        "float16": ops,
        "bool": ["MAX", "MIN"],
    }
    dtypes |= dict.fromkeys(["int8", "uint8", "int32", "int64"], (*ops, "BAND", "BOR", "BXOR"))

    def calls(x, out, ops):
        yield from (("all_reduce", x, getattr(reference.ReduceOp, op)) for op in ops)
        yield "broadcast", x, 1
        yield "all_gather", list(out), x[0]
        yield "all_gather_single", out.view(-1), x[0]
        yield "gather", x[0], list(out) if rank == 1 else None, 1
        yield "scatter", out[0], list(x) if rank == 1 else None, 1
        yield "reduce_scatter_single", out[0], x.view(-1), getattr(reference.ReduceOp, ops[0])
        yield "reduce_scatter", out[0], list(x), getattr(reference.ReduceOp, ops[0])
        yield "all_to_all_single", out, x

    for group in (None, dist.new_group(backend="tcp")):
        for name, ops in dtypes.items():
            torch.manual_seed(rank)
            start = torch.randint(0, 4, (2, size, 6)).to(getattr(torch, name))
            ours, theirs = start.clone(), start.clone()
            for (call, *left), (_, *right) in zip(
                calls(*ours, ops), calls(*theirs, ops), strict=True
            ):
                ours[:] = theirs[:] = start
                getattr(dist, call)(*left, group=group)
                getattr(reference, call)(*right)
                torch.testing.assert_close(ours, theirs, rtol=2e-7, atol=0, msg=f"{call} {name}")
    dist.destroy_process_group()
    reference.destroy_process_group()


@pytest.mark.torch
@pytest.mark.parametrize(
    "size", [pytest.param(2, marks=pytest.mark.long), pytest.param(3, marks=pytest.mark.slow)]
)
def test_results_equal_those_of_torchs_gloo(size):
    launch(size, agree_with_torch, GLOO_SOCKET_IFNAME="lo")
