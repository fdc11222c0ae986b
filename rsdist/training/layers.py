"""A loop over fully sharded layers, which gathers each for its turn."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from rsdist.collectives.axes import AxisName, axis_names, mesh_axes, platform, varying_axes
from rsdist.collectives.axis_groups import join
from rsdist.collectives.partial_maps import devices_outside
from rsdist.leaves import is_float, read
from rsdist.training.fsdp import Gathers, casts, gather_leaf, plan_gathers
from rsdist.training.leaves import named_leaves
from rsdist.training.prefetching import Arrays, scan_prefetching

# The primitives through which a weight passes once it is whole.
_GATHERING = {
    *("all_gather", "all_to_all", "bitcast_convert_type", "convert_element_type"),
    *("custom_jvp_call", "squeeze", "stop_gradient"),
}


def scan_layers(
    layer_fn: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    shards: Any,
    specs: Any,
    axis_name: AxisName,
    *,
    dtype: DTypeLike | None = None,
    policy: Callable[..., Any] | None = None,
    keep: Any = None,
) -> tuple[Any, Any]:
    """Inside the map: runs a stack of sharded layers, and gathers each for its turn.

    Values and gradients are those of `lax.scan` over `jax.checkpoint` of
    `layer_fn(carry, unshard(layer, specs, axis_name, dtype=dtype))`. On GPUs, it gathers the next
    layer and scatters the previous one's gradient while this one computes; `jax.jvp` cannot go
    through that loop. Elsewhere it is that `scan`.

    Args:
        layer_fn: `layer_fn(carry, layer)` gives `(carry, y)`. It may use collectives, and close
            over other values.
        carry: A pytree of arrays, which goes into the first layer.
        shards: This rank's shards of all layers, stacked along the first dimension. Leaves that
            are not arrays reach `layer_fn` as they are.
        specs: A pytree prefix of `PartitionSpec`s for the stack, as `shard_map` gets it.
        axis_name: The mapped axis, or a tuple of them. Leaves stay split over other axes.
        dtype: As in `unshard`.
        policy: What the forward pass saves of each layer, as in `jax.checkpoint`. By default that
            is only its input, so each layer is computed twice. Weights are never saved, but
            gathered again.
        keep: As in `unshard`, for the stack.

    Returns:
        The last carry, and each layer's `y`, stacked.

    Raises:
        ValueError: The leaves differ in their number of layers, or `specs` does not fit them or
            splits the layers over `axis_name`.
        TypeError: `dtype` is not a float type, `policy` is not a function, or `layer_fn` changes
            the type of the carry.

    Examples:
        >>> layer = lambda x, w: (x * w.sum(), None)
        >>> step = lambda w: rsdist.scan_layers(layer, 1.0, w, jax.P(None, "i"), "i")[0]
        >>> shards = jnp.array([[[1.0], [2.0]], [[3.0], [4.0]]])  # 2 ranks, 2 layers
        >>> rsdist.simulate(step, "i")(shards).tolist()
        [24.0, 24.0]
    """
    names, leaves = axis_names(axis_name), read(shards, "scan_layers: shards", whole=False)
    arrays, dtypes = leaves.arrays, casts(leaves, dtype, "scan_layers")
    length = _count_layers(arrays.part)
    stacks = [jnp.asarray(leaf) for leaf in arrays.select(arrays.leaves)]
    plans = plan_gathers(shards, specs, keep, names, "scan_layers")
    for (name, _), plan in zip(named_leaves(arrays.part, "shards"), plans, strict=True):
        if over := dict(plan).get(0):
            raise ValueError(
                f"scan_layers: specs splits the first dimension of {name} over {over}, but that "
                "counts the layers. Split another dimension, or keep this leaf whole."
            )

    if not (policy is None or callable(policy)):
        raise TypeError(
            f"scan_layers: policy={policy!r} is not a function. Pass one such as "
            "jax.checkpoint_policies.dots_saveable."
        )
    plans = [[(axis - 1, over) for axis, over in plan] for plan in plans]

    def apply(carry: Any, whole: Arrays) -> tuple[Any, Any]:
        try:
            return layer_fn(carry, arrays.merge(whole))
        except (TypeError, ValueError) as error:
            for (name, x), plan in zip(named_leaves(arrays.part, "shards"), plans, strict=True):
                if keep is None and jnp.ndim(x) > 3 and 0 in dict(plan):  # A stack of matrices.
                    error.add_note(
                        f"scan_layers has gathered all of {name}. If it holds experts, of which "
                        "dispatch gives a rank only its own, pass their specs as keep=."
                    )
                    break
            raise

    def gather(layer: Arrays) -> Arrays:
        each = zip(layer, plans, dtypes, strict=True)
        return [None if x is None else gather_leaf(x, plan, to) for x, plan, to in each]

    def step(carry: Any, layer: Arrays) -> tuple[Any, Any]:
        return apply(carry, gather(layer))

    def saves(primitive: Any, *types: Any, **params: Any) -> Any:
        return policy and primitive.name not in _GATHERING and policy(primitive, *types, **params)

    in_turn = functools.partial(lax.scan, jax.checkpoint(step, policy=policy and saves))
    # On CPUs and under vmap nothing can run beside a collective, and TPUs prefetch by themselves.
    if platform() != "gpu" or not (mesh_axes(names) and any(plans) and length):
        return in_turn(carry, stacks)
    # `scan` checks the carry, and gives Python numbers in it their dtype.
    types = jax.eval_shape(in_turn, carry, stacks)[0]
    carry = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), carry, types)
    together = functools.partial(_gather_together, plans, dtypes)
    return scan_prefetching(apply, together, gather, policy, carry, stacks)


def _count_layers(shards: Any) -> int:
    lengths = {name: jnp.shape(leaf)[:1] for name, leaf in named_leaves(shards, "shards")}
    if len(found := set(lengths.values())) != 1 or () in found:
        examples = {length: name for name, length in reversed(lengths.items())}
        listing = [f"{name} has {n[0] if n else 'no dimension'}" for n, name in examples.items()]
        raise ValueError(
            "scan_layers: the first dimension of each array in shards counts the layers, but "
            f"{', and '.join(listing) or 'there is none'}. Stack the layers' leaves, and close "
            "over what they share."
        )
    return found.pop()[0]


def _gather_together(plans: list[Gathers], dtypes: list[Any], layer: Arrays) -> Arrays:
    """Gathers the floats of a layer as one array, which all of another layer's matmuls can hide.

    Taking the result apart is a copy, but the loop would make one anyway.
    """
    kinds: dict[Any, list[int]] = {}
    for index, (leaf, plan) in enumerate(zip(layer, plans, strict=True)):
        # Flattening a leaf that is sharded over an axis outside the map would gather it there.
        joins = len(plan) == 1 and is_float(leaf) and leaf.size and devices_outside() == 1
        kind = (plan[0][1], leaf.dtype, dtypes[index], varying_axes(leaf)) if joins else index
        kinds.setdefault(kind, []).append(index)
    whole = list(layer)
    for first, *others in kinds.values():
        if not others:
            whole[first] = gather_leaf(layer[first], plans[first], dtypes[first])
            continue
        leaves = [layer[index] for index in (first, *others)]
        flat = jnp.concatenate([leaf.ravel() for leaf in leaves])
        rows = gather_leaf(flat[None], [(0, plans[first][0][1])], dtypes[first])
        parts = lax.split(rows, [leaf.size for leaf in leaves], axis=1)
        for index, leaf, part in zip((first, *others), leaves, parts, strict=True):
            whole[index] = join(part.reshape(len(rows), *leaf.shape), plans[index][0][0])
    return whole
