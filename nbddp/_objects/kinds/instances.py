"""Instances, taken apart by the pickle protocol (`__reduce_ex__`, `__getstate__`) and patched by `__setstate__`.

Runs wherever objects are scanned or patched. It is the kind of any object that has no other; most kinds refine it.
"""

from __future__ import annotations

import array
import collections
import copyreg
import enum
import functools
import gc
import importlib
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbddp._compat import object_internals
from nbddp._compat.pytorch import copying
from nbddp._objects.kinds import type_hints
from nbddp._objects.kinds.base import (
    ATOMS,
    Handler,
    Items,
    Parts,
    Patching,
    Scanning,
    as_dict,
    attributes,
    in_order,
    indexed,
    items_of,
    keyed,
    own_dict,
)
from nbddp._objects.origins import HEAP_TYPE, IMMUTABLE_TYPE, imported_as, is_importable, is_library
from nbddp._protocol.records import Kind, Record, Trait

NEW: Any = copyreg.__newobj__  # type: ignore[attr-defined]
_CACHED_FUNCTION = type(functools.lru_cache(len))


class State(NamedTuple):
    #: The state, where it is a dict of attributes; else `other` is.
    attributes: Items | None
    other: Any
    members: tuple[Any, ...] | None
    pairs: tuple[Any, ...] | None
    setter: Any


def reduce(obj: Any) -> Any:
    """`__reduce_ex__`, with the standard types that it fails on or gets wrong."""
    cls: Any = type(obj)
    if isinstance(obj, enum.Enum):
        base = object_internals.mixed_in_type(cls)
        value = base.__getnewargs__(obj) if hasattr(base, "__getnewargs__") else ()
        return _new_member, (base, cls, *value), vars(obj)
    if type_hints.is_named(cls):
        return type_hints.reduce(obj)
    if cls is types.ModuleType:
        if name := imported_as(obj):
            return importlib.import_module, (name,)
        return cls, (obj.__name__,), {name: value for name, value in vars(obj).items() if name != "__builtins__"}
    if cls is _CACHED_FUNCTION:
        return _cache, (obj.__wrapped__, *obj.cache_parameters().values())
    if cls is functools.cached_property:
        return cls, (obj.func,), {"attrname": obj.attrname}
    if cls in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return cls, (), None, None, iter(list(obj.items()))
    if cls is weakref.WeakSet or (isinstance(obj, set) and cls.__reduce__ is set.__reduce__):
        return cls, (in_order(obj),), None if cls is weakref.WeakSet else obj.__reduce__()[2]
    if local := copying.process_local_parts(cls, own_dict(obj) or {}):
        original, obj = obj, cls.__new__(cls)
        vars(obj).update(vars(original), **local)
    reducer = copyreg.dispatch_table.get(cls)
    return reducer(obj) if reducer else obj.__reduce_ex__(5)


def _new_member(base: Any, cls: Any, *value: Any) -> Any:
    return base.__new__(cls, *value)


