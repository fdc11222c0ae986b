"""The option records of `ProcessGroup`'s methods."""

from dataclasses import dataclass

from rsdist.collectives.ops import ReduceOp


@dataclass(slots=True)
class AllreduceOptions:
    """For `ProcessGroup.allreduce`.

    Attributes:
        reduceOp: A `ReduceOp`, or its name.
    """

    reduceOp: ReduceOp | str = ReduceOp.SUM


@dataclass(slots=True)
class BroadcastOptions:
    """For `ProcessGroup.broadcast`.

    Attributes:
        rootRank: The rank that sends.
        rootTensor: Which tensor of its list it sends.
    """

    rootRank: int = 0
    rootTensor: int = 0
