"""Process groups, stores and DDP for torch-style scripts: `import rsdist.compat as dist`."""

from datetime import timedelta

from rsdist.collectives.ops import ReduceOp
from rsdist.compat.collectives import (
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    broadcast_coalesced,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
)
from rsdist.compat.config import DistributedConfig
from rsdist.compat.ddp import DistributedDataParallel, wrap_simple
from rsdist.compat.distributed_backend import DistributedBackend
from rsdist.compat.named_backends import (
    BackendFactory,
    GlooBackend,
    MPIBackend,
    NCCLBackend,
    TCPBackend,
)
from rsdist.compat.options import AllreduceOptions, BroadcastOptions
from rsdist.compat.pickled import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from rsdist.compat.point_to_point import P2POp, batch_isend_irecv, irecv, isend, recv, send
from rsdist.compat.process_group import ProcessGroup
from rsdist.compat.queries import (
    get_backend,
    get_default_backend_for_device,
    get_global_rank,
    get_group_rank,
    get_local_rank,
    get_node_local_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    is_available,
    is_backend_available,
    is_distributed_available,
    is_gloo_available,
    is_initialized,
    is_master,
    is_mpi_available,
    is_nccl_available,
    is_torchelastic_launched,
    is_ucc_available,
    is_xccl_available,
)
from rsdist.compat.store_groups import ProcessGroupGloo, ProcessGroupNCCL
from rsdist.compat.subgroups import new_subgroups, new_subgroups_by_enumeration
from rsdist.compat.world import (
    GroupMember,
    cleanup_distributed,
    destroy_process_group,
    group,
    init_distributed,
    init_process_group,
    new_group,
)
from rsdist.data import DistributedSampler
from rsdist.engine import Backend, GlooTransport, Work
from rsdist.errors import (
    BackendUnavailableError,
    DistError,
    DistTimeoutError,
    MismatchError,
    NotInitializedError,
    PeerLostError,
)
from rsdist.stores import FileStore, HashStore, PrefixStore, Store, TCPStore
from rsdist.timeouts import DEFAULT_TIMEOUT

_dist_broadcast_coalesced = broadcast_coalesced
default_pg_timeout = timedelta(seconds=DEFAULT_TIMEOUT)
# torch sorts errors by where they arise, and rsdist by their cause. Each of these catches them all.
DistBackendError = DistNetworkError = DistStoreError = DistError

__all__ = [
    "AllreduceOptions",
    "Backend",
    "BackendFactory",
    "BackendUnavailableError",
    "BroadcastOptions",
    "DistBackendError",
    "DistError",
    "DistNetworkError",
    "DistStoreError",
    "DistTimeoutError",
    "DistributedBackend",
    "DistributedConfig",
    "DistributedDataParallel",
    "DistributedSampler",
    "FileStore",
    "GlooBackend",
    "GlooTransport",
    "GroupMember",
    "HashStore",
    "MPIBackend",
    "MismatchError",
    "NCCLBackend",
    "NotInitializedError",
    "P2POp",
    "PeerLostError",
    "PrefixStore",
    "ProcessGroup",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ReduceOp",
    "Store",
    "TCPBackend",
    "TCPStore",
    "Work",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_coalesced",
    "broadcast_object_list",
    "cleanup_distributed",
    "default_pg_timeout",
    "destroy_process_group",
    "gather",
    "gather_object",
    "get_backend",
    "get_default_backend_for_device",
    "get_global_rank",
    "get_group_rank",
    "get_local_rank",
    "get_node_local_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "group",
    "init_distributed",
    "init_process_group",
    "irecv",
    "is_available",
    "is_backend_available",
    "is_distributed_available",
    "is_gloo_available",
    "is_initialized",
    "is_master",
    "is_mpi_available",
    "is_nccl_available",
    "is_torchelastic_launched",
    "is_ucc_available",
    "is_xccl_available",
    "isend",
    "monitored_barrier",
    "new_group",
    "new_subgroups",
    "new_subgroups_by_enumeration",
    "recv",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
    "wrap_simple",
]
