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
import random
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbddp._compat import object_internals
from nbddp._compat.pytorch import copying
from nbddp._objects.kinds import caches, handles, subclasses, type_hints
from nbddp._objects.kinds.base import (
    ATOMS,
    Handler,
    Items,
    Parts,
    Patching,
    Scanning,
    as_dict,
    in_order,
    indexed,
    items_of,
    keyed,
    own_dict,
)
from nbddp._objects.origins import (
    HEAP_TYPE,
    IMMUTABLE_TYPE,
    goes_by_value,
    imported_as,
    is_importable,
    is_library,
    module_by_value,
)
from nbddp._protocol.records import Kind, Record, Trait

NEW: Any = copyreg.__newobj__  # type: ignore[attr-defined]
_HOOKS = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"})
#: Their methods of pickling are right for an object that is in use too.
_SAFE = (*subclasses.STOCK, types.SimpleNamespace, functools.partial, random.Random)
_SAFE_HOMES = ("torch.nn.", "torch.optim.", "torch.amp.", "numpy.random.", "pandas.core.generic")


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
        shell = (module_by_value, (obj.__name__,)) if goes_by_value(obj.__name__) else (cls, (obj.__name__,))
        return *shell, {name: value for name, value in vars(obj).items() if name != "__builtins__"}
    if cls is caches.CACHED_FUNCTION:
        return caches.reduce(obj)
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


def _has_own_way(cls: type) -> bool:
    """Whether code that nbddp does not know has a part in pickling or unpickling an instance."""
    owners = [base for base in cls.__mro__[:-1] if not _HOOKS.isdisjoint(vars(base))]
    if cls in copyreg.dispatch_table:
        return True
    return not all(base in _SAFE or str(base.__module__).startswith(_SAFE_HOMES) for base in owners)


def pickles_plainly(cls: Any) -> bool:
    """Whether only `__getstate__` decides what is pickled of an instance."""
    is_stock = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    has_arguments = hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__")
    has_more = has_arguments or hasattr(cls, "__slots__") or not subclasses.STOCK.isdisjoint(cls.__mro__[:-1])
    return is_stock and not (has_more or cls in copyreg.dispatch_table or handles.opens_lazily(cls))


def _is_array(obj: Any) -> bool:
    """An array's `__setstate__` frees the memory that its views use."""
    return "numpy" in sys.modules and issubclass(type(obj), sys.modules["numpy"].ndarray)


