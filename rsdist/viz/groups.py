"""Reads XLA's notations for the ranks that act together, and names the mesh axes they lie along."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jax.sharding import Mesh

Groups: TypeAlias = list[list[int]]

_AXIS = r"('[^']*'|\w+)"
_MESH = re.compile(r"replica_groups=\w*mesh\[((?:'[^']*'|[^\]])*)\]([^{]*)\{((?:'[^']*'|[^}])*)\}")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


def stated_groups(attributes: str) -> Groups:
    """The `replica_groups` of an instruction. None at all stands for one group of everyone."""
    if listed := re.search(r"replica_groups=\{(\{[\d,{}]*\})\}", attributes):
        return _lists(listed[1])
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=" + _IOTA, attributes):
        return _iota(iota[2], iota[3]).reshape(-1, int(iota[1])).tolist()
    if mesh := _MESH.search(attributes):
        return _along_axes(*mesh.groups())
    if unknown := re.search(r"replica_groups=(?!\{\})\S+", attributes):
        raise ValueError(f"explain does not know this compiler's notation {unknown[0]}")
    return []


def linked_groups(pairs: str) -> Groups:
    """The chains and rings of (source, target) pairs."""
    linked: dict[int, frozenset[int]] = {}
    for pair in _lists(pairs):
        ranks = frozenset(pair).union(*(linked.get(rank, ()) for rank in pair))
        linked.update(dict.fromkeys(ranks, ranks))
    return [sorted(ranks) for ranks in dict.fromkeys(linked.values())]


def axes_of(groups: Groups, meshes: Sequence[Mesh], *, by_device_id: bool) -> tuple[str, ...]:
    """The axes along which the members of a group differ, in the mesh that fits most closely."""
    found = []
    for mesh in meshes:
        ranks = mesh.device_ids.ravel().tolist() if by_device_id else range(mesh.size)
        places = dict(zip(ranks, np.ndindex(*mesh.axis_sizes), strict=True))
        if places.keys() >= set(itertools.chain(*groups)):
            spans = [np.ptp([places[rank] for rank in group], axis=0) for group in groups]
            names = list(itertools.compress(mesh.axis_names, np.atleast_1d(np.any(spans, axis=0))))
            found.append((math.prod(mesh.shape[name] for name in names), tuple(map(str, names))))
    return min(found, key=lambda each: each[0], default=(0, ()))[1]


def numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _lists(text: str) -> Groups:
    return [numbers(members) for members in re.findall(r"\{(.*?)\}", text)]


def _iota(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(math.prod(numbers(shape))).reshape(numbers(shape))
    return ids.transpose(numbers(order)) if order else ids


def _along_axes(axes: str, devices: str, chosen: str) -> Groups:
    sizes = {name: int(size) for name, size in re.findall(_AXIS + r"=(\d+)", axes)}
    count = math.prod(sizes.values())
    iota = re.search(_IOTA, devices)
    ids = _iota(*iota.groups()).ravel().tolist() if iota else numbers(devices) or range(count)
    # With its places along the chosen axes set to zero, an index is that of its group.
    places = dict(zip(sizes, np.indices([*sizes.values()]), strict=True))
    # 'x':(2)4 is the part of axis x that has size 4 and follows a part of size 2.
    for name, before, size in re.findall(_AXIS + r"(?::\((\d+)\)(\d+))?", chosen):
        length = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * length)
        places[name] -= places[name] // stride % length * stride
    groups: dict[int, list[int]] = {}
    firsts = np.ravel_multi_index([*places.values()], [*sizes.values()]).ravel().tolist()
    for first, device in zip(firsts, ids, strict=True):
        groups.setdefault(first, []).append(device)
    return list(groups.values())
