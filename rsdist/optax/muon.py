"""Optax's Muon for sharded parameters."""

import functools
import math
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonDimensionNumbers, MuonState

from rsdist.optax.owners import Layout, on_whole_matrices
from rsdist.training.leaves import named_leaves
from rsdist.training.partition_specs import checked_dimensions, leaf_specs


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Any = (3.4445, -4.775, 2.0315),
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: ArrayLike = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: ArrayLike | None = None,
    specs: Any,
    mesh: Mesh | AbstractMesh,
) -> optax.GradientTransformationExtraArgs:
    """`optax.contrib.muon` for sharded parameters: one device orthogonalises each matrix.

    Call its `update` outside the map. The other arguments are as in `optax.contrib.muon`. Without
    `muon_weight_dimension_numbers`, a stack of matrices goes to AdamW.

    Args:
        specs: A pytree prefix of `PartitionSpec`s for the gradients. Under `nnx.Optimizer`, they
            have the structure of `nnx.as_pure(nnx.state(model, nnx.Param))`.
        mesh: The mesh that the parameters lie on. For `inject_hyperparams`, it is a static one.

    Returns:
        An optimizer with the updates and the state of Optax's, whatever the mesh.

    Raises:
        ValueError: `update` is called inside a map, or `specs` or the dimension numbers do not fit.

    Examples:
        >>> mesh, w = jax.sharding.Mesh(jax.devices()[:1], ("i",)), jnp.eye(2)
        >>> optimizer = rsdist.optax.muon(0.1, specs=jax.P("i"), mesh=mesh)
        >>> print(optimizer.update(w, optimizer.init(w), w)[0].round(2).diagonal())
        [-0.11 -0.11]
    """
    options = {name: value for name, value in locals().items() if name not in ("specs", "mesh")}
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    adam = optax.adamw(
        adam_rate,
        adam_b1,
        adam_b2,
        eps,
        adam_eps_root,
        mu_dtype,
        adam_weight_decay,
        nesterov=nesterov,
    )
    settings = types.SimpleNamespace(**options)
    scale = jax.jit(functools.partial(_scale_by_muon, settings, mesh), static_argnums=0)

    def update(grads: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                "muon: update was called inside a map, where it sees only shards. Return the "
                "gradients from the map, and call update on them under the same jit."
            )
        layouts = _layouts(grads, muon_weight_dimension_numbers, specs, mesh)
        labels = jax.tree.unflatten(
            jax.tree.structure(grads), ["muon" if x else "adam" for x in layouts]
        )
        first = functools.partial(scale, tuple(filter(None, layouts)))
        matrices = optax.chain(
            optax.GradientTransformation(None, lambda grads, state, _: first(grads, state)),
            optax.identity(),  # Optax scales by shape here, and the state has a slot for that.
            optax.add_decayed_weights(weight_decay, weight_decay_mask),
            optax.scale_by_learning_rate(learning_rate),
        )
        both = optax.partition({"muon": matrices, "adam": adam}, lambda _: labels)
        return both.update(grads, state, params)

    return optax.GradientTransformationExtraArgs(optax.contrib.muon(**options).init, update)


def _layouts(grads: Any, numbers: Any, specs: Any, mesh: Any) -> list[Layout | None]:
    """For each leaf, where its matrices lie; or None if Adam takes it."""
    if numbers is None:
        numbers = jax.tree.map(lambda x: MuonDimensionNumbers() if x.ndim == 2 else None, grads)
    elif callable(numbers):
        numbers = numbers(grads)
    each = jax.tree.broadcast(numbers, grads, lambda x: isinstance(x, MuonDimensionNumbers | None))

    def layout(leaf: tuple[str, jax.Array], spec: PartitionSpec, axes: Any) -> Layout | None:
        if axes is None:
            return None
        name, x = leaf
        rows, columns = (tuple(int(i) % max(x.ndim, 1) for i in np.ravel(side)) for side in axes)
        if x.ndim < 2 or len({*rows, *columns}) < len(rows + columns):
            raise ValueError(
                f"{name} has shape {x.shape}, in which {axes} finds no matrices. Name different "
                "dimensions, or None to leave it to Adam."
            )
        return Layout(tuple(checked_dimensions(name, x.shape, spec, mesh.shape)), rows, columns)

    leaves, given = named_leaves(grads, "muon: grads"), leaf_specs(specs, grads, "muon: specs")
    structure: Any = jax.tree.structure(grads)
    return list(map(layout, leaves, given, structure.flatten_up_to(each)))


def _scale_by_muon(
    options: Any, mesh: Any, layouts: tuple[Layout, ...], grads: Any, state: MuonState
) -> tuple[Any, MuonState]:
    """Optax's `scale_by_muon`, and its scaling by shape."""
    beta, count = options.beta, optax.safe_increment(state.count)
    mu = optax.tree.update_moment(grads, state.mu, beta, 1)
    if options.nesterov:
        ahead = optax.tree.bias_correction(mu, beta, optax.safe_increment(count))
        now = optax.tree.bias_correction(grads, beta, count)
        momentum = optax.tree.update_moment(now, ahead, beta, 1)
    else:
        momentum = optax.tree.bias_correction(mu, beta, count)

    def orthogonalise(coefficients: jax.Array, stack: jax.Array) -> jax.Array:
        without_momentum = optax.contrib.scale_by_muon(
            ns_steps=options.ns_steps,
            beta=0.0,
            eps=options.eps,
            nesterov=False,
            preconditioning=options.preconditioning,
            weight_dimension_numbers=MuonDimensionNumbers(1, 2),
        )
        fresh = MuonState(jnp.int32(0), jnp.zeros_like(stack), coefficients)
        return without_momentum.update(stack, fresh)[0]

    def on_blocks(coefficients: jax.Array, blocks: list[jax.Array]) -> list[jax.Array]:
        # Optax orthogonalises a single matrix as it lies, whatever its dimension numbers.
        lying = [x._replace(rows=(0,), columns=(1,)) if len(x.split) == 2 else x for x in layouts]
        return on_whole_matrices(functools.partial(orthogonalise, coefficients), blocks, lying)

    def scaled(x: jax.Array, y: jax.Array, layout: Layout) -> jax.Array:
        rows, columns = (math.prod(x.shape[i] for i in side) for side in layout[1:])
        y = jnp.sum(x.conj() * y) * y if options.adaptive else y
        if options.consistent_rms is None:
            return math.sqrt(max(1, columns / rows)) * y
        return math.sqrt(max(rows, columns)) * options.consistent_rms * y

    leaves, structure = jax.tree.flatten(momentum)
    specs = [PartitionSpec(*(axes or None for axes in layout.split)) for layout in layouts]
    results = jax.shard_map(
        on_blocks, mesh=mesh, in_specs=(PartitionSpec(), specs), out_specs=specs, check_vma=False
    )(state.ns_coeffs, leaves)
    updates = jax.tree.unflatten(structure, map(scaled, leaves, results, layouts))
    return updates, MuonState(count, optax.tree.cast(mu, options.mu_dtype), state.ns_coeffs)