class Objects(Handler):
    takes_objects = True
    #: False where a handler knows its objects, as a framework's does. See `checked`.
    checks = False

    def reduced(self, obj: Any) -> Any:
        """Always a tuple, even for an object that is pickled by its name."""
        if base := subclasses.stock_container_of(obj):
            return subclasses.reduce_container(obj, base)
        value = reduce(obj)
        if not isinstance(value, str):
            return subclasses.reduce_other(obj, value)
        module = vars(pickle)["whichmodule"](obj, value)
        if module == "__main__" or not is_importable(obj, value, module):
            raise TypeError(f"it is pickled by the name {value!r}, which only this process knows")
        return pkgutil.resolve_name, (f"{module}:{value}",)

    def traits(self, obj: Any) -> int:
        cls = type(obj)
        fixed = Trait.FIXED if _is_bound_from_cpp(cls) or _is_array(obj) else 0
        incidental = Trait.INCIDENTAL if cls.__module__.startswith("matplotlib") else 0
        just_data = cls.__module__.partition(".")[0] in ("builtins", "collections", "types", "argparse", "functools")
        library = Trait.LIBRARY if is_library(cls.__module__) and not just_data else 0
        return fixed | incidental | library

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        shell, state, made = self._take_apart(obj)
        if state.attributes and handles.opens_lazily(type(obj)):
            kept = handles.unopened(type(obj), as_dict(state.attributes), scan.unopened)
            state = state._replace(attributes=items_of(kept))
        sealed = type(obj).__module__.startswith("pandas")  # pandas tracks sharing among its arrays itself
        return Parts(Kind.OBJECT, shell, tuple(state), self.traits(obj), temporaries=made, sealed=sealed)

    def state_of(self, obj: Any) -> Any:
        return self._take_apart(obj)[1]

    def _take_apart(self, obj: Any) -> tuple[Any, State, dict[int, Any]]:
        value = [*self.reduced(obj), None, None, None, None][:6]
        value[3:5] = (None if items is None else tuple(items) for items in value[3:5])
        made = temporaries(value)
        make, args, state, members, pairs, setter = value
        if type(state) is tuple and not setter and not hasattr(type(obj), "__setstate__") and len(state) == 2:
            state = {**(state[0] or {}), **(state[1] or {})}  # its `__dict__` and its slots
        if type(state) is dict or (state is not None and state is own_dict(obj) and state is not obj):
            return (make, args), State(items_of(state), None, members, pairs, setter), made
        return (make, args), State(None, state, members, pairs, setter), made

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        make, args = shell
        return make(*args)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        new = State(*state)
        if old is not None and old.attributes:
            subclasses.put_fields(
                obj, {}, set(old.attributes[0]).difference(new.attributes[0] if new.attributes else ())
            )
        elif old is not None and old.setter is subclasses.set_with_fields and new.setter is None:
            subclasses.put_fields(obj, {}, dict(old.other[1]))
        if new.members is not None or new.pairs is not None:
            self._put_contents(obj, new, emptying=old is not None)
        value = new.other
        if new.attributes is not None:  # Python finds an attribute twice as fast under an interned name
            value = {sys.intern(k) if type(k) is str else k: v for k, v in zip(*new.attributes, strict=True)}
        if value is not None:
            (new.setter or self.set_state)(obj, value)

    def _put_contents(self, obj: Any, new: State, emptying: bool) -> None:
        if base := subclasses.stock_container_of(obj):
            subclasses.put_contents(obj, base, new.members, new.pairs)
            return
        if emptying:
            obj.clear()
        if new.members and hasattr(obj, "extend"):
            obj.extend(new.members)
        else:
            for member in new.members or ():
                obj.append(member)
        for key, value in new.pairs or ():
            obj[key] = value

    def set_state(self, obj: Any, state: Any) -> None:
        if hasattr(type(obj), "__setstate__"):
            obj.__setstate__(state)
        elif state is obj:  # a dict whose items are its attributes
            object.__setattr__(obj, "__dict__", obj)
        else:
            subclasses.put_fields(obj, state)

    def distrusts(self, obj: Any) -> bool:
        return self.checks and _has_own_way(type(obj))

    def adopts_surely(self, obj: Any) -> bool:
        return not self.checks or is_plain_python(type(obj)) or subclasses.stock_container_of(obj) is not None

    def adopt(self, obj: Any, fresh: Any) -> bool:
        if type(obj) is not type(fresh):
            obj.__class__ = type(fresh)
        if base := subclasses.container_of(obj):
            if base is collections.deque and obj.maxlen != fresh.maxlen:
                return False
            subclasses.put_contents(obj, base, *subclasses.contents(fresh, base))
            if base is collections.defaultdict:
                obj.default_factory = fresh.default_factory
        elif isinstance(obj, bytearray | array.array):
            obj[:] = fresh
        elif isinstance(obj, weakref.WeakSet):
            obj.clear()
            obj.update(fresh)
            return True
        elif _is_array(obj) and (obj.shape, obj.dtype) == (fresh.shape, fresh.dtype):
            sys.modules["numpy"].ndarray.__setitem__(obj, ..., fresh)
        elif not is_plain_python(type(obj)):
            return False
        if own_dict(fresh) is not fresh:
            wanted = subclasses.fields(fresh)
            subclasses.put_fields(obj, wanted, subclasses.fields(obj))
        return True

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        yield from ((f".{name}", value) for name, value in subclasses.fields(obj).items())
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


def checked(handler: Objects) -> Objects:
    """For a handler that takes instances of any class, whose own methods of pickling it cannot vouch for."""
    handler.checks = True
    return handler


OBJECT = checked(Objects())
