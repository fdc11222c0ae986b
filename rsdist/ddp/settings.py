"""The arguments of `DistributedDataParallel`."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

DEFAULT_BUCKET_MB = 25


@dataclass(frozen=True)
class Settings:
    """The wrapper's arguments, checked."""

    device_ids: list[Any] | None
    output_device: Any
    broadcast_buffers: bool
    bucket_cap_mb: float
    find_unused_parameters: bool
    check_reduction: bool
    gradient_as_bucket_view: bool
    static_graph: bool
    dim: int = 0
    init_sync: bool = True
    for_torch: dict[str, Any] = field(default_factory=dict)


def listed(device_ids: Any) -> list[Any] | None:
    if device_ids is None:
        return None
    several = isinstance(device_ids, Iterable) and not isinstance(device_ids, str)
    return list(device_ids) if several else [device_ids]


def checked_cap(megabytes: Any) -> float:
    if megabytes is None:
        return DEFAULT_BUCKET_MB
    if not isinstance(megabytes, numbers.Real):
        raise TypeError(f"bucket_cap_mb must be a number of MiB, not {megabytes!r}.")
    if not 0 < float(megabytes) < math.inf:
        raise ValueError(f"bucket_cap_mb must be above zero and finite, not {megabytes}.")
    return float(megabytes)
