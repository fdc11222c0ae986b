"""Decides what each leaf of a user's tree is. Whatever takes such a tree asks here.

Flax, Equinox and torch are looked up and never imported: a program that holds one of their objects
has loaded them.
"""

import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MASKED = "a masked array, whose mask would be dropped. Pass `x.filled(0)` and `x.mask` apart"
OWN_VARIABLES = "RngState", "Cache", "Intermediate", "Perturbation"
on_merge = contextvars.ContextVar[Callable[[Any], None]]("on_merge", default=lambda tree: None)
"""Is shown each tree that `Split.merge` makes. Its NNX variables are copies."""
_CODE = type | types.ModuleType | types.FunctionType | types.MethodType | functools.partial


class Kind(enum.Enum):
    PARAMETER = "a float array, or a Python float outside an Equinox module"
    BUFFER = 'in an NNX module and no Param, in an equinox.nn.State, or under "batch_stats"'
    MAXIMUM = "the largest value that an fp8 layer has seen, which travels as a gradient"
    INTEGERS = "any other array of integers or bools"
    INDICES = "where the values of a sparse array lie"
    OWN = "a random key, or NNX's random state, caches, intermediates and perturbations"
    NUMBER = "a Python number that is no parameter, and that jit would make an array"
    SETTING = "a function, a text, or anything else that holds no array"
    UNKNOWN = "what JAX cannot take, or an object that hides arrays from it"


@dataclasses.dataclass(frozen=True)
class Split:
    """A tree, some of whose leaves are chosen."""

    leaves: list[Any]
    structure: Any
    chosen: list[bool]

    @property
    def part(self) -> Any:
        """The tree with None for the leaves that are not chosen."""
        pairs = zip(self.leaves, self.chosen, strict=True)
        return self.structure.unflatten(leaf if chosen else None for leaf, chosen in pairs)

    @property
    def rest(self) -> "Split":
        """This split without the chosen leaves. It can `merge`, and keeps no tracer alive."""
        pairs = zip(self.leaves, self.chosen, strict=True)
        return dataclasses.replace(self, leaves=[None if chosen else x for x, chosen in pairs])

    def select(self, values: Iterable[Any]) -> list[Any]:
        """Of one value for each leaf, those of the chosen leaves."""
        return list(itertools.compress(values, self.chosen))

    def merge(self, part: Any) -> Any:
        """The tree with the leaves of `part` in place of the chosen ones."""
        new, pairs = iter(jax.tree.leaves(part)), zip(self.leaves, self.chosen, strict=True)
        tree = self.structure.unflatten([next(new) if chosen else old for old, chosen in pairs])
        on_merge.get()(tree)
        return tree


