"""Each collective on one device, from the stack of the ranks' inputs to that of their results.

`xp` is NumPy to check values, and jax.numpy to check derivatives.
"""

import numpy as np

_NAMES = {"product": "prod"}
_BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def _fold(xp, stack, op):
    if op in _BITWISE:
        return _BITWISE[op].reduce(stack, axis=0)
    keep_dtype = {"dtype": stack.dtype} if op in ("sum", "product") else {}
    return getattr(xp, _NAMES.get(op, op))(stack, axis=0, **keep_dtype)


def _pieces(xp, x, n, axis, tiled):
    return xp.split(x, n, axis) if tiled else list(xp.moveaxis(x, axis, 0))


def _joined(xp, pieces, axis, tiled):
    return (xp.concatenate if tiled else xp.stack)(list(pieces), axis)


def all_reduce(xp, stack, op="sum"):
    return [_fold(xp, stack, op)] * len(stack)


def reduce(xp, stack, root=0, op="sum"):
    return [_fold(xp, stack, op) if r == root else x for r, x in enumerate(stack)]


def reduce_scatter(xp, stack, op="sum", axis=0, tiled=False):
    return _pieces(xp, _fold(xp, stack, op), len(stack), axis, tiled)


def scan(xp, stack, op="sum", exclusive=False, identity=None):
    totals = [_fold(xp, stack[: r + 1], op) for r in range(len(stack))]
    return [xp.full_like(totals[0], identity), *totals[:-1]] if exclusive else totals


def broadcast(xp, stack, root=0):
    return [stack[root]] * len(stack)


def all_gather(xp, stack, axis=0, tiled=False, to=None):
    return [_joined(xp, stack, axis, tiled)] * len(stack)


def all_gather_ragged(xp, stack, lengths):
    kept = [x[:length] for x, length in zip(stack, lengths, strict=True)]
    padding = [xp.zeros_like(x[length:]) for x, length in zip(stack, lengths, strict=True)]
    return [xp.concatenate(kept + padding)] * len(stack)


def gather(xp, stack, root=0, axis=0, tiled=False):
    whole = _joined(xp, stack, axis, tiled)
    return [whole if r == root else xp.zeros_like(whole) for r in range(len(stack))]


def scatter(xp, stack, root=0, axis=0, tiled=False):
    return _pieces(xp, stack[root], len(stack), axis, tiled)


def all_to_all(xp, stack, split_axis=0, concat_axis=0, tiled=False):
    sent = [_pieces(xp, x, len(stack), split_axis, tiled) for x in stack]
    return [_joined(xp, received, concat_axis, tiled) for received in zip(*sent, strict=True)]


def all_to_all_ragged(xp, stack, counts, capacity):
    sent = [xp.split(x, np.cumsum(own))[:-1] for x, own in zip(stack, counts, strict=True)]
    zeros = xp.zeros((capacity, *stack.shape[2:]), stack.dtype)
    return [xp.concatenate([*runs, zeros])[:capacity] for runs in zip(*sent, strict=True)]


def halo_exchange(xp, stack, width=1, axis=0, wrap=True):
    rows = stack[0].shape[axis]
    threes = zip(shift(xp, stack, 1, wrap), stack, shift(xp, stack, -1, wrap), strict=True)
    kept = np.arange(rows - width, 2 * rows + width)
    return [xp.take(xp.concatenate(three, axis), kept, axis) for three in threes]


def permute(xp, stack, pairs):
    sources = {destination: source for source, destination in pairs}
    return [stack[sources[r]] if r in sources else xp.zeros_like(x) for r, x in enumerate(stack)]


def shift(xp, stack, offset=1, wrap=True):
    n = len(stack)
    return [
        stack[(r - offset) % n] if wrap or 0 <= r - offset < n else xp.zeros_like(x)
        for r, x in enumerate(stack)
    ]


def barrier(xp, stack):
    return list(stack)
