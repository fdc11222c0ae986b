"""A group's whole life as one object: rstorch's way to call the collectives."""

from typing import Any

from rsdist.compat import world
from rsdist.compat.config import DistributedConfig
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine.names import Backend
from rsdist.engine.operations import fixed_size
from rsdist.engine.packed_tree import PackedTree
from rsdist.errors import NotInitializedError
from rsdist.timeouts import as_seconds


class DistributedBackend:
    """Owns one group, which is the default group unless there is one already.

    Its collectives return new values and leave their arguments alone. The class attributes `NCCL`,
    `Gloo`, `TCP` and `MPI` name backends.

    Args:
        backend_type: The backend, where the config names none.
    """

    NCCL, Gloo, TCP, MPI = Backend.NCCL, Backend.GLOO, Backend.TCP, Backend.MPI

    def __init__(self, backend_type: Backend | str | None = None) -> None:
        self.backend_type = None if backend_type is None else Backend(backend_type)
        self._owned: ProcessGroup | None = None

    def init_process_group(self, config: DistributedConfig) -> None:
        """Connects the ranks that `config` describes."""
        if self.is_initialized():
            raise ValueError(
                "This backend has a group already. Call destroy_process_group() first."
            )
        backend = config.backend or self.backend_type
        if self.backend_type not in (None, backend):
            raise ValueError(f"This backend is {self.backend_type}, and the config says {backend}.")
        host, port = config.master_addr, config.master_port
        if world.group.WORLD is None:
            url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
            group = world.init_process_group(
                backend, url, config.timeout, config.world_size, config.rank
            )
        else:
            group = ProcessGroup(config.rank, config.world_size, backend, host, port)
            group._timeout = as_seconds(config.timeout)
            group.barrier()
        self._owned = group

    def destroy_process_group(self) -> None:
        """Frees the group, if there is one."""
        if self.is_initialized():
            world.destroy_process_group(self._owned)

    def is_initialized(self) -> bool:
        """Whether it has a group."""
        return self._owned is not None and not self._owned._connect().closed

    def barrier(self) -> None:
        """Waits for all ranks."""
        self._group("barrier").barrier()

    def all_reduce(self, tensor: Any) -> Any:
        """The sum over all ranks."""
        return self._group("all_reduce").all_reduce(_copy(tensor, "all_reduce"))

    def all_gather(self, tensor: Any) -> list[Any]:
        """Every rank's `tensor`."""
        return self._group("all_gather").all_gather(None, tensor)

    def broadcast(self, tensor: Any, src: int) -> Any:
        """The `tensor` of rank `src`."""
        comm = self._group("broadcast")._comm
        return fixed_size.broadcast(comm, _copy(tensor, "broadcast"), src, async_op=False)

    def _group(self, what: str) -> ProcessGroup:
        if self._owned is None or not self.is_initialized():
            raise NotInitializedError(
                f"{what} needs a group. Call init_process_group(config) first."
            )
        return self._owned


def _copy(tree: Any, what: str) -> Any:
    packed_tree = PackedTree(tree, f"{what}: tensor")
    return packed_tree.rebuild(
        [leaf.like(leaf.read(None).copy(), leaf.shape) for leaf in packed_tree.leaves]
    )
