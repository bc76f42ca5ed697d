"""Which changes to a library the ranks should have. Runs in the kernel.

A library changes itself all the time: it fills caches, counts, and notes what it has started in this process. To copy
that would be useless or wrong. Patches, registered code and settings are what a user means to hold everywhere.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import itertools
import logging
import pathlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbddp._objects.kinds.base import ATOMS, own_dict
from nbddp._objects.names import steps_of
from nbddp._objects.origins import is_library, is_nbddp_file
from nbddp._objects.table import UNBOUND
from nbddp._process_state.libraries.following import ATTRIBUTE, MEMBER, Difference

#: What serves the kernel alone.
_OF_THE_KERNEL = re.compile(
    r"(nbddp|IPython|ipy\w+|jupyter\w*|comm|zmq|tornado|traitlets|debugpy|_?pydev\w*|jedi|parso|prompt_toolkit|pygments"
    r"|stack_data|executing|matplotlib_inline|google\.colab|kaggle\w*|ray|_?pytest|pip|setuptools|pkg_resources)(\.|$)"
)
#: Their state describes one process, or has another way to the ranks.
_OF_THE_PROCESS = re.compile(
    r"(torch\.(backends|cuda|xpu|mtia|mps|distributed|hub|multiprocessing|utils\.hooks|fx|_(?!weights_only|tensor\b)\w+)"
    r"|accelerate\.state|matplotlib|tqdm|sympy|mpmath|numba|psutil|wandb|mlflow|sentry_sdk|sqlalchemy|alembic)(\.|$)"
)
_BOOKKEEPING = re.compile(
    r"^__|^_abc_|cache(?!_?(dir|path|home|enabled))|memo(?!ry)|warn|seen|count|(^|_)(lock|stack|ids?|pid|last|next|"
    r"instances?|init|initiali[sz]ed|loaded|imported|started|once|stats|current|active|rank)(_|$)",
    re.IGNORECASE,
)
_OF_SETTINGS = re.compile(r"regist|hook|config|setting|option|flag|default", re.IGNORECASE)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, property, staticmethod, classmethod)
_WRAPPED_CODE = (types.MethodType, functools.partial, functools.partialmethod, type(functools.cache(len)))
_UNWRAPPABLE = (types.FunctionType, staticmethod, classmethod, type(functools.cache(len)))
_CONTAINERS = (tuple, list, set, frozenset, dict, collections.OrderedDict, collections.defaultdict)


def is_imported_on_ranks(module: str) -> bool:
    """The user's own modules are not: importing one may do anything, and they have their own way to the ranks."""
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and not _OF_THE_KERNEL.match(module) and is_library(module)


def is_watched(module: str) -> bool:
    return is_imported_on_ranks(module) and not _OF_THE_PROCESS.match(module)


@functools.lru_cache(maxsize=1 << 14)
def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.search(name) is not None


def is_worth_a_look(cls: type) -> bool:
    """Whether an instance that a module holds may be a registry or a set of options."""
    if cls is types.SimpleNamespace:
        return True
    return cls.__dictoffset__ != 0 and _may_hold_state(cls)


@functools.lru_cache(maxsize=1 << 12)
def _may_hold_state(cls: type) -> bool:
    is_value = issubclass(cls, (types.ModuleType, logging.Logger, int, str, tuple))
    return not is_value and is_watched(str(cls.__module__)) and not hasattr(cls, "__get__")


def home_of(value: Any) -> str:
    """The module that a variable of the notebook's was imported from, or is."""
    if issubclass(type(value), types.ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))
    return str(value.__module__) if issubclass(type(value), type | types.FunctionType) else ""


def matters(difference: Difference) -> bool:
    path, how, key, old, new = difference
    value = old if new is UNBOUND else new
    parts = list(_parts(value))
    if any(map(_is_ours, parts)) or (new is UNBOUND and how == MEMBER) or _is_torchs_own_wrapper(value):
        return False
    name = str(key if how == ATTRIBUTE else path[-1][1])
    if how == ATTRIBUTE and _is_code(value):
        return not (old is UNBOUND and len(path) == 1 and _exports_lazily(path[0])) or holds_users_code(value)
    if is_bookkeeping(name) or issubclass(type(value), types.ModuleType):
        return False
    if holds_users_code(value) or (how != ATTRIBUTE and _is_code(value)):
        return True
    if type(value) in _CONTAINERS and any(map(_is_code, parts)) and all(_is_code(p) or _is_data(p) for p in parts):
        return True
    is_data = all(map(_is_data, parts))
    steps = [*(str(step) for _, step in path[1:]), name]
    of_settings, is_public = any(map(_OF_SETTINGS.search, steps)), not any(step.startswith("_") for step in steps)
    if how == ATTRIBUTE and len(path) == 1:
        return not is_filled_on_first_use(difference) and (is_data or old is not UNBOUND)
    if how == ATTRIBUTE:
        return is_data and (of_settings or is_public)
    if not is_data:
        return of_settings
    return of_settings or is_public or (old is not UNBOUND and new is not UNBOUND)


