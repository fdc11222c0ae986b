"""The option records of `ProcessGroup`'s methods."""

from dataclasses import dataclass

from rsdist.collectives.ops import ReduceOp


@dataclass(slots=True)
class AllreduceOptions:
    """For `ProcessGroup.allreduce`."""

    reduceOp: ReduceOp | str = ReduceOp.SUM


@dataclass(slots=True)
class BroadcastOptions:
    """For `ProcessGroup.broadcast`: the source is tensor `rootTensor` of rank `rootRank`."""

    rootRank: int = 0
    rootTensor: int = 0
