"""Turns the shared-memory path for compiled steps on and off."""

import contextlib
import contextvars
import functools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import xla

from rsdist import _jax_private
from rsdist.backends.shm import core
from rsdist.backends.shm.discovery import Machines, discover
from rsdist.control.peers import Peers
from rsdist.errors import BackendUnavailableError
from rsdist.identity import switch_variable
from rsdist.runtime.compiled import hlo
from rsdist.runtime.compiled.monitor import Monitor
from rsdist.runtime.compiled.plan import CHANNELS, FORMAT, Kind, Place
from rsdist.runtime.compiled.rewrite import rewrite

SWITCH = "RSDIST_COMPILED_SHM"

_ATTRIBUTE = "rsdist_places"
_staying_on_gloo = contextvars.ContextVar("staying on Gloo", default=False)


class CompiledSteps:
    """While this is open, `client` compiles its collectives for shared memory. All ranks open it.

    Each program gets an attribute that says where its devices are. That tells the pass what to do,
    and keeps the program apart from plain JAX's in the persistent compilation cache.

    Args:
        objection: Why this rank wants compiled steps to stay on Gloo, if it does.

    Raises:
        BackendUnavailableError: On every rank, if any of them cannot or will not take part.
    """

    def __init__(self, peers: Peers, client: Any, objection: str | None) -> None:
        if switch_variable(SWITCH) is False:
            objection = f"rank {peers.rank} has {SWITCH}=0"
        own = [device.id for device in client.local_devices()]
        peers.calls += 1
        objections, ids = zip(*peers.exchange("start-up", [objection, own]), strict=True)
        if any(objections):
            raise BackendUnavailableError(next(filter(None, objections)))

        def bytes_for(ranks: list[int]) -> int:
            return CHANNELS * core.channel_bytes(sum(len(ids[rank]) for rank in ranks))

        machines = discover(peers, bytes_for)
        self.peers, self._client, self._places = peers, client, _places(machines, ids)
        self._used = False
        owners = [rank for rank in machines.here for _ in ids[rank]]
        first, count = owners.index(peers.rank), len(ids[peers.rank])
        oversubscribed = len(owners) > machines.cores
        core.open_world(machines.memory, CHANNELS, len(owners), first, count, oversubscribed)
        self._monitor = Monitor(peers, owners, CHANNELS * count)
        _register_handler()
        _keep_freed_memory()
        xla.register_hlo_module_transformation(_transform, name="rsdist", platforms="cpu")
        self._stop_annotating = _jax_private.annotate_programs(_ATTRIBUTE, self._annotation)

    def drain(self, patience: float) -> None:
        """Waits that long at most for the steps that have been dispatched."""
        if self._used:
            with on_gloo():
                _await_dispatched(self._client.local_devices(), patience)

    def close(self, patience: float) -> None:
        """Gives dispatched steps `patience` seconds to finish, as other ranks may need them."""
        self._stop_annotating()
        try:
            if self.peers.failure is None:
                self.drain(patience)
        finally:
            xla.clear_hlo_module_transformation("rsdist", platforms="cpu")
            self._monitor.close()
            core.fail_world("rsdist.NotInitializedError: this program's job has been shut down.")
            core.close_world()
            self.peers.close()

    def _annotation(self, client: Any, devices: Sequence[Any]) -> str | None:
        if client is not self._client or len(devices) == 1 or _staying_on_gloo.get():
            return None
        self._used = True
        return json.dumps([FORMAT, [self._places[device.id] for device in devices]])


@contextlib.contextmanager
def on_gloo() -> Iterator[None]:
    """What this thread compiles in the block is left as it is. All ranks must do alike."""
    token = _staying_on_gloo.set(True)
    try:
        yield
    finally:
        _staying_on_gloo.reset(token)


def _places(machines: Machines, ids: Sequence[list[int]]) -> dict[int, Place]:
    return {
        device: Place(device, rank, machine, member)
        for machine, ranks in enumerate(machines.ranks)
        for member, (rank, device) in enumerate((r, device) for r in ranks for device in ids[r])
    }


@functools.cache
def _register_handler() -> None:
    for kind in Kind:
        handler = jax.ffi.pycapsule(core.library.rsdist_handler)
        jax.ffi.register_ffi_target(kind.target, handler, platform="cpu")


def _keep_freed_memory() -> None:
    """XLA allocates a step's buffers anew for each run, and fresh pages cost more than the sums.

    glibc keeps freed blocks up to the largest size that it has seen freed, at most 32 MiB. This
    shows it that size. It changes nothing where the user has set glibc's thresholds.
    """
    np.empty((32 << 20) - (1 << 16), np.uint8)


def _transform(serialized: bytes) -> bytes | None:
    """XLA calls this for every CPU program, after partitioning and fusion."""
    if (key := _ATTRIBUTE.encode()) not in serialized:
        return None
    module = hlo.Module.FromString(serialized)
    for entry in module.frontend_attributes.entries:
        if entry.key == key and rewrite(module, [Place(*p) for p in json.loads(entry.value)[1]]):
            return module.SerializeToString()
    return None


def _await_dispatched(devices: Sequence[Any], patience: float) -> None:
    """XLA has a queue for each device and one for all together. This waits at the end of each."""
    deadline = time.monotonic() + patience
    queues = {(device,) for device in devices} | {tuple(devices)}
    shardings = [jax.NamedSharding(jax.sharding.Mesh(queue, "all"), jax.P()) for queue in queues]
    with jax.disable_jit(False), jax.transfer_guard("allow"), jax.set_mesh(None):
        markers = [jax.jit(lambda: np.int32(0), out_shardings=each)() for each in shardings]
    while not all(marker.is_ready() for marker in markers) and time.monotonic() < deadline:
        time.sleep(0.002)
