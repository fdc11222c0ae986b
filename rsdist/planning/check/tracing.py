"""Runs a step's jaxpr with other rounding, and records what passes from one site to another."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.dtypes import float0
from jax.extend.core import Literal, jaxprs_in_params

from rsdist.collectives.bits import is_key
from rsdist.planning.check.sites import Site, equations, site_of

SUMS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "reduce_sum", "cumsum", "fft"}
SUMS |= {"scatter-add"}
SENDS = {"ppermute", "all_to_all", "all_gather", "all_gather_invariant"}
READS = {"gather", "dynamic_slice"}
COLLECTIVES = {"psum", *SENDS}
_CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
_EFFECTS = {"pure_callback", "io_callback", "swap", "addupdate"}
_TURNS = 32  # of a `while_loop`. Later ones run unseen.
_order = itertools.count(1)


def shake(x: Any, seed: Any) -> Any:
    """Moves floats by about their last bit, unless `seed` is 0. Equal numbers stay equal."""
    if not jnp.issubdtype(x.dtype, jnp.inexact) or x.itemsize < 2:
        return x
    if jnp.iscomplexobj(x):
        return shake(x.real, seed) + 1j * shake(x.imag, seed)
    xp, bits = x.__array_namespace__(), x.astype("float32").view("uint32") * seed
    draw = ((bits ^ (bits >> 15)) * 0x2C1B3C6D).astype("int32").astype("float32")
    draw *= float(jnp.finfo(x.dtype).eps) / 2**31
    if x.itemsize == 2:
        return (x.astype("float32") * (1 + 0.6 * draw)).astype(x.dtype)
    # Counts are summed without error.
    return xp.where(x == xp.floor(x), x, x + 2 * x * draw.astype(x.dtype))


traced_shake = jax.jit(shake)


@dataclasses.dataclass(eq=False)
class Value:
    """The result of the primitive `name`. Without a name, it only passes its `inputs` on.

    `path` has `[name]` for each mapped axis around it, and each loop's order, negative if reversed.
    The carry of a `loop` has its start as the first input, and then what a turn leaves.
    """

    array: Any
    inputs: list["Value"]
    name: str = ""
    path: tuple[Any, ...] = ()
    site: Site = dataclasses.field(default_factory=Site)
    order: int = dataclasses.field(default_factory=_order.__next__)
    loop: int = 0


@dataclasses.dataclass
class Scope:
    """A jaxpr's body. With a `seed` it shakes the terms and result of sums, as another mesh would.

    By their order, `watched` gets the values, and `records` their arrays. Every branch runs, so
    each array comes with whether it is `live`. Those of one type are stacked, as XLA takes
    quadratic time in the number of results.
    """

    build: Any
    seed: Any
    watched: dict[int, Value] | None
    site: Site = dataclasses.field(default_factory=Site)
    path: tuple[Any, ...] = ()
    live: Any = None
    records: dict[tuple[int, ...], Any] = dataclasses.field(default_factory=dict)
    _alike: dict[Any, dict[int, Any]] = dataclasses.field(default_factory=dict, init=False)

    def run(self, jaxpr: Any, inputs: Sequence[Value], **changes: Any) -> tuple[list[Value], Any]:
        inner = dataclasses.replace(self, records={}, **changes)
        results = inner._inline(jaxpr, inputs, inner.site)
        inner._record(results, inner.site if inner.path else None)
        stacks = {(*x,): (jnp.stack([*x.values()]), inner.live) for x in inner._alike.values()}
        return results, inner.records | stacks

    def _inline(self, closed: Any, inputs: Sequence[Value], outer: Site) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        tables = [Value(x, [], "argument", self.path) for x in getattr(closed, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*tables, *inputs], strict=True))

        def read(var: Any) -> Value:
            return Value(var.val, []) if type(var) is Literal else values[var]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                given, site = [*map(read, eqn.invars)], site_of(eqn, outer, self.build)
                values.update(zip(eqn.outvars, self._apply(eqn, given, site), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _apply(self, eqn: Any, given: list[Value], site: Site) -> list[Value]:
        name, arrays = eqn.primitive.name, _arrays(given)
        if name in _CALLS:
            return self._inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], given, site)
        if name in ("scan", "shard_map") or (name in ("cond", "while") and self._opens(eqn, site)):
            self._record(given, None)
            return getattr(self, f"_{name}")(eqn, given, site)
        self._record(given, site)
        is_collective = "axis_name" in eqn.params or name == "psum_invariant"
        name = "psum" if is_collective and name not in {*SENDS, "axis_index"} else name
        name = "copy" if name in SENDS and lax.axis_size(eqn.params["axis_name"]) == 1 else name
        if self.seed is not None and (name in SUMS or name == "psum"):
            sums = _bind(eqn, [traced_shake(arrays[0], self.seed), *arrays[1:]])
            return [Value(traced_shake(x, self.seed), given, name, self.path, site) for x in sums]
        results = [Value(x, given, name, self.path, site) for x in _bind(eqn, arrays)]
        self._record(results if name == "random_bits" else [], None)
        return results

    def _opens(self, eqn: Any, site: Site) -> bool:
        """Whether the user wrote its bodies, and they can run out of turn."""
        inner = [each for body in jaxprs_in_params(eqn.params) for each in equations(body)]
        if "branches_platforms" in eqn.params or any(x.primitive.name in _EFFECTS for x in inner):
            return False
        return any(site_of(each, site, self.build) != site for each in inner)

    def _record(self, values: Sequence[Value], consumer: Site | None) -> None:
        for value in values:
            if self.watched is not None and value.name and value.site != consumer:
                kind = jax.typeof(array := value.array)
                if type(kind) is jax.core.ShapedArray and kind.size and kind.dtype != float0:
                    array = jax.random.key_data(array) if is_key(array) else array
                    self.watched[value.order] = value
                    self._alike.setdefault(kind, {})[value.order] = array

    def _shard_map(self, eqn: Any, given: list[Value], site: Site) -> list[Value]:
        params, results = eqn.params, list[Value]()
        axes = [name for name in params["mesh"].axis_names if name in params["newly_manual_axes"]]
        path = (*self.path, *([name] for name in axes))

        def body(*arrays: Any) -> Any:
            blocks = [Value(x, [given[i]], "block", path, site) for i, x in enumerate(arrays)]
            results[:], records = self.run(params["jaxpr"], blocks, site=site, path=path)
            stack = functools.partial(lax.expand_dims, dimensions=range(len(axes)))
            return tuple(_arrays(results)), jax.tree.map(stack, records)

        specs = {"in_specs": params["in_specs"], "out_specs": (params["out_specs"], jax.P(*axes))}
        options = {"mesh": params["mesh"], "axis_names": {*axes}, "check_vma": params["check_vma"]}
        arrays, records = jax.shard_map(body, **specs, **options)(*_arrays(given))
        self.records |= records
        return [Value(x, [results[i]], "shard_map", self.path, site) for i, x in enumerate(arrays)]

    def _cond(self, eqn: Any, given: list[Value], site: Site) -> list[Value]:
        chosen: list[Value] = []
        for number, branch in enumerate(eqn.params["branches"]):
            live = self._and(taken := given[0].array == number)
            results, records = self.run(branch, _passed(given[1:]), site=site, live=live)
            self.records |= records
            pairs = zip(results, chosen or results, strict=True)
            chosen = [Value(jnp.where(taken, x.array, y.array), [x, y, given[0]]) for x, y in pairs]
        return chosen

    def _scan(self, eqn: Any, given: list[Value], site: Site) -> list[Value]:
        jaxpr, length, reverse = (eqn.params[key] for key in ("jaxpr", "length", "reverse"))
        # JAX's own counts of the constants and the carry differ between its versions.
        end = sum(a.aval.ndim == b.ndim for a, b in zip(eqn.invars, jaxpr.in_avals, strict=True))
        n = sum(a.aval.ndim == b.ndim for a, b in zip(eqn.outvars, jaxpr.out_avals, strict=True))
        path, results = (*self.path, next(_order) * (-1 if reverse else 1)), list[Value]()

        def turn(carry: Any, xs: Any) -> Any:
            inputs = _passed(given, [*_arrays(given[: end - n]), *carry, *xs])
            results[:], records = self.run(jaxpr, inputs, site=site, path=path)
            for before, after in zip(inputs[end - n : end], results, strict=False):
                before.inputs, before.loop = [*before.inputs, after], abs(path[-1])
            return _arrays(results[:n]), (_arrays(results[n:]), records)

        start, xs = _arrays(given[end - n : end]), _arrays(given[end:])
        carry, (ys, records) = lax.scan(turn, start, xs, length, reverse)
        self.records |= records
        return _passed(results if length else given[end - n : end] + results[n:], [*carry, *ys])

    def _while(self, eqn: Any, given: list[Value], site: Site) -> list[Value]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first, results = eqn.params["cond_nconsts"], list[Value]()
        start = first + eqn.params["body_nconsts"]
        run = functools.partial(self.run, site=site, path=(*self.path, loop := next(_order)))

        def turn(carry: Any, _: None) -> Any:
            inputs = _passed(given, [*_arrays(given[:start]), *carry])
            (more,), tests = run(test, inputs[:first] + inputs[start:])
            live, results[:] = self._and(jnp.all(more.array)), inputs[start:]
            after, records = run(body, inputs[first:], live=live)
            for before, value in zip(results, after, strict=True):
                before.inputs, before.loop = [*before.inputs, value, more], loop
            pairs = zip(_arrays(after), carry, strict=True)
            return [jnp.where(jnp.all(more.array), *pair) for pair in pairs], tests | records

        carry, records = lax.scan(turn, _arrays(given[start:]), length=_TURNS)
        self.records |= records
        return _passed(results, _bind(eqn, [*_arrays(given[:start]), *carry]))

    def _and(self, live: Any) -> Any:
        return live if self.live is None else self.live & live


def _bind(eqn: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _arrays(values: Sequence[Value]) -> list[Any]:
    return [value.array for value in values]


def _passed(values: Sequence[Value], arrays: Sequence[Any] = ()) -> list[Value]:
    return [Value(x, [value]) for x, value in zip(arrays or _arrays(values), values, strict=True)]