class Leaves:
    """A tree's leaves, with the kind and the path of each.

    Attributes:
        variables: Each NNX variable with its path. One that is shared is there twice.
    """

    def __init__(self, tree: Any) -> None:
        self.structure: Any
        self.values, self.structure = jax.tree.flatten(tree)
        self.variables: list[tuple[tuple[Any, ...], Any]] = []
        found = list(self._walk(tree, (), Kind.PARAMETER, None))
        self.paths, self.kinds = [path for path, _ in found], [kind for _, kind in found]

    @property
    def arrays(self) -> Split:
        """The arrays, keys and numbers."""
        return self.of(*set(Kind) - {Kind.SETTING, Kind.UNKNOWN})

    @property
    def floats(self) -> Split:
        """What has a gradient: float arrays, and Python floats outside Equinox's modules."""
        floats = self.of(Kind.PARAMETER, Kind.BUFFER, Kind.MAXIMUM, Kind.OWN)
        pairs = zip(floats.chosen, self.values, strict=True)
        tensor = loaded("torch", "Tensor")
        values = [np.asarray(x) if isinstance(x, tensor) else x for x in self.values]
        return Split(values, self.structure, [may and is_float(x) for may, x in pairs])

    @property
    def maxima(self) -> list[bool]:
        return self.of(Kind.MAXIMUM).chosen

    def of(self, *kinds: Kind) -> Split:
        return Split(self.values, self.structure, [kind in kinds for kind in self.kinds])

    def names(self, root: str) -> list[str]:
        return [root + jax.tree_util.keystr(path) for path in self.paths]

    def map_arrays(self, function: Callable[[Any, str], Any], root: str) -> Any:
        """The tree with `function(leaf, name)` for each array. Shared variables stay shared."""
        arrays = self.arrays
        tree = arrays.merge([*map(function, *map(arrays.select, (self.values, self.names(root))))])
        if len({id(each) for _, each in self.variables}) == len(self.variables):
            return tree
        olds, first = (each for _, each in self.variables), dict[int, Any]()
        is_variable = lambda node: isinstance(node, loaded("flax.nnx", "Variable"))  # noqa: E731
        tie = lambda new: first.setdefault(id(next(olds)), new) if is_variable(new) else new  # noqa: E731
        return jax.tree.map(tie, tree, is_leaf=is_variable)

    def refuse_ties(self, root: str) -> None:
        param, first = loaded("flax.nnx", "Param"), dict[int, Any]()
        for path, variable in self.variables:
            if isinstance(variable, param) and first.setdefault(id(variable), path) != path:
                one, other = map(jax.tree_util.keystr, (first[id(variable)], path))
                raise ValueError(
                    f"{root}{one} and {root.rpartition(' ')[2]}{other} are one nnx.Param, and "
                    "would become two, each with a part of its gradient. Keep it under one "
                    "attribute, or pass nnx.state(model) and call nnx.merge where it is used."
                )

    def refuse_sparse(self, root: str) -> None:
        if Kind.INDICES in self.kinds:
            raise TypeError(
                f"{self.names(root)[self.kinds.index(Kind.INDICES)]} holds the indices of a sparse "
                "array, which cannot be added, cut or joined like values. Pass `x.todense()`."
            )

    def _walk(self, tree: Any, path: tuple[Any, ...], role: Kind, number: Kind | None) -> Any:
        """`role` is the kind of a float array here, and `number` that of a Python number."""
        variable, module = loaded("flax.nnx", "Variable"), loaded("equinox", "Module")
        sparse, nnx = loaded("jax.experimental.sparse", "JAXSparse"), loaded("flax.nnx", "Module")
        states = loaded("equinox.nn", "State", "StateIndex")
        if isinstance(tree, variable):
            self.variables.append((path, tree))
            role = Kind.OWN if isinstance(tree, loaded("flax.nnx", *OWN_VARIABLES)) else Kind.BUFFER
            role = Kind.PARAMETER if isinstance(tree, loaded("flax.nnx", "Param")) else role
        elif isinstance(tree, nnx + states):
            role = Kind.BUFFER
        elif isinstance(tree, module) and number is None:
            # With a function or a flag in it, a module needs Equinox's filtered transforms, which
            # leave Python numbers alone. Any other may go through jit, which makes arrays of them.
            plain = (type(x) is not bool and _is_numeric(x) for x in jax.tree.leaves(tree))
            number = Kind.NUMBER if all(plain) else Kind.SETTING
        boxes = variable + module + sparse + nnx + states
        is_box = lambda node: isinstance(node, boxes) and node is not tree  # noqa: E731
        for steps, node in jax.tree.leaves_with_path(tree, is_box):
            keys = [getattr(step, "key", None) for step in path + steps]
            here = Kind.BUFFER if "batch_stats" in keys else role
            here = Kind.MAXIMUM if "_overwrite_with_gradient" in keys else here
            if is_box(node):
                yield from self._walk(node, path + steps, here, number)
            elif isinstance(tree, sparse) and node is not tree.data:
                yield path + steps, Kind.INDICES
            else:
                yield path + steps, _kind(node, here, number)


def read(tree: Any, root: str, *, whole: bool = True, tied: bool = False) -> Leaves:
    """The leaves of an argument, once those that would give a wrong result are refused.

    Args:
        tree: The argument.
        root: The function and the argument's name, as in "replicate: tree".
        whole: False where leaves are added, cut or joined, which a sparse array does not survive.
        tied: Whether the caller keeps an `nnx.Param` in two places as one.
    """
    leaves = Leaves(tree)
    if Kind.UNKNOWN in leaves.kinds:
        index = leaves.kinds.index(Kind.UNKNOWN)
        refuse_unknown(leaves.values[index], leaves.names(root)[index])
    if not tied:
        leaves.refuse_ties(root)
    if not whole:
        leaves.refuse_sparse(root)
    return leaves


