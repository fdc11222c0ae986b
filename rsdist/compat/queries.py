"""Questions about ranks, groups and backends."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from rsdist import identity as identities
from rsdist.backends.shm import core
from rsdist.backends.xla import gpus
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine import Backend, Group, checked_rank, default


def get_rank(group: Any = None) -> int:
    """This process's rank in the group, or -1 outside it. Before init: the launcher's, else 0."""
    if group is None:
        return identities.current().rank
    return found.rank if (found := default.find(group, "get_rank")) else -1


def get_world_size(group: Any = None) -> int:
    """The group's size, or -1 outside it. Before init: the launcher's, else 1."""
    if group is None:
        return identities.current().world_size
    return -1 if group == default.NON_MEMBER else group.size()


def get_local_rank() -> int:
    """This process's number on its machine. Where no launcher says, it is 0 until init."""
    return identities.current().local_rank or 0


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """`get_local_rank`, by torch's name.

    Args:
        fallback_rank: The result where no launcher says. The default is 0.
    """
    known = identities.current().local_rank
    return fallback_rank or 0 if known is None else known


def is_torchelastic_launched() -> bool:
    """Whether torchrun started this process, or rsdist's launcher, which sets its variables."""
    return identities.variable("TORCHELASTIC_RUN_ID") is not None


def is_master() -> bool:
    """Whether this is rank 0."""
    return get_rank() == 0


def is_initialized() -> bool:
    """Whether there is a default group."""
    return default.group is not None


def get_backend(group: ProcessGroup | None = None) -> Backend:
    """The group's `Backend`, which equals its name in lower case."""
    return Backend(_joined(group, "get_backend").config.label)


def get_default_backend_for_device(device: Any) -> Backend:
    """The backend for a kind of device.

    Args:
        device: A string such as "cuda:0", or torch's or JAX's device.

    Returns:
        `nccl` for a GPU and `gloo` for a CPU.

    Raises:
        ValueError: It is neither.
    """
    kind = getattr(device, "platform", None) or str(device).strip().lower().partition(":")[0]
    if kind not in ("cpu", "cuda", "gpu"):
        raise ValueError(f"rsdist has no backend for the device {device!r}, only for cpu and cuda.")
    return Backend.GLOO if kind == "cpu" else Backend.NCCL


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """The global rank of each member, in the group's order."""
    return list(_joined(group, "get_process_group_ranks").ranks)


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    """The global rank of the group's member number `group_rank`."""
    ranks = get_process_group_ranks(group)
    return ranks[checked_rank(len(ranks), group_rank, "group_rank")]


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    """The number within the group of the member with `global_rank`."""
    return place_among(get_process_group_ranks(group), global_rank)


def is_available() -> bool:
    """Always true: rsdist has no build without communication."""
    return True


def is_distributed_available() -> bool:
    """`is_available`, by RusTorch's name."""
    return is_available()


def is_gloo_available() -> bool:
    """Always true: every jaxlib that rsdist supports has Gloo."""
    return True


def is_nccl_available() -> bool:
    """Whether JAX can use an NVIDIA GPU. Asking starts no JAX backend."""
    return gpus.why_unusable() is None


def is_mpi_available() -> bool:
    """Whether mpi4py is installed. Asking does not initialise MPI."""
    return importlib.util.find_spec("mpi4py") is not None


def is_backend_available(backend: str) -> bool:
    """Whether a backend can run here. False also for a name that rsdist does not have."""
    try:
        name = Backend(backend)
    except ValueError:
        return False
    checks = {Backend.NCCL: is_nccl_available, Backend.MPI: is_mpi_available}
    return core.why_missing is None if name is Backend.SHM else checks.get(name, is_available)()


def is_ucc_available() -> bool:
    """Always false: rsdist has no such backend."""
    return False


def is_xccl_available() -> bool:
    """Always false: rsdist has no such backend."""
    return False


def _joined(group: Any, what: str) -> Group:
    if found := default.find(group, what):
        return found
    raise ValueError(f"{what}: rank {get_rank()} is not in this group, so it cannot tell.")


def place_among(ranks: Sequence[int], global_rank: int) -> int:
    if global_rank not in ranks:
        raise ValueError(f"Rank {global_rank} is not in the group, whose global ranks are {ranks}.")
    return ranks.index(global_rank)
