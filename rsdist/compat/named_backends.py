"""A backend as an object: RusTorch's way to call the collectives."""

from typing import Any, ClassVar

from rsdist.collectives.ops import ReduceOp
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine import (
    Backend,
    Communicator,
    GlooTransport,
    fixed_size,
    names,
    reducing,
    variable_size,
)


class _GroupBackend:
    """Runs collectives among a group's ranks, on the backend of its class.

    Creating one waits for no peer; the first call does. Results are returned, and mutable
    arguments updated. Roots count within the group.
    """

    _name: ClassVar[Backend]

    def __init__(self, group: ProcessGroup) -> None:
        self.process_group, self._group = group, group.__rsdist_group__
        self._config = self._group.config
        if group.backend != self._name:
            self._config = self._config._replace(name=self._name.value)
        self._group.require(self._config)

    def all_reduce(self, tensor: Any, op: Any = ReduceOp.SUM) -> Any:
        """Reduces `tensor` over all ranks.

        Args:
            tensor: An array, or a pytree of arrays.
            op: A `ReduceOp`, or its name.

        Returns:
            The reduction. Keep it: a JAX array cannot be changed in place.

        Raises:
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        return reducing.all_reduce(self._comm, tensor, op, async_op=False)

    def reduce(self, tensor: Any, root: int = 0, op: Any = ReduceOp.SUM) -> Any:
        """Reduces `tensor` over all ranks, for `root`.

        Args:
            tensor: An array, or a pytree of arrays.
            root: A rank within the group.
            op: A `ReduceOp`, or its name.

        Returns:
            The reduction on `root`, and `tensor` unchanged elsewhere.

        Raises:
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        return reducing.reduce(self._comm, tensor, root, op, async_op=False)

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        """Gives every rank the `tensor` of `root`.

        Args:
            tensor: An array, or a pytree of arrays.
            root: A rank within the group.

        Returns:
            That `tensor`.

        Raises:
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        return fixed_size.broadcast(self._comm, tensor, root, async_op=False)

    def all_gather(self, tensor: Any) -> list[Any]:
        """Gives every rank the `tensor` of all ranks.

        Args:
            tensor: An array, or a pytree of arrays.

        Returns:
            A list in rank order.

        Raises:
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        return variable_size.all_gather(self._comm, None, tensor, async_op=False)

    def gather(self, tensor: Any, root: int = 0) -> list[Any]:
        """Gives `root` the `tensor` of all ranks.

        Args:
            tensor: An array, or a pytree of arrays.
            root: A rank within the group.

        Returns:
            On `root` a list in rank order, and an empty list elsewhere.

        Raises:
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        return variable_size.gather(self._comm, tensor, None, root, async_op=False) or []

    def scatter(self, tensors: Any, root: int = 0) -> Any:
        """Sends entry r of the root's list to rank r.

        Args:
            tensors: On `root`, an entry for each rank. Elsewhere it is not looked at.
            root: A rank within the group.

        Returns:
            This rank's entry.

        Raises:
            MismatchError: The ranks' calls differ. Nothing was changed.
            PeerLostError: A rank died or left.
            DistTimeoutError: A rank did not come in time.
        """
        if root == self.process_group.rank and not tensors:
            raise ValueError("scatter: the root's list is empty. Pass an array for each rank.")
        return variable_size.scatter(self._comm, None, tensors, root, async_op=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.process_group!r})"

    @property
    def _comm(self) -> Communicator:
        return self._group.communicator(self._config)


class NCCLBackend(_GroupBackend):
    """XLA on GPUs. Device arrays stay on the device.

    Args:
        group: The ranks. Making the object waits for none of them; its first call does.

    Raises:
        BackendUnavailableError: The backend cannot run here.
    """

    _name = Backend.NCCL


class TCPBackend(_GroupBackend):
    """XLA's Gloo over TCP, also on one machine.

    Args:
        group: The ranks. Making the object waits for none of them; its first call does.

    Raises:
        BackendUnavailableError: The backend cannot run here.
    """

    _name = Backend.TCP


class MPIBackend(_GroupBackend):
    """mpi4py, under `mpiexec`.

    Args:
        group: The ranks. Making the object waits for none of them; its first call does.

    Raises:
        BackendUnavailableError: The backend cannot run here.
    """

    _name = Backend.MPI


class GlooBackend(_GroupBackend):
    """Shared memory on one machine and XLA's Gloo between machines, unless `transport` says.

    Args:
        group: The ranks. Making the object waits for none of them; its first call does.
        transport: A `GlooTransport`, or its name.

    Raises:
        BackendUnavailableError: The backend cannot run here.
    """

    _name = Backend.GLOO

    def __init__(self, group: ProcessGroup, transport: GlooTransport | str | None = None) -> None:
        super().__init__(group)
        base = self._group.config if group.backend == Backend.SHM else self._config
        self._config = names.over_transport(base, transport)


class BackendFactory:
    """Finds the class for a group's backend."""

    @staticmethod
    def create_backend(process_group: ProcessGroup) -> _GroupBackend:
        """Makes the backend object of a group, without waiting for its other ranks.

        Args:
            process_group: The group.

        Returns:
            A `GlooBackend`, `TCPBackend`, `NCCLBackend` or `MPIBackend`.

        Raises:
            BackendUnavailableError: The backend cannot run here.
        """
        classes = {Backend.NCCL: NCCLBackend, Backend.TCP: TCPBackend, Backend.MPI: MPIBackend}
        return classes.get(process_group.backend, GlooBackend)(process_group)
