"""Two machines of two ranks, with nothing set but the launcher's own flags."""

import os
import re
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.experimental import multihost_utils

import rsdist
import rsdist.compat as dist
from harness.network import ADDRESSES, Machines, ip
from harness.processes import run, tool
from tests.compat.reference import pickled_reductions
from tests.examples.test_jax_examples import (  # noqa: F401
    DIGITS,
    EPOCHS,
    arrays,
    assert_close,
    digits,
    undisturbed,
)
from tests.worlds import call

pytestmark = pytest.mark.netns
slow, ci = pytest.mark.slow, pytest.mark.ci

TIERED = "shared memory, and Gloo over TCP between machines"


@pytest.fixture
def machines():
    with Machines() as made:
        yield made


def on_both(machines, *program, launcher="rsdist", each=2, **settings):
    start = (
        [tool("torchrun")] if launcher == "torchrun" else [sys.executable, "-m", "rsdist", "run"]
    )
    flags = [
        "--nnodes",
        2,
        "--nproc-per-node",
        each,
        "--master-addr",
        "alpha",
        "--master-port",
        29500,
    ]
    return machines.run(
        lambda node: [*start, *flags, "--node-rank", node, *program], deadline=280, **settings
    )


@slow
@ci
def test_conformance(machines, tmp_path):
    (tmp_path / "reductions").write_bytes(pickled_reductions(4))
    variables = {"BACKEND": "gloo", "TRANSPORT": TIERED, "FOLDER": tmp_path}
    output = on_both(machines, "-m", "tests.compat.conformance", **variables)
    assert output.count(" passed ") == output.count(" starts ") > 0, output


@slow
@pytest.mark.parametrize(
    ("sizes", "seeds"),
    [
        pytest.param((2, 2), "30:34", marks=pytest.mark.newest),
        pytest.param((1, 2, 1), "34:36", marks=ci),
        ((3, 1), "36:44"),
        ((2, 3, 1), "44:52"),
    ],
)
def test_compiled_steps_use_shared_memory_within_machines_and_gloo_between(sizes, seeds):
    checks = [
        "random_programs_under_shard_map",
        "random_programs_under_jit_with_random_shardings",
        *["groups_within_a_machine_leave_gloo"] * (sizes == (2, 2)),
        "every_rank_gets_the_same_bits_on_meshes_in_any_order",
    ]
    with Machines(len(sizes)) as made:
        program = "-m", "tests.compiled.world", *checks
        output = made.launch(sizes, *program, MACHINES=len(sizes), SEEDS=seeds, deadline=280)
    assert all(output.count(f"passed {check}") == sum(sizes) for check in checks), output


def compiled_bytes_cross_once():
    jax.distributed.initialize()
    n, x = jax.device_count(), np.ones((1, 3 << 18), np.float32)
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    for function, crossing in [
        (lambda x: jax.lax.psum(x, "i"), 1),
        (lambda x: jax.lax.all_gather(x, "i"), here),
        (lambda x: jax.lax.psum_scatter(x, "i", tiled=True), (n - here) / n),
    ]:
        step, sent = jax.pmap(function, "i"), []
        for _ in range(2):
            multihost_utils.sync_global_devices("sent")
            sent.append(psutil.net_io_counters(pernic=True)["wire"].bytes_sent)
            multihost_utils.sync_global_devices("counted")
            step(x).block_until_ready()
        assert (sent[1] - sent[0]) / x.nbytes == pytest.approx(crossing, rel=0.05)


@slow
@ci
def test_each_compiled_byte_crosses_once_between_unequal_machines(machines):
    machines.launch((2, 1), *call(compiled_bytes_cross_once))


