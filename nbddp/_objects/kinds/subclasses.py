"""Subclasses of stock types, which pickle gets wrong. Runs wherever objects are scanned or patched.

Pickle would run a subclass's `__init__`, `__setitem__` or `append` again at each crossing, and the `__reduce__` of
many a base leaves out the subclass's attributes. Here only the base's own methods touch the contents.
"""

from __future__ import annotations

import collections
import copyreg
import random
import types
from typing import Any

from nbddp._objects.kinds.base import in_order, own_dict
from nbddp._objects.origins import HEAP_TYPE, is_library

#: Each comes before its own bases.
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, set)
STOCK = frozenset({object, collections.Counter, *_CONTAINERS})


def pickled_by(cls: type) -> type:
    """The class whose method decides how an instance is pickled."""
    if cls in copyreg.dispatch_table:
        return cls
    return next(base for base in cls.__mro__ if "__reduce_ex__" in vars(base) or "__reduce__" in vars(base))


def container_of(obj: Any) -> Any:
    """The stock container that it is an instance of, or None."""
    cls = type(obj)
    return next(base for base in _CONTAINERS if issubclass(cls, base)) if issubclass(cls, _CONTAINERS) else None


def stock_container_of(obj: Any) -> Any:
    """Likewise, but None too if its class has a pickling method of its own."""
    base = container_of(obj)
    return base if base and (type(obj) is base or pickled_by(type(obj)) in STOCK) else None


def contents(obj: Any, base: Any) -> tuple[Any, Any]:
    """Its members and its pairs, one of which is None."""
    if issubclass(base, dict):
        return None, tuple(base.items(obj))
    return (in_order(set.__iter__(obj)) if base is set else tuple(base.__iter__(obj))), None


def put_contents(obj: Any, base: Any, members: Any, pairs: Any) -> None:
    base.clear(obj)
    for key, value in pairs or ():
        base.__setitem__(obj, key, value)
    if members:
        (set.update if base is set else base.extend)(obj, members)


def fields(obj: Any) -> dict[str, Any]:
    """Its attributes, those in slots included."""
    found = dict(own_dict(obj) or {})
    for name, slot in slots_of(type(obj)).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    return found


def slots_of(cls: type) -> dict[str, Any]:
    bases = [base for base in cls.__mro__ if vars(base).get("__slots__")] if hasattr(cls, "__slots__") else ()
    return {
        name: slot for base in bases for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType
    }


def put_fields(obj: Any, new: dict[Any, Any], gone: Any = ()) -> None:
    """No `__setattr__` or property is run."""
    own, slots = own_dict(obj), slots_of(type(obj))
    for name in gone:
        if name in slots and name in fields(obj):
            slots[name].__delete__(obj)
        elif own:
            own.pop(name, None)
    for name in slots.keys() & new.keys():
        slots[name].__set__(obj, new[name])
    if rest := {name: value for name, value in new.items() if name not in slots} if slots else new:
        object.__getattribute__(obj, "__dict__").update(rest)


def reduce_container(obj: Any, base: Any) -> tuple[Any, ...]:
    cls = type(obj)
    if hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__"):
        shell = object.__reduce_ex__(obj, 5)[:2]
    else:
        setting = {collections.defaultdict: "default_factory", collections.deque: "maxlen"}.get(base)
        shell = _empty, (cls, base, getattr(obj, setting)) if setting else (cls, base)
    if getattr(cls, "__getstate__", None) is not getattr(object, "__getstate__", None):
        state = obj.__getstate__()
    else:
        state = obj if own_dict(obj) is obj else fields(obj) or None
    return *shell, state, *contents(obj, base)


def _empty(cls: type, base: Any, *setting: Any) -> Any:
    obj = base.__new__(cls)
    if setting:
        base.__init__(obj, *[()] * (base is collections.deque), *setting)
    return obj


def reduce_other(obj: Any, reduced: Any) -> Any:
    """What the base's method gave for an object that is no container, put right."""
    cls, by = type(obj), pickled_by(type(obj))
    if by is BaseException and type(cls.__init__) is types.FunctionType:
        return _exception, (cls, obj.args), fields(obj) or None
    knows_no_attributes = by is random.Random or (by is not object and not by.__dictoffset__)
    if by is cls or not knows_no_attributes or is_library(cls.__module__) or not (own := fields(obj)):
        return reduced
    make, args, state, members, pairs, setter = (*reduced, None, None, None, None)[:6]
    has_own_state = getattr(cls, "__getstate__", None) is not getattr(by, "__getstate__", None)
    if setter or has_own_state or (type(state) is dict and state.keys() >= own.keys()):
        return reduced
    return make, args, (state, tuple(own.items())), members, pairs, set_with_fields


def _exception(cls: Any, args: tuple[Any, ...]) -> BaseException:
    """Its `args` are what its `__init__` passed on, which is seldom what that takes."""
    stock: Any = next(
        base for base in cls.__mro__ if issubclass(base, BaseException) and not base.__flags__ & HEAP_TYPE
    )
    error: BaseException = stock.__new__(cls)
    stock.__init__(error, *args)
    return error


def set_with_fields(obj: Any, state: Any) -> None:
    inherited, own = state[0], dict(state[1])
    if inherited is not None and hasattr(obj, "__setstate__"):
        obj.__setstate__(inherited)
    put_fields(obj, own, fields(obj).keys() - own.keys())
