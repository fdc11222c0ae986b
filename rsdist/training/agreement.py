"""Notices processes that place different values where they must place the same.

Nobody waits. Each process leaves a few sums in JAX's key-value store, and reads those that are
there already, so of two that differ the later one raises.
"""

import collections
import hashlib
import json
import weakref
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rsdist import _jax_private
from rsdist.collectives.bits import is_key
from rsdist.leaves import Kind, Leaves, is_float

# For each of JAX's backends, and so for each world: how often a tree of some form was placed.
_placed = weakref.WeakKeyDictionary[Any, collections.Counter[str]]()


def refuse_differences(tree: Any, root: str, mesh: Mesh | None) -> Any:
    """Returns `tree`, which is on `mesh`, or is replicated for `pmap`.

    All processes of a mesh place alike, so their calls are paired: the first, second, fourth and so
    on. For `pmap`, a process may place more than others, so only first calls are, by parameters.
    """
    store, _, rank, size = _jax_private.joined_world()
    if size == 1 or store is None or (mesh is not None and not mesh.is_multi_process):
        return tree
    leaves = Leaves(tree)
    chosen = leaves.of(Kind.PARAMETER) if mesh is None else leaves.arrays
    named = chosen.select(zip(leaves.names(root), leaves.values, strict=True))
    arrays = {name: x for name, x in named if not isinstance(x, jax.ShapeDtypeStruct)}
    arrays = {name: x for name, x in arrays.items() if mesh is not None or x.ndim > 1}
    ids = mesh and mesh.device_ids.tolist()
    form = _digest(repr([ids, *((name, x.shape[1:], str(x.dtype)) for name, x in arrays.items())]))
    counts = _placed.setdefault(jax.local_devices()[0].client, collections.Counter())
    counts[form] += 1
    if not arrays or (counts[form] > 1 if mesh is None else counts[form].bit_count() > 1):
        return tree
    mine = {key: sums for name, x in arrays.items() for key, sums in _shared(name, x, mesh).items()}
    folder, text = f"rsdist/placed/{form}/{counts[form]}/", json.dumps(mine)

    def post_and_read(client: Any) -> list[tuple[str, str]]:
        client.key_value_set(folder + _digest(text), f"{rank} {text}", allow_overwrite=True)
        return client.key_value_dir_get(folder)

    for _, entry in _jax_private.ask_coordinator(post_and_read):
        other, _, text = entry.partition(" ")
        for key, (slack, *theirs) in json.loads(text).items():
            if key in mine and not np.allclose(mine[key][1:], theirs, 0, slack, equal_nan=True):
                raise ValueError(
                    f"{key.partition(chr(10))[0]} differs between processes {other} and {rank}. "
                    "Each must pass the same values: use one seed, or broadcast rank 0's. To "
                    "shard_batch each passes equally many rows, and the same ones where processes "
                    "hold one part. For a process's own values, give replicate its devices=."
                )
    return tree


def _shared(name: str, array: Any, mesh: Mesh | None) -> dict[str, list[float]]:
    """For each piece that another process holds too: how far sums may be apart, and the sums."""
    if mesh is None:
        return {name: _sums(array.addressable_data(0))}
    places = array.sharding.devices_indices_map(array.shape).items()
    theirs = {str(at) for device, at in places if device.process_index != jax.process_index()}
    own = {str(piece.index): piece.data for piece in array.addressable_shards}
    sums = {f"{name}\n{at}": _sums(piece) for at, piece in own.items() if at in theirs}
    return {name: [0, *array.shape[:1]], **sums}


def _sums(piece: jax.Array) -> list[float]:
    with jax.transfer_guard("allow"), jax.set_mesh(None), np.errstate(all="ignore"):
        flat = np.asarray(jax.random.key_data(piece) if is_key(piece) else piece).real.ravel()
        rounding = max(1e-4, float(jax.numpy.finfo(flat.dtype).eps)) if is_float(flat) else 0
        blocks = [block.astype(float) for block in np.array_split(flat[: 1 << 20], 8)]
        norm = float(np.nan_to_num(np.sqrt(sum(block @ block for block in blocks)), posinf=0))
        return [rounding * norm, *(float(block.sum()) for block in blocks)]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