def bytes_cross_once():
    world, x = dist.init_process_group("gloo"), np.ones(5 << 20, np.float32)
    assert world._comm.backend.transport == TIERED
    assert world._comm.peers.control.address == ADDRESSES[world.rank // 2]
    with pytest.raises(dist.BackendUnavailableError, match="ranks 0 and 1; ranks 2 and 3"):
        dist.new_group(backend="shm")
    assert dist.get_process_group_ranks(dist.new_subgroups()[0]) == [world.rank & 2, world.rank | 1]
    assert 1 <= sent_by_all_reduce(x) < 1.1 and (x == 4).all()
    # Sums of these are exact in float32, and not in bfloat16.
    # The first part of 8 MiB has an even length, and the last an odd one.
    rows = np.random.default_rng(0).integers(-255, 256, (4, (4 << 20) + 3)).astype(np.float32)
    for op, group, ranks, least in [
        ("sum", world, [0, 1, 2, 3], 1.5),
        ("mean", dist.new_group([0, 1, 2]), [0, 1, 2], 1.5),
        ("mean", dist.new_group([1, 2]), [1, 2], 1),
    ]:
        dist.barrier()
        if world.rank in ranks:
            own = rows[world.rank].astype(jnp.bfloat16)
            assert least <= sent_by_all_reduce(own, op, group) < 1.15 * least
            np.testing.assert_array_equal(own, getattr(rows[ranks], op)(0).astype(jnp.bfloat16))


def sent_by_all_reduce(x, op="sum", group=None):
    """The bytes that leave this machine, as a multiple of the array's."""
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
    dist.barrier(group)
    dist.all_reduce(x, op, group)
    dist.barrier(group)
    return (psutil.net_io_counters(pernic=True)["wire"].bytes_sent - before) / x.nbytes


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param("rsdist", marks=pytest.mark.long),
        pytest.param("torchrun", marks=[slow, pytest.mark.torch]),
    ],
)
def test_each_byte_crosses_the_network_once(machines, launcher):
    on_both(machines, *call(bytes_cross_once), launcher=launcher)


def test_the_first_listed_interface_that_exists_is_used(machines):
    program = "import rsdist.control.address as a; print(a.from_environment())"
    command = *machines.prefix(0), sys.executable, "-c", program
    assert run(*command, GLOO_SOCKET_IFNAME="absent,wire,lo").stdout.split() == [ADDRESSES[0]]


@slow
def test_the_interface_can_be_chosen_and_doctor_reports_it(machines):
    first, second = (["spare", "netns", name] for name in machines.names)
    ip("link", "add", *first, "type", "veth", "peer", "name", *second)
    for index, name in enumerate(machines.names):
        ip("-n", name, "address", "add", f"10.78.0.{index + 1}/24", "dev", "spare")
        ip("-n", name, "link", "set", "spare", "up")
    output = on_both(machines, "-m", "rsdist", "doctor", each=1, GLOO_SOCKET_IFNAME="spare")
    assert re.findall(r"rank \d: (\w+), address ([\d.]+)", output) == [
        ("alpha", "10.78.0.1"),
        ("beta", "10.78.0.2"),
    ]
    assert "shm: cannot run" in output and "All is well." in output


@slow
@pytest.mark.parametrize(
    "launcher",
    [pytest.param("rsdist", marks=ci), pytest.param("torchrun", marks=pytest.mark.torch)],
)
def test_training_reaches_the_parameters_of_one_machine(machines, launcher, undisturbed, tmp_path):  # noqa: F811
    flags = "--epochs", EPOCHS, "--cpu-devices", 1, "--checkpoint", tmp_path / "checkpoint"
    assert "on 4 CPU devices" in on_both(
        machines, DIGITS, *flags, launcher=launcher, JAX_PLATFORMS="cpu"
    )
    assert_close(arrays(tmp_path / "checkpoint"), undisturbed)


def place_after_a_cut():
    rsdist.initialize(60)
    multihost_utils.sync_global_devices("started")
    if jax.process_index() == 1:
        time.sleep(0.5)
        ip("link", "set", "wire", "down")
    placed = rsdist.replicate(np.ones(3))
    print("placed", rsdist.unreplicate(placed).sum())
    if jax.process_index() == 0:
        with pytest.raises(rsdist.PeerLostError, match="rank 1"):
            jax.distributed.shutdown()


@slow
@ci
def test_placing_and_the_exit_do_not_wait_for_a_coordinator_that_is_cut_off(machines):
    def rank(node):
        return "env", f"RANK={node}", sys.executable, *call(place_after_a_cut)

    meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500}
    assert machines.run(rank, deadline=60, **meeting).count("placed 3.0") == 2