def is_filled_on_first_use(difference: Difference) -> bool:
    """Whether it is a module's variable that its functions test or count up, and never set to what they are given."""
    path, _, key, *_ = difference
    if len(path) > 1:
        return False
    variables = getattr(sys.modules.get(path[0]), "__dict__", {})
    members = [m for v in list(variables.values()) if type(v) is type for m in vars(v).values()]
    functions = (getattr(f, "__wrapped__", f) for f in (*variables.values(), *members) if type(f) in _UNWRAPPABLE)
    codes = {f.__code__ for f in functions if getattr(f, "__globals__", None) is variables}
    writes = [sets for code in codes if key in code.co_names and (sets := _sets_outright(code, key)) is not None]
    return bool(writes) and not any(writes)


def _sets_outright(code: types.CodeType, name: str) -> bool | None:
    """None if the function does not assign the global, or only clears it."""
    steps = list(steps_of(code))
    sources = [a for a, b in itertools.pairwise(steps) if b.opname == "STORE_GLOBAL" and b.argval == name]
    if all(source.opname == "LOAD_CONST" and source.argval is None for source in sources):
        return None
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if any(source.opname.startswith("LOAD_FAST") and source.argval in arguments for source in sources):
        return True
    first_use = next(step for step in steps if "GLOBAL" in step.opname and step.argval == name)
    return first_use.opname == "STORE_GLOBAL"


def holds_users_code(value: Any) -> bool:
    def is_users(part: Any) -> bool:
        if type(part) is types.FunctionType:
            return not is_library(str(part.__globals__.get("__name__")))
        return not is_library(str((part if issubclass(type(part), type) else type(part)).__module__))

    return any(is_users(part) for part in _parts(value) if type(part) not in ATOMS)


def _parts(value: Any, depth: int = 2) -> Iterator[Any]:
    """The value, and a sample of what is just inside it."""
    yield value
    cls = type(value)
    inside: Any = ()
    if cls in _CONTAINERS or issubclass(cls, tuple):
        inside = value.values() if issubclass(cls, dict) else value
    elif cls is types.MethodType:
        inside = (value.__func__,)
    elif cls in (staticmethod, classmethod, functools.partial, property):
        inside = (getattr(value, name, None) for name in ("__func__", "func", "fget"))
    elif cls not in ATOMS and not issubclass(cls, (*_CODE, types.ModuleType)):
        inside = [part for part in (own_dict(value) or {}).values() if _is_code(part)]
    for part in list(itertools.islice(inside, 256)) if depth else ():
        yield from _parts(part, depth - 1)


def _is_code(value: Any) -> bool:
    return issubclass(type(value), _CODE + _WRAPPED_CODE) or hasattr(type(value), "__get__")


def _is_data(value: Any) -> bool:
    cls = type(value)
    is_name = cls.__name__ in ("dtype", "layout") or issubclass(cls, enum.Enum | pathlib.PurePath)
    return cls in ATOMS or cls in _CONTAINERS or is_name


def _is_ours(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return is_nbddp_file(value.__code__.co_filename)
    return str(type(value).__module__).startswith("nbddp.")


def _is_torchs_own_wrapper(value: Any) -> bool:
    """Optimizers and Dynamo wrap torch's methods on first use, in each process. Lightning puts a slot back likewise."""
    is_closure = type(value) is types.FunctionType and value.__closure__ is not None
    is_torchs = is_closure and str(value.__globals__.get("__name__")).startswith("torch.")
    inner = inspect.unwrap(value) if is_torchs else None
    return type(value) is types.WrapperDescriptorType or (is_torchs and home_of(inner).startswith("torch"))


def _exports_lazily(module: str) -> bool:
    found = sys.modules.get(module)
    return hasattr(type(found), "__getattr__") or "__getattr__" in getattr(found, "__dict__", ())
