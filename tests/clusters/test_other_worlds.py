"""Worlds that no launcher's RANK shows, and systems other than Linux."""

import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import rsdist
import rsdist.compat as dist
from harness.processes import free_port, run
from rsdist.backends.xla import coordinator_main, gpus
from rsdist.backends.xla.gpu_share import GpuShare
from rsdist.control import address as addresses
from rsdist.identity import Identity
from rsdist.launch import cores
from rsdist.launch.nodes import JobSpec, Nodes
from rsdist.runtime import places
from rsdist.runtime.rendezvous import open_store
from rsdist.system import cpu_quota
from tests.worlds import call


def join(how, rank, port):
    rank = int(rank)
    if how == "jax":
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    assert list(rsdist.DistributedSampler(range(4), shuffle=False)) == [rank, rank + 2]
    for _ in range(2):
        dist.init_process_group("gloo", timeout=60)
        assert (dist.get_rank(), dist.all_reduce(np.array(rank + 1))) == (rank, 3)
        assert jax.process_count() == 2
        dist.destroy_process_group()


@pytest.mark.parametrize("how", ["jax", pytest.param("kubeflow", marks=pytest.mark.slow)])
def test_jaxs_world_is_joined(how):
    port = free_port()

    def one(rank):
        variables = {
            "PROCESS_ID": rank,
            "NUM_PROCESSES": 2,
            "COORDINATOR_ADDRESS": f"127.0.0.1:{port}",
        }
        variables = {f"JAX_{name}": value for name, value in variables.items() if how != "jax"}
        run(sys.executable, *call(join, how, rank, port), **variables)

    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(one, range(2)))) == 2


def test_open_mpis_nodes_agree_on_the_master_inside_slurm(monkeypatch):
    def master(**variables):
        shared = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "PMIX_NAMESPACE": "a@1"}
        monkeypatch.setattr(os, "environ", {**shared, "OMPI_COMM_WORLD_RANK": "0", **variables})
        return places.locate(None, Identity(0, 3, 0, 1, launcher="openmpi"))

    first = master(SLURM_STEP_ID="-5")
    assert first == master(SLURM_STEP_ID="2", SLURM_STEP_NODELIST="n[2-3]") and first.host == "n1"


def test_a_master_whose_name_resolves_late_is_waited_for(monkeypatch):
    known, resolve = threading.Event(), addresses.resolve

    def late(host):
        if not known.is_set():
            threading.Timer(0.2, known.set).start()
            raise addresses.UnknownHostError(host)
        return resolve(host)

    monkeypatch.setattr(places, "resolve", late)
    monkeypatch.setattr(places, "listening_host", late)
    with Nodes(JobSpec(1, "localhost", free_port(), timeout=30), lambda: None) as nodes:
        assert known.is_set() and nodes.name == "0"
    known.clear()
    with open_store(f"tcp://localhost:{free_port()}", Identity(0, 2), 30) as store:
        assert known.is_set() and store.add("n", 1) == 1


@pytest.mark.parametrize(
    ("group", "files", "quota"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/a/b", {"a/cpu.max": "150000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_containers_quota_is_read(group, files, quota, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": f"9:memory:/m\n{group}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == quota


def test_threads_follow_the_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "available", lambda: range(128))
    monkeypatch.setattr(cores, "cpu_quota", lambda: 4)
    assert [cores.thread_variables(n)["OMP_NUM_THREADS"] for n in (1, 2, 8)] == ["4", "2", "1"]


def test_ranks_are_pinned_only_if_their_threads_fit_in_a_block(monkeypatch):
    monkeypatch.delenv("RSDIST_PIN_CORES", raising=False)
    monkeypatch.setattr(cores, "available", lambda: [0, 1, 2, 3])
    for threads, blocks in [("2", [[0, 1], [2, 3]]), ("3", None)]:
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        assert cores.shares(2) == blocks


def test_the_coordinator_can_bind_its_port_by_the_rule_of_macos():
    reserved = coordinator_main.reserved_port("127.0.0.1", socket.AF_INET)
    with reserved, socket.socket() as stranger, socket.socket() as service:
        with pytest.raises(OSError, match="in use"):
            stranger.bind(reserved.getsockname())
        service.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        service.bind(reserved.getsockname())


AS_ON_WINDOWS = """
import os, signal, subprocess, sys
import jax, numpy, psutil, pytest
sys.modules["fcntl"] = sys.modules["resource"] = None
for name in "fork register_at_fork killpg getuid sched_getaffinity sched_setaffinity".split():
    delattr(os, name)
del signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL

import rsdist, rsdist.cli, rsdist.compat as dist
rsdist.initialize()
dist.init_process_group()
assert dist.all_reduce(numpy.ones(1)) == 1 and len(rsdist.DistributedSampler(range(3))) == 3
dist.destroy_process_group()
rsdist.shutdown()
for limited in (
    lambda: rsdist.spawn(print),
    lambda: dist.FileStore("store"),
    lambda: dist.init_process_group(init_method="tcp://127.0.0.1:1", rank=0, world_size=2),
):
    with pytest.raises(rsdist.BackendUnavailableError, match="On Windows"):
        limited()
with pytest.raises(SystemExit):
    rsdist.cli.main(["run", "-m", "this"])
"""


def test_without_unix_a_world_of_one_works_and_the_rest_names_the_limit(tmp_path):
    assert "needs Linux or macOS" in run(sys.executable, "-c", AS_ON_WINDOWS, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("platform", "buses", "ids", "taken", "own_host"),
    [
        ("rocm", "abcd", None, "1,3", False),
        ("cuda", "abcd", "2, 0", "2,0", False),
        ("cuda", "aa", None, "1", True),
    ],
)
def test_which_gpus_rank_1_of_2_takes(platform, buses, ids, taken, own_host, monkeypatch):
    """The choice alone, from a made-up list of GPUs."""
    found = tuple(gpus.Gpu(f"uuid {index}", bus) for index, bus in enumerate(buses))
    monkeypatch.setattr(gpus, "found", lambda name: found * (name == platform))
    monkeypatch.setattr(gpus, "why_unusable", lambda: None)
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", ids or "")
    theirs = found[1 if ids else 0]
    claims = iter([None, [[theirs.uuid, addresses.machine_fingerprint() + theirs.bus]]])
    peers = SimpleNamespace(
        rank=1,
        size=2,
        control=SimpleNamespace(address="127.0.0.1"),
        exchange=lambda _, body: [next(claims) or body, body],
    )
    share = GpuShare(peers, None)
    try:
        assert jax.config.read(f"jax_{platform}_visible_devices") == taken
        assert ("NCCL_HOSTID" in os.environ) == own_host
    finally:
        share.close()


@pytest.mark.parametrize("own", [None, "eth7"])
def test_nccl_gets_loopback_on_one_machine_unless_the_user_has_chosen(own, monkeypatch):
    """On a made-up GPU."""
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    if own:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", own)
    peers = dist.init_process_group("shm")._comm.peers
    try:
        monkeypatch.setattr(gpus, "found", lambda name: (gpus.Gpu("uuid", "a"),) * (name == "cuda"))
        monkeypatch.setattr(gpus, "why_unusable", lambda: None)
        with contextlib.closing(GpuShare(peers, 0)):
            assert os.environ["NCCL_SOCKET_IFNAME"] == (own or "=lo")
        assert os.getenv("NCCL_SOCKET_IFNAME") == own
    finally:
        dist.destroy_process_group()
