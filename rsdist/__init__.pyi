from . import arrays as arrays
from . import elastic as elastic
from . import optax as optax
from . import viz as viz
from .collectives.experts import Route, combine, dispatch
from .collectives.halo import halo_exchange
from .collectives.losses import cross_entropy
from .collectives.movement import all_gather, all_to_all, broadcast, gather, permute, scatter, shift
from .collectives.ops import ReduceOp
from .collectives.ragged import all_gather_ragged, all_to_all_ragged
from .collectives.ranks import barrier, rank, size
from .collectives.reductions import all_reduce, reduce, reduce_scatter, scan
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
from .planning.check import CheckError, check
from .planning.compile_only import compile_only_devices
from .planning.explain import explain
from .planning.stats import stats
from .runtime.job import initialize, shutdown
from .runtime.watchdog import watchdog
from .training.fsdp import shard_specs, unshard
from .training.global_arrays import shard, to_host
from .training.gradients import sync_gradients, value_and_grad
from .training.layers import scan_layers
from .training.norms import global_norm
from .training.placement import replicate, shard_batch, unreplicate
from .training.replicas import fold_in_rank, nonfinite_ranks, replicas_agree, simulate
from .training.reproducible import reproducible_sum
from .training.statistics import moments, weighted_mean

__version__: str

__all__ = [
    "BackendUnavailableError",
    "CheckError",
    "DistError",
    "DistTimeoutError",
    "DistributedSampler",
    "MismatchError",
    "NotInitializedError",
    "PeerLostError",
    "ReduceOp",
    "Route",
    "all_gather",
    "all_gather_ragged",
    "all_reduce",
    "all_to_all",
    "all_to_all_ragged",
    "arrays",
    "barrier",
    "broadcast",
    "check",
    "combine",
    "compile_only_devices",
    "cross_entropy",
    "dispatch",
    "explain",
    "fold_in_rank",
    "gather",
    "global_norm",
    "halo_exchange",
    "initialize",
    "moments",
    "nonfinite_ranks",
    "permute",
    "rank",
    "reduce",
    "reduce_scatter",
    "replicas_agree",
    "replicate",
    "reproducible_sum",
    "scan",
    "scan_layers",
    "scatter",
    "shard",
    "shard_batch",
    "shard_specs",
    "shift",
    "shutdown",
    "simulate",
    "size",
    "spawn",
    "stats",
    "sync_gradients",
    "to_host",
    "unreplicate",
    "unshard",
    "value_and_grad",
    "viz",
    "watchdog",
    "weighted_mean",
]
