"""Pickles a state for another process of the same program, which has its own classes."""

import functools
import io
import pickle
import sys
import types
import weakref
from collections import Counter
from contextlib import suppress
from operator import attrgetter
from typing import Any

import cloudpickle
import jax

Functions = dict[tuple[str, int], Any]
"""Callables that have no name to be found by, each with a key to stand for one."""

_CODE = (
    type | types.FunctionType | types.ModuleType | types.MappingProxyType | weakref.ref | jax.Device
)


def is_named(thing: Any) -> bool:
    """Whether it is a class or a function that its module holds under its name."""
    with suppress(AttributeError, KeyError, TypeError):
        return attrgetter(thing.__qualname__)(sys.modules[thing.__module__]) is thing
    return False


def is_kept(thing: Any) -> bool:
    """Whether a copy of the state holds `thing` itself: a copy of code would not equal it."""
    if isinstance(thing, _CODE) or type(thing) is object:
        return True
    if callable(thing) and not isinstance(thing, types.MethodType):
        is_wrapper = hasattr(thing, "__wrapped__") and jax.tree_util.all_leaves([thing])
        return is_wrapper or is_named(thing)
    return id(thing) in _sentinels(thing.__class__)


def may_keep_its_kind(thing: Any) -> bool:
    """Whether `is_kept` may hold for another object of its type. A model's layers are data."""
    if callable(thing):
        return hasattr(thing, "__qualname__") or jax.tree_util.all_leaves([thing])
    return bool(_sentinels(thing.__class__))


@functools.lru_cache(256)
def _sentinels(kind: Any) -> dict[int, tuple[str, Any]]:
    """By id, the named empty objects that equal only themselves, as Equinox's missing field."""
    names = vars(sys.modules.get(kind.__module__, sys)) if kind.__eq__ is object.__eq__ else {}
    found = ((name, x) for name, x in list(names.items()) if type(x) is kind)
    return {id(x): (name, x) for name, x in found if not getattr(x, "__dict__", None)}


def functions_of(state: Any) -> Functions:
    """The functions among the leaves of a pytree, and the callables in its static parts."""
    entered, found, counts = dict[int, Any](), dict[int, Any](), Counter[str]()

    def is_repeated(node: Any) -> bool:  # Objects may refer to each other.
        return id(node) in entered or entered.setdefault(id(node), node) is None

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if callable(thing) and not is_named(thing) and id(thing) not in found:
                name = getattr(thing, "__qualname__", type(thing).__qualname__)
                counts[name] += 1
                found[id(thing)] = (name, counts[name]), thing
            return 0 if callable(thing) else None

    leaves, structure = jax.tree.flatten(state, is_repeated)
    Finder(io.BytesIO()).dump((structure, [x for x in leaves if isinstance(x, types.FunctionType)]))
    return dict(found.values())


def dumps(value: Any, common: Functions) -> bytes:
    """`common` is what the reader has too. Its closures, such as an optimizer's, do not travel."""
    keys, file = {id(thing): key for key, thing in common.items()}, io.BytesIO()

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            return keys.get(id(thing))

        def reducer_override(self, thing: Any) -> Any:
            if callable(thing) and is_named(thing):
                return thing.__qualname__
            if sentinel := _sentinels(thing.__class__).get(id(thing)):
                return sentinel[0]
            if isinstance(thing, type) and "<locals>" in thing.__qualname__:
                return _own_class, (thing.__base__, thing.__qualname__, cloudpickle.dumps(thing))
            return super().reducer_override(thing)

    Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes, own: dict[Any, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if key not in own:
                raise ValueError(f"elastic.run: only some ranks' initial state holds {key[0]}.")
            return own[key]

    return Unpickler(io.BytesIO(data)).load()


def _own_class(base: type, name: str, copy: bytes) -> type:
    """A class that a function defines. If this process has not run that yet, it takes a copy."""
    own: list[type] = type.__subclasses__(base)
    own = [each for each in own if each.__qualname__ == name]
    return own[-1] if own else pickle.loads(copy)