@functools.lru_cache(256)
def outline(structure: Any) -> Leaves:
    """What the leaves of such a tree would be, were all of them float arrays."""
    return Leaves(structure.unflatten([np.zeros(()) for _ in range(structure.num_leaves)]))


def may_be_tied(values: list[Any]) -> bool:
    """A quick look for callers that read only an `outline`: a shared variable repeats its value."""
    return len(set(map(id, values))) < len(values)


def is_float(leaf: Any) -> bool:
    if isinstance(leaf, loaded("torch", "Tensor")):
        return leaf.is_floating_point() or leaf.is_complex()
    if hasattr(leaf, "dtype"):
        return jax.dtypes.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def refuse_unknown(leaf: Any, name: str) -> None:
    if problem := _problem(leaf):
        raise TypeError(f"{name} is {problem}.")


def refuse_overflow(leaf: Any, name: str) -> None:
    """Refuses an integer that would wrap around in the array that JAX makes of it."""
    if isinstance(leaf, int | np.integer) and not isinstance(leaf, bool):
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", int)))
        if not limits.min <= leaf <= limits.max:
            raise OverflowError(
                f"{name} is {leaf}, which does not fit JAX's {limits.dtype}. Keep it outside the "
                "tree, make it a float, or turn on jax_enable_x64."
            )


def loaded(module: str, *names: str) -> Any:
    """Those classes of a library, or none if the program has not imported it."""
    found = sys.modules.get(module)
    return tuple(getattr(found, name) for name in names if hasattr(found, name)) if found else ()


def _kind(leaf: Any, role: Kind, number: Kind | None) -> Kind:
    if not _is_array(leaf):
        if isinstance(leaf, int | float | complex):
            return number or (role if is_float(leaf) else Kind.NUMBER)
        return Kind.UNKNOWN if _problem(leaf) else Kind.SETTING
    if not isinstance(leaf, jax.Array) and _problem(leaf):
        return Kind.UNKNOWN
    if is_float(leaf):
        return role
    dtype: Any = getattr(leaf, "dtype", None)
    # A key of `jax.random.PRNGKey` is known only by its dtype and shape.
    is_raw_key = isinstance(dtype, np.dtype) and dtype == np.uint32 and leaf.shape[-1:] == (2,)
    if is_raw_key or (isinstance(leaf, jax.Array) and jnp.issubdtype(dtype, jax.dtypes.prng_key)):
        return Kind.OWN
    return role if role in (Kind.BUFFER, Kind.OWN) else Kind.INTEGERS


def _problem(leaf: Any) -> str | None:
    if isinstance(leaf, np.ma.MaskedArray):
        return MASKED
    if isinstance(leaf, jax.Ref):
        return "a mutable jax.Ref. Pass its value, `ref[...]`"
    if isinstance(leaf, loaded("torch", "Tensor")):
        try:
            np.asarray(leaf)
        except (TypeError, RuntimeError):
            return "a tensor that NumPy cannot read. Pass `x.detach().to_dense().float().cpu()`"
    if not _is_array(leaf) and any(_hidden_arrays(leaf)):
        return (
            f"a {type(leaf).__name__} that holds arrays, but is no pytree, so JAX cannot reach "
            "them. Pass the arrays themselves, or register its class, as with "
            "jax.tree_util.register_dataclass"
        )
    return None


def _hidden_arrays(leaf: Any) -> Iterator[bool]:
    """Functions may close over constants, and settings such as a mesh hold NumPy's integers."""
    waiting, seen = [leaf], set()
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, _CODE | np.generic):
            continue
        seen.add(id(value))
        if _is_array(value):
            yield isinstance(value, jax.Array) or is_float(value)
        elif not (callable(value) and hasattr(value, "__wrapped__")):
            waiting += gc.get_referents(value)


def _is_numeric(leaf: Any) -> bool:
    return _is_array(leaf) or isinstance(leaf, int | float | complex)


def _is_array(leaf: Any) -> bool:
    if hasattr(type(leaf), "__array__") or hasattr(type(leaf), "__jax_array__"):
        return True
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
