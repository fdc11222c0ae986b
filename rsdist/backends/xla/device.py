"""NCCL: collectives on the devices of the JAX world."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

import jax

from rsdist.backends.call import Call
from rsdist.backends.xla import gpus
from rsdist.backends.xla.backend import COLLECTIVES, LANES, XlaBackend
from rsdist.backends.xla.gpu_share import NCCL_HOST
from rsdist.backends.xla.turns import Turns
from rsdist.control.peers import Peers
from rsdist.control.vigil import Vigil
from rsdist.errors import BackendUnavailableError


class DeviceBackend(XlaBackend):
    """Works on each rank's first device in the JAX world, where arrays stay: NCCL, on GPUs."""

    _turns = Turns()

    def __init__(self, peers: Peers, platform: str, cache_size: int) -> None:
        own = jax.local_devices(backend=platform)[0]
        uuid = gpus.visible()[own.local_hardware_id] if platform == "gpu" else own.id
        seat = f"{os.environ.get(NCCL_HOST)} {uuid}"
        ids, seats = zip(*peers.exchange("choosing devices", [own.id, seat]), strict=True)
        if len(set(ids)) < peers.size:
            raise BackendUnavailableError(
                "The ranks are not in one JAX world. Call rsdist.initialize() on all of them first."
            )
        if len(set(seats)) < peers.size:
            raise BackendUnavailableError(
                f"Some ranks share a GPU and their {NCCL_HOST}, which NCCL refuses. Give each "
                "its own value, start fewer ranks on each machine, or use the gloo backend."
            )
        by_id = {device.id: device for device in jax.devices(platform)}
        self.platform = platform
        super().__init__(peers, [[by_id[id_] for id_ in ids]] * len(LANES), cache_size)
        self.transport = "NCCL" if platform == "gpu" else f"XLA on {platform}"

    def enter(self, call: Call) -> None:
        """Meets before every program, since a rank may have used its device after the last time."""
        self.meet(call)

    def _turn(self, ranks: Sequence[int], topic: str, vigil: Vigil) -> AbstractContextManager[None]:
        devices = frozenset(self._devices[COLLECTIVES][rank] for rank in ranks)
        return self._turns.take(self.peers, ranks, devices, topic, vigil)
