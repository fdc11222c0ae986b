"""Where a rank stands among the others, and waiting for them."""

import collections

import jax
import jax.numpy as jnp
from jax import lax

from rsdist.collectives import algorithms
from rsdist.collectives.arguments import Groups, flatten
from rsdist.collectives.arithmetic import Arithmetic
from rsdist.collectives.axes import AxisName, PyTree, varying_axes
from rsdist.collectives.axis_groups import AxisGroup, find_axis_group, zero_unless
from rsdist.collectives.bits import is_key, move, to_bits
from rsdist.collectives.ops import ReduceOp
from rsdist.other_names import explaining_calls


@explaining_calls
def rank(axis_name: AxisName, *, groups: Groups = None) -> jax.Array:
    """The caller's rank.

    Args:
        axis_name: The name of a mapped axis, or a tuple of names, the last varying fastest.
        groups: A partition of the axis into equal parts. The rank is then the caller's place in
            the list of its group.

    Returns:
        A traced int32 scalar.

    Raises:
        ValueError: `axis_name` is not bound, or `groups` is no partition into equal parts.

    Examples:
        >>> step = lambda x: rsdist.rank("i") + x
        >>> rsdist.simulate(step, "i")(jnp.array([10, 10, 10])).tolist()
        [10, 11, 12]
    """
    return find_axis_group(axis_name, groups).rank()


@explaining_calls
def size(axis_name: AxisName, *, groups: Groups = None) -> int:
    """The number of ranks, or with `groups` of those in one part.

    The arguments, and their errors, are as in `rank`.

    Returns:
        A Python int, which can be used in shapes.

    Examples:
        >>> step = lambda x: rsdist.size("i") * x
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2, 3])).tolist()
        [3, 6, 9]
    """
    return find_axis_group(axis_name, groups).size


@explaining_calls
def barrier(x: PyTree, axis_name: AxisName, *, groups: Groups = None) -> PyTree:
    """Returns `x` once every rank has computed its own.

    A compiled program orders work only by its data, so only what uses the result waits, and a
    tree without elements waits for nothing.

    The arguments, and their errors, are as in `all_reduce`.

    Returns:
        `x`, bit for bit.

    Examples:
        >>> step = lambda x: rsdist.barrier(x, "i")
        >>> rsdist.simulate(step, "i")(jnp.array([1, 2])).tolist()
        [1, 2]
    """
    group = find_axis_group(axis_name, groups)
    leaves, structure = flatten("barrier", x)
    arrays = [leaf.array for leaf in leaves]
    # Leaves that vary over other axes wait apart, so that none takes on the type of another.
    kinds = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        if array.size:
            kinds[varying_axes(array).difference(group.names)].append(index)
    for indices in kinds.values():
        arrived = _all_arrived(group, [arrays[index] for index in indices])
        for index in indices:
            arrays[index] = move(group, lambda x, go: zero_unless(go, x), arrays[index], arrived)
    return structure.unflatten(arrays)


def _all_arrived(group: AxisGroup, arrays: list[jax.Array]) -> jax.Array:
    """True, but in a way that the compiler cannot know without a bit from every rank's arrays."""
    data = [jax.random.key_data(x) if is_key(x) else lax.stop_gradient(x) for x in arrays]
    # Without this the compiler could compute each first element ahead of the rest.
    data = lax.optimization_barrier(data)
    bit = jnp.stack([_first_bit(x) for x in data]).max()
    return algorithms.all_reduce(group, Arithmetic.of(ReduceOp.MAX, bit.dtype), bit) <= 1


def _first_bit(x: jax.Array) -> jax.Array:
    first = x.ravel()[:1]
    return (first if x.dtype == jnp.bool_ else to_bits(first)).ravel()[0].astype(jnp.int32) & 1
