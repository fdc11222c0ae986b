"""A group's whole life as one object: rstorch's way to call the collectives."""

from typing import Any

from rsdist.compat import world
from rsdist.compat.config import DistributedConfig
from rsdist.engine import (
    Backend,
    Communicator,
    Group,
    Rendezvous,
    copy_tree,
    default,
    fixed_size,
    names,
    open_group,
    options,
    reducing,
    variable_size,
)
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
        self._owned: Group | None = None

    def init_process_group(self, config: DistributedConfig) -> None:
        """Connects the ranks that `config` describes.

        Args:
            config: The ranks, where they meet, and the backend.

        Raises:
            BackendUnavailableError: The backend cannot run here. It says what to do.
            DistTimeoutError: Some ranks did not come. It names them.
            ValueError: It has a group already, or `config` names another backend.
        """
        if self.is_initialized():
            raise ValueError(
                "This backend has a group already. Call destroy_process_group() first."
            )
        backend = config.backend or self.backend_type
        if self.backend_type not in (None, backend):
            raise ValueError(f"This backend is {self.backend_type}, and the config says {backend}.")
        host, port = config.master_addr, config.master_port
        if default.group is None:
            url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
            world.init_process_group(backend, url, config.timeout, config.world_size, config.rank)
            self._owned = default.group
        else:
            self._owned = open_group(
                Rendezvous(config.rank, config.world_size, master_addr=host, master_port=port),
                options.apply(None, names.resolve(backend).value),
                as_seconds(config.timeout),
            )

    def destroy_process_group(self) -> None:
        """Frees the group, if there is one."""
        if self._owned is not None and not self._owned.closed:
            self._owned.close()

    def is_initialized(self) -> bool:
        """Whether it has a group."""
        return self._owned is not None and not self._owned.closed

    def barrier(self) -> None:
        """Waits for all ranks.

        Raises:
            NotInitializedError: It has no group.
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        fixed_size.barrier(self._comm("barrier"), async_op=False)

    def all_reduce(self, tensor: Any) -> Any:
        """Adds `tensor` up over all ranks.

        Args:
            tensor: An array, or a pytree of arrays.

        Returns:
            The sum, as new arrays.

        Raises:
            NotInitializedError: It has no group.
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        comm, copy = self._comm("all_reduce"), copy_tree(tensor, "all_reduce: tensor")
        return reducing.all_reduce(comm, copy, "sum", async_op=False)

    def all_gather(self, tensor: Any) -> list[Any]:
        """Gives every rank the `tensor` of all ranks.

        Args:
            tensor: An array, or a pytree of arrays.

        Returns:
            A list in rank order.

        Raises:
            NotInitializedError: It has no group.
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        return variable_size.all_gather(self._comm("all_gather"), None, tensor, async_op=False)

    def broadcast(self, tensor: Any, src: int) -> Any:
        """Gives every rank the `tensor` of rank `src`.

        Args:
            tensor: An array, or a pytree of arrays.
            src: The rank within the group that sends.

        Returns:
            That `tensor`, as new arrays.

        Raises:
            NotInitializedError: It has no group.
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        comm, copy = self._comm("broadcast"), copy_tree(tensor, "broadcast: tensor")
        return fixed_size.broadcast(comm, copy, src, async_op=False)

    def _comm(self, what: str) -> Communicator:
        if self._owned is None or self._owned.closed:
            raise NotInitializedError(
                f"{what} needs a group. Call init_process_group(config) first."
            )
        return self._owned.communicator()