def _cache(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def temporaries(root: Any) -> dict[int, Any]:
    """The objects that only `root` holds, directly or through others like them: `__getstate__` made them just now."""
    found: dict[int, Any] = {}
    holders: dict[int, int] = {}
    pending = [root]
    while pending:
        children: dict[int, Any] = {0: []}  # the probe, which only this dict holds, gives the count to subtract
        # Binding straight into the dict leaves no local that would add to a child's count.
        for key, children[key] in ((id(c), c) for c in gc.get_referents(pending.pop()) if type(c) not in ATOMS):
            holders[key] = holders.get(key, 0) + 1
        counts = dict(zip(children, map(sys.getrefcount, children.values()), strict=True))
        probe = counts.pop(0)
        for key, count in counts.items():
            if count - probe == holders[key]:
                found[key] = children[key]
                pending.append(children[key])
    return found


def is_plain_python(cls: type) -> bool:
    """Whether an instance is no more than its attributes, with no state in C."""
    return all(
        base.__flags__ & HEAP_TYPE
        and not base.__flags__ & IMMUTABLE_TYPE
        and (base.__basicsize__ == base.__base__.__basicsize__ or "__dict__" in vars(base) or "__slots__" in vars(base))
        for base in cls.__mro__
        if base.__base__ is not None
    ) and not _is_bound_from_cpp(cls)


def _is_bound_from_cpp(cls: type) -> bool:
    """pybind11 and nanobind silently ignore `__setstate__` on an object that is already made."""
    return any(meta.__name__.startswith(("pybind11", "nb_type")) for meta in type(cls).__mro__)


class Objects(Handler):
    takes_objects = True

    def reduced(self, obj: Any) -> Any:
        """Always a tuple, even for an object that is pickled by its name."""
        value = reduce(obj)
        if not isinstance(value, str):
            return value
        module = vars(pickle)["whichmodule"](obj, value)
        if module == "__main__" or not is_importable(obj, value, module):
            raise TypeError(f"it is pickled by the name {value!r}, which only this process knows")
        return pkgutil.resolve_name, (f"{module}:{value}",)

    def traits(self, obj: Any) -> int:
        cls = type(obj)
        fixed = Trait.FIXED if _is_bound_from_cpp(cls) else 0
        incidental = Trait.INCIDENTAL if cls.__module__.startswith("matplotlib") else 0
        just_data = cls.__module__.partition(".")[0] in ("builtins", "collections", "types", "argparse", "functools")
        library = Trait.LIBRARY if is_library(cls.__module__) and not just_data else 0
        return fixed | incidental | library

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        shell, state, made = self._take_apart(obj)
        sealed = type(obj).__module__.startswith("pandas")  # pandas tracks sharing among its arrays itself
        return Parts(Kind.OBJECT, shell, tuple(state), self.traits(obj), temporaries=made, sealed=sealed)

    def state_of(self, obj: Any) -> Any:
        return self._take_apart(obj)[1]

    def _take_apart(self, obj: Any) -> tuple[Any, State, dict[int, Any]]:
        value = [*self.reduced(obj), None, None, None, None][:6]
        value[3:5] = (None if items is None else tuple(items) for items in value[3:5])
        made = temporaries(value)
        make, args, state, members, pairs, setter = value
        if type(state) is dict or (state is not None and state is own_dict(obj) and state is not obj):
            return (make, args), State(items_of(state), None, members, pairs, setter), made
        return (make, args), State(None, state, members, pairs, setter), made

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        make, args = shell
        return make(*args)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        new = State(*state)
        if old is not None:
            if new.members is not None or new.pairs is not None:
                obj.clear()
            kept = new.attributes[0] if new.attributes else ()
            for name in set(old.attributes[0] if old.attributes else ()).difference(kept):
                (own_dict(obj) or {}).pop(name, None)
        if new.members and hasattr(obj, "extend"):
            obj.extend(new.members)
        else:
            for member in new.members or ():
                obj.append(member)
        for key, value in new.pairs or ():
            obj[key] = value
        value = as_dict(new.attributes) if new.attributes is not None else new.other
        if value is not None:
            (new.setter or self.set_state)(obj, value)

    def set_state(self, obj: Any, state: Any) -> None:
        if hasattr(type(obj), "__setstate__"):
            obj.__setstate__(state)
        elif state is obj:  # a dict whose items are its attributes
            object.__setattr__(obj, "__dict__", obj)
        else:
            fields, slots = state if isinstance(state, tuple) else (state, None)
            if fields:
                object.__getattribute__(obj, "__dict__").update(fields)
            for name, value in (slots or {}).items():
                object.__setattr__(obj, name, value)

    def adopt(self, obj: Any, fresh: Any) -> bool:
        if type(obj) is not type(fresh):
            try:
                obj.__class__ = type(fresh)
            except TypeError:
                return False
        if hasattr(type(obj), "__torch_dispatch__"):  # a sparse or lazy tensor
            obj.data = fresh.data
        elif isinstance(obj, list | bytearray | array.array):
            obj[:] = fresh
        elif isinstance(obj, dict | set | weakref.WeakSet):
            obj.clear()
            obj.update(fresh)
            if isinstance(obj, collections.defaultdict):
                obj.default_factory = fresh.default_factory
            elif isinstance(obj, weakref.WeakSet):
                return True
        elif not is_plain_python(type(obj)) or hasattr(obj, "__del__") or getattr(obj, "__slots__", None):
            return False
        if hasattr(fresh, "__dict__") and vars(fresh) is not fresh:
            vars(obj).clear()
            vars(obj).update(vars(fresh))
        return True

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        yield from attributes(obj)
        if isinstance(obj, dict):
            yield from keyed(obj)
        elif isinstance(obj, list | collections.deque):
            yield from indexed(obj)


class WithTraits(Objects):
    """Instances that are pickled like any other, but are known to have these traits and no others."""

    def __init__(self, traits: int) -> None:
        self._traits = traits

    def traits(self, obj: Any) -> int:
        return self._traits


OBJECT = Objects()
