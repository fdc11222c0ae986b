"""A step on one mesh, as a function from arrays to named arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rsdist import leaves
from rsdist._jax_private import without_caching
from rsdist.collectives.bits import is_key
from rsdist.planning.check.nodes import unroll
from rsdist.planning.check.sites import equations
from rsdist.planning.check.tracing import Scope, Value, shake, traced_shake

# Each leaf's name, and its copies.
Results: TypeAlias = dict[str, list[np.ndarray]]
# Most of a check's time would go into machine code that runs a few times.
_QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
_QUICK |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
quick_jit = functools.partial(jax.jit, compiler_options=_QUICK)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def refuse_large(what: str, arrays: Sequence[Any]) -> None:
    if (size := sum(x.size * x.dtype.itemsize for x in arrays if hasattr(x, "size"))) > 2**30:
        raise ValueError(
            f"check: {what} would take {size / 2**30:,.1f} GiB on one device, and the limit is 1. "
            "Shrink the model and the batch: small ones show the same faults."
        )


def on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise TypeError("check runs the step, so it needs arrays with values, such as random ones.")
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


class Run:
    """`jaxpr` is None if the step cannot be traced. Then only its arguments can be shaken."""

    def __init__(
        self, build: Callable[[Mesh], Any], mesh: Mesh, args: tuple[Any, ...], jit: Any = jax.jit
    ) -> None:
        self.build, self.mesh, self.args, self.names = build, mesh, args, list[str]()
        self._leaves = leaves.read(args, "check: args", tied=True)
        self.arrays, self.jaxpr = [*filter(is_array, self._leaves.values)], None
        self._shardings, self.is_parallel = [_sharding(x, mesh) for x in self.arrays], False
        self._step, self._shaken = self._flat, quick_jit(functools.partial(self._traced, None))
        with self._placed(self.arrays) as arrays:
            self._given = build(mesh)
            # What is wrong with the step itself is raised again when it is called.
            with contextlib.suppress(Exception):
                self.jaxpr, self._step = (step := jit(self._step)).trace(*arrays).jaxpr, step
        for eqn in equations(self.jaxpr) if self.jaxpr else ():
            refuse_large(f"one {eqn.primitive} of the step", [var.aval for var in eqn.outvars])
        self.results = self(self.arrays)

    def __call__(self, arrays: Sequence[Any], seed: np.uint32 | None = None) -> Results:
        with self._placed(arrays) as placed:
            results = self._step(*placed) if seed is None else self._shaken(seed, *placed)[0]
            self.is_parallel |= any(len(x.devices()) > 1 for x in results if hasattr(x, "devices"))
            return {name: _copies(x) for name, x in zip(self.names, results, strict=True)}

    def shaken(self, sample: int, sums: bool) -> Results:
        """With other rounding in its arguments, and in its `sums`, which compiles it again."""
        if sums and self.jaxpr:
            try:
                return self(self.arrays, _seed(sample))
            except Exception:  # Some primitives cannot be bound again.
                self.jaxpr = None
        with np.errstate(all="ignore"):
            return self([x if is_key(x) else shake(_narrow(x), _seed(sample)) for x in self.arrays])

    def nodes(self, samples: int = 0) -> Any:
        watched: dict[int, Value] = {}
        record = quick_jit(lambda *inputs: self._traced(watched, *inputs)[1])
        seeds = [np.uint32(0), *map(_seed, range(1, samples + 1))] if samples else [None]
        with self._placed(self.arrays) as arrays:
            refuse_large("its values", jax.tree.leaves(record.eval_shape(seeds[0], *arrays)))
            runs = [jax.tree.map(_taken, record(seed, *arrays)) for seed in seeds]
        return unroll(watched, runs, dict(zip(self.names, self._values, strict=True)))

    def _traced(self, watched: Any, seed: Any, *arrays: Any) -> Any:
        inputs = [
            Value(x if seed is None else traced_shake(x, seed), [], "argument") for x in arrays
        ]
        self._values, records = Scope(self.build, seed, watched).run(self.jaxpr, inputs)
        return [value.array for value in self._values], records

    def _flat(self, *arrays: Any) -> list[Any]:
        new, given = iter(arrays), set(map(id, arrays))
        args = self._leaves.map_arrays(lambda x, _: next(new) if is_array(x) else x, "args")
        named = _by_name(self._given(*args), "result")
        # NNX's steps change their arguments.
        changed = _by_name(args, "args").items()
        named |= {name: x for name, x in changed if is_array(x) and id(x) not in given}
        self.names = list(named)
        return list(named.values())

    @contextlib.contextmanager
    def _placed(self, arrays: Sequence[Any]) -> Iterator[list[Any]]:
        """Gives copies, which the step may donate, and which no other mesh holds."""
        # A mesh that the caller has set would not fit a step that is built for another.
        ambient = None if jax.sharding.get_abstract_mesh().empty else self.mesh
        with jax.set_mesh(None):
            hosts = [*map(on_host, arrays)]
        with jax.set_mesh(ambient), jax.default_device(self.mesh.devices.flat[0]):
            copies = jax.device_put([x.copy() for x in hosts], self._shardings)
            wrap, pairs = jax.random.wrap_key_data, zip(arrays, copies, strict=True)
            # Read back from the cache, JAX 0.10 may run two collectives at once, and crash.
            caching = without_caching if self.mesh.size > 1 else contextlib.nullcontext
            with jax.default_matmul_precision("float32"), caching():
                yield [wrap(y, impl=jax.random.key_impl(x)) if is_key(x) else y for x, y in pairs]


def _sharding(x: Any, mesh: Mesh) -> NamedSharding | None:
    own = getattr(x, "sharding", None)
    fits = isinstance(own, NamedSharding) and own.mesh.axis_names == mesh.axis_names
    return NamedSharding(mesh, x.sharding.spec) if fits else None


def _narrow(x: Any) -> np.ndarray:
    """In the type that JAX gives it, whose last bit is the one that counts."""
    return np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))


def _seed(sample: int) -> np.uint32:
    return np.random.default_rng(sample).integers(2**32, dtype=np.uint32) | np.uint32(1)


def _taken(x: jax.Array) -> np.ndarray:
    """Frees the devices' memory at once, so that not all values are held twice."""
    copy = np.array(x)
    x.delete()
    return copy


def _by_name(tree: Any, root: str) -> dict[str, Any]:
    found = leaves.read(tree, f"check: {root}", tied=True)
    return dict(found.arrays.select(zip(found.names(root), found.values, strict=True)))


def _copies(x: Any) -> list[np.ndarray]:
    """The whole array once from each replica, less those that equal another."""
    if not isinstance(x, jax.Array):
        return [np.asarray(x)]
    copies: dict[int, np.ndarray] = {}
    for shard in x.addressable_shards:
        block = on_host(shard.data)
        empty = np.empty(x.shape + block.shape[x.ndim :], block.dtype)
        copies.setdefault(shard.replica_id, empty)[shard.index] = block
    return [*{copy.tobytes(): copy for copy in copies.values()}.values()]
