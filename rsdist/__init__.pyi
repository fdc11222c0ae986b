from . import optax as optax
from . import viz as viz
from .collectives import (
    ReduceOp,
    all_gather,
    all_gather_ragged,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    permute,
    rank,
    reduce,
    reduce_scatter,
    scan,
    scatter,
    shift,
    size,
)
from .data import DistributedSampler
from .errors import (
    BackendUnavailableError,
    DistError,
    DistTimeoutError,
    MismatchError,
    NotInitializedError,
    PeerLostError,
)
from .launch.spawning import spawn
from .runtime.job import initialize, shutdown
from .runtime.watchdog import watchdog
from .training import (
    fold_in_rank,
    moments,
    replicas_agree,
    replicate,
    shard_batch,
    simulate,
    sync_gradients,
    unreplicate,
    value_and_grad,
    weighted_mean,
)
from .viz import explain

__version__: str

__all__ = [
    "BackendUnavailableError",
    "DistError",
    "DistTimeoutError",
    "DistributedSampler",
    "MismatchError",
    "NotInitializedError",
    "PeerLostError",
    "ReduceOp",
    "all_gather",
    "all_gather_ragged",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "explain",
    "fold_in_rank",
    "gather",
    "initialize",
    "moments",
    "permute",
    "rank",
    "reduce",
    "reduce_scatter",
    "replicas_agree",
    "replicate",
    "scan",
    "scatter",
    "shard_batch",
    "shift",
    "shutdown",
    "simulate",
    "size",
    "spawn",
    "sync_gradients",
    "unreplicate",
    "value_and_grad",
    "viz",
    "watchdog",
    "weighted_mean",
]
