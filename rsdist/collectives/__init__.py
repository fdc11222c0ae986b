"""Collectives as pure functions over named axes."""

from rsdist.collectives.experts import Route, combine, dispatch
from rsdist.collectives.halo import halo_exchange
from rsdist.collectives.losses import cross_entropy
from rsdist.collectives.movement import (
    all_gather,
    all_to_all,
    broadcast,
    gather,
    permute,
    scatter,
    shift,
)
from rsdist.collectives.ops import ReduceOp
from rsdist.collectives.ragged import all_gather_ragged, all_to_all_ragged
from rsdist.collectives.ranks import barrier, rank, size
from rsdist.collectives.reductions import all_reduce, reduce, reduce_scatter, scan
