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
        """The reduction over all ranks."""
        return reducing.all_reduce(self._comm, tensor, op, async_op=False)

    def reduce(self, tensor: Any, root: int = 0, op: Any = ReduceOp.SUM) -> Any:
        """The reduction on `root`, and `tensor` unchanged elsewhere."""
        return reducing.reduce(self._comm, tensor, root, op, async_op=False)

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        """The root's `tensor`."""
        return fixed_size.broadcast(self._comm, tensor, root, async_op=False)

    def all_gather(self, tensor: Any) -> list[Any]:
        """Every rank's `tensor`."""
        return variable_size.all_gather(self._comm, None, tensor, async_op=False)

    def gather(self, tensor: Any, root: int = 0) -> list[Any]:
        """Every rank's `tensor` on `root`, and an empty list elsewhere."""
        return variable_size.gather(self._comm, tensor, None, root, async_op=False) or []

    def scatter(self, tensors: Any, root: int = 0) -> Any:
        """This rank's entry of the root's list. The other ranks' lists do not matter."""
        if root == self.process_group.rank and not tensors:
            raise ValueError("scatter: the root's list is empty. Pass an array for each rank.")
        return variable_size.scatter(self._comm, None, tensors, root, async_op=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.process_group!r})"

    @property
    def _comm(self) -> Communicator:
        return self._group.communicator(self._config)


class NCCLBackend(_GroupBackend):
    """XLA on GPUs. Device arrays stay on the device."""

    _name = Backend.NCCL


class TCPBackend(_GroupBackend):
    """XLA's Gloo over TCP, also on one machine."""

    _name = Backend.TCP


class MPIBackend(_GroupBackend):
    """mpi4py, under `mpiexec`."""

    _name = Backend.MPI


class GlooBackend(_GroupBackend):
    """Shared memory on one machine and XLA's Gloo between machines, unless `transport` says."""

    _name = Backend.GLOO

    def __init__(self, group: ProcessGroup, transport: GlooTransport | str | None = None) -> None:
        super().__init__(group)
        base = self._group.config if group.backend == Backend.SHM else self._config
        self._config = names.over_transport(base, transport)


class BackendFactory:
    """Finds the class for a group's backend."""

    @staticmethod
    def create_backend(process_group: ProcessGroup) -> _GroupBackend:
        """The backend object of a group. It waits for no peer."""
        classes = {Backend.NCCL: NCCLBackend, Backend.TCP: TCPBackend, Backend.MPI: MPIBackend}
        return classes.get(process_group.backend, GlooBackend)(process_group)
