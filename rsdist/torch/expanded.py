"""Outputs whose elements share memory, such as the gradient that `sum().backward()` hands down.

The engine returns a new tensor for these, and torch's callers look only at the one they passed.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree


def among(tensors: list[torch.Tensor]) -> bool:
    return any(not tensor.is_contiguous() and _shared_dims(tensor) for tensor in tensors)


def write(outputs: list[torch.Tensor], returned: Any) -> None:
    """Copies what an operation returned to those of its outputs that it could not write."""
    for output, result in zip(outputs, pytree.tree_leaves(returned), strict=False):
        if result is None or result is output:
            continue
        target, first = output.detach(), result
        for dim in _shared_dims(output):
            target, first = target.narrow(dim, 0, 1), first.narrow(dim, 0, 1)
        if not bool(((first == result) | (first.isnan() & result.isnan())).all()):
            raise ValueError(
                "The output is an expanded tensor, whose elements share memory, and the result's "
                "elements differ. Pass `tensor.contiguous()`, and use that afterwards."
            )
        with torch.inference_mode(output.is_inference()):
            target.copy_(first)


def _shared_dims(tensor: torch.Tensor) -> list[int]:
    return [
        dim for dim, stride in enumerate(tensor.stride()) if not stride and tensor.size(dim) > 1
    ]
