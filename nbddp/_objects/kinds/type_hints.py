"""Type variables, new types, aliases and sentinels: the objects of `typing` that have an identity.

Runs wherever objects are scanned or patched. Pickle sends each by its name, which serves for a library's. The
notebook's own are copied.
"""

from __future__ import annotations

import contextlib
import dis
import gc
import types
import typing
from typing import Any

from nbddp._objects.origins import is_importable

HOMES = ("typing", "typing_extensions")
_STARS = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}
_NAMED = {*_STARS, "NewType", "TypeAliasType", "Sentinel", "sentinel"}
_OPTIONS = ("bound", "default", "covariant", "contravariant", "infer_variance")
_NOT_STATE = ("__dict__", "__weakref__")
_ABSENT = object()
_COPY = "<a copied type hint>"


def is_named(cls: type) -> bool:
    return cls.__name__ in _NAMED and cls.__module__ in HOMES


def goes_by_name(obj: Any) -> bool:
    return is_named(type(obj)) and hasattr(obj, "__name__") and is_importable(obj)


def reduce(obj: Any) -> tuple[Any, ...]:
    cls = type(obj)
    if not isinstance(vars(cls).get("__name__"), types.MemberDescriptorType) or "__slots__" in vars(cls):
        # Written in Python, so it is no more than its attributes.
        return object.__new__, (cls,), _attributes_of(obj), None, None, _set_attributes
    if cls.__name__ == "TypeAliasType":
        return _alias, (obj.__name__, obj.__module__, obj.__type_params__), _evaluated(obj, "value"), None, None, _defer
    if not _deferred_in(obj):
        options = {name: value for name in _OPTIONS if (value := _own(obj, name)) is not _ABSENT}
        shell = cls, obj.__name__, getattr(obj, "__constraints__", ()), tuple(options.items())
        return _variable, shell, _attributes_of(obj), None, None, _set_attributes
    parts = _evaluated(obj, "bound", "constraints", "default")
    text = _STARS[cls.__name__] + obj.__name__
    if cls is typing.TypeVar and parts.get("__bound__", ...) is not None:
        text += ": __bound__"
    elif cls is typing.TypeVar and parts.get("__constraints__") != ():
        text += ": (*__constraints__,)"
    if hasattr(cls, "has_default") and obj.has_default():
        text += " = __default__"
    return _parameter, (text,), parts, None, None, _defer


def reduce_reference(reference: Any) -> tuple[Any, ...]:
    """Without what a `ForwardRef` remembers of being evaluated, which is no change and may well contain itself."""
    options = {name: getattr(reference, f"__forward_{name}__", None) for name in ("is_argument", "is_class", "module")}
    return _reference, (reference.__forward_arg__, tuple(item for item in options.items() if item[1] is not None))


def _reference(text: str, options: tuple[tuple[str, Any], ...]) -> Any:
    return typing.ForwardRef(text, **dict(options))


def _attributes_of(obj: Any) -> dict[str, Any]:
    declared = (name for base in type(obj).__mro__ for name in vars(base).get("__slots__", ()))
    slots = {name: getattr(obj, name) for name in declared if name not in _NOT_STATE and hasattr(obj, name)}
    if hasattr(obj, "__dict__") or not type(obj).__dictoffset__:
        return {**getattr(obj, "__dict__", {}), **slots}
    return dict(obj.__getstate__() or {})  # from Python 3.12, a type variable has attributes but no `__dict__`


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)


def _own(variable: Any, option: str) -> Any:
    """typing_extensions keeps the options that this Python's constructor lacks among the attributes."""
    name = f"__{option}__"
    value = getattr(variable, name) if name in vars(type(variable)) else _ABSENT
    return _ABSENT if option == "bound" and value is None else value


def _variable(cls: Any, name: str, constraints: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
    return cls(name, *constraints, **dict(options))


# The syntax of Python 3.12 defers values and bounds, so they may refer to what they are part of: `type Json = int |
# list[Json]`. A copy defers them too, as global names of a scope of its own, which is filled once the copy exists.


def _deferred_in(obj: Any) -> list[types.FunctionType]:
    parts = gc.get_referents(obj)
    attributes = _attributes_of(obj).values()
    return [part for part in parts if type(part) is types.FunctionType and part not in attributes]


def _evaluated(obj: Any, *names: str) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(NameError, AttributeError):  # what cannot be evaluated here is a NameError there
            found[f"__{name}__"] = getattr(obj, f"__{name}__")
    return found


def _defer(obj: Any, parts: dict[str, Any]) -> None:
    for function in _deferred_in(obj):
        if function.__code__.co_filename == _COPY:
            function.__globals__.update(parts)


def _parameter(text: str) -> Any:
    scope: dict[str, Any] = {}
    exec(compile(f"def generic[{text}](): pass", _COPY, "exec"), scope)
    return scope.pop("generic").__type_params__[0]


def _alias(name: str, module: str, parameters: tuple[Any, ...]) -> Any:
    """The constructor cannot defer, and the statement makes parameters of its own. Its last instruction does both."""
    statement = compile("type X = 0", _COPY, "exec")
    make = next(op for op in dis.get_instructions(statement) if op.argrepr == "INTRINSIC_TYPEALIAS")
    code = (lambda parts: +parts).__code__  # `+` is the same instruction with another argument
    instructions = bytearray(code.co_code)
    instructions[next(op.offset for op in dis.get_instructions(code) if op.opcode == make.opcode) + 1] = make.arg or 0
    value = eval(compile("lambda: __value__", _COPY, "eval"), {"__name__": module})
    return types.FunctionType(code.replace(co_code=bytes(instructions)), {})((name, parameters or None, value))
