"""Where a model's JAX arrays, and its batches, lie among this process's devices."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


class Placement:
    """The model is whole on each device, and the compiler divides the work by the batch.

    So a result never depends on the devices. With no `device_ids`, arrays stay where they are.
    """

    def __init__(self, device_ids: list[Any] | None, output_device: Any) -> None:
        devices = [_local_device(given, "device_ids") for given in device_ids or ()]
        self._given = device_ids, output_device
        if len(set(devices)) < len(devices):
            raise ValueError(f"device_ids is {device_ids}, which names a device twice.")
        self._output = (
            None if output_device is None else _local_device(output_device, "output_device")
        )
        self._count = len(devices)
        self.whole: Any = devices[0] if devices else None
        self.by_rows: Any = None
        if len(devices) > 1:
            mesh = Mesh(np.array(devices), ("batch",))
            self.whole = NamedSharding(mesh, PartitionSpec())
            self.by_rows = NamedSharding(mesh, PartitionSpec("batch"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, self._given

    def model(self, tree: Any) -> Any:
        return _put(tree, self.whole)

    def output(self, tree: Any) -> Any:
        return _put(tree, self._output)

    def batch(self, arrays: list[Any]) -> list[Any]:
        """Splits the arrays that are as long as the first, if that divides among the devices."""
        rows = batch_length(arrays)
        divides = self.by_rows is not None and rows and rows % self._count == 0
        return [
            jax.device_put(x, self.by_rows if divides and x.shape[:1] == (rows,) else self.whole)
            for x in arrays
        ]


def map_arrays(
    change: Callable[[list[Any]], list[Any]],
    tree: Any,
    chosen: Callable[[Any], bool],
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Passes the chosen leaves through `change`, all in one call."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    changed = iter(change([leaf for leaf in leaves if chosen(leaf)]))
    return jax.tree.unflatten(
        structure, [next(changed) if chosen(leaf) else leaf for leaf in leaves]
    )


def batch_length(arrays: list[Any]) -> int | None:
    return next((array.shape[0] for array in arrays if array.ndim), None)


def _put(tree: Any, place: Any) -> Any:
    if place is None:
        return tree
    return jax.tree.map(lambda x: jax.device_put(x, place) if isinstance(x, jax.Array) else x, tree)


def _local_device(given: Any, argument: str) -> Any:
    local = jax.local_devices()
    if isinstance(given, numbers.Integral) and 0 <= int(given) < len(local):
        return local[int(given)]
    if isinstance(given, jax.Device) and given.process_index == jax.process_index():
        return given
    raise ValueError(
        f"{argument} has {given!r}, and this process has {len(local)} JAX device(s). Pass an item "
        f"of jax.local_devices(), or its index: 0 to {len(local) - 1}, whatever the rank."
    )
