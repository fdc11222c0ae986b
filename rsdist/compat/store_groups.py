"""Groups that meet through a store, with no global init."""

from datetime import timedelta
from typing import Any

from rsdist.compat import options as option_records
from rsdist.compat.process_group import ProcessGroup
from rsdist.engine.group import Connection
from rsdist.engine.names import Backend
from rsdist.identity import Identity
from rsdist.runtime.job import Job
from rsdist.stores import as_store


class _StoreGroup(ProcessGroup):
    def __init__(
        self,
        backend: Backend,
        store: Any,
        rank: int,
        size: int,
        options: option_records.Options | None,
    ) -> None:
        super().__init__(rank, size, backend)
        backend_config = option_records.apply(options, backend.value)
        self._require(backend_config)
        timeout = option_records.seconds(options)
        identity = Identity(int(self.rank), self.world_size, None, None)
        job = Job(identity, timeout, store=as_store(store), address=backend_config.address)
        self._start(Connection(job, range(size), timeout, owns_job=True), backend_config)


class ProcessGroupGloo(_StoreGroup):
    """A group on the `gloo` backend. The constructor waits for all its ranks.

    It leaves `jax.devices()` alone, so it can be made at any time, and several can exist at once.

    Args:
        store: Where the ranks meet: one of rsdist's stores, or of torch's.
        rank: This process's place in the group.
        size: How many ranks it has.
        options: A `ProcessGroupGloo.Options`, or just the timeout.
    """

    Options = option_records.Options
    Device = option_records.Device
    create_tcp_device = staticmethod(option_records.tcp_device)

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        if isinstance(options, timedelta | int | float):
            options = option_records.Options(timeout=options)
        super().__init__(Backend.GLOO, store, rank, size, options)


class ProcessGroupNCCL(_StoreGroup):
    """A group on the `nccl` backend. The constructor waits for all its ranks.

    Unless the process is in a JAX world already, these ranks become its world.

    Args:
        store: Where the ranks meet: one of rsdist's stores, or of torch's.
        rank: This process's place in the group.
        size: How many ranks it has.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(Backend.NCCL, store, rank, size, None)
