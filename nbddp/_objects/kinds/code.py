"""Functions, closure cells and classes that cannot be imported, which mostly means the notebook's own.

Runs wherever objects are scanned or patched. A notebook function is bound to the live namespace of whichever process
it is in, so it reads that side's globals.
"""

from __future__ import annotations

import abc
import contextlib
import importlib
import linecache
import logging
import marshal
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from nbddp._compat import object_internals
from nbddp._objects import names
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning, as_dict, attributes, indexed, items_of
from nbddp._objects.origins import goes_by_value, is_importable, module_by_value
from nbddp._protocol.records import Kind, Record

_log = logging.getLogger(__name__)

_NOTEBOOK = "__main__"
_FUNCTION_FIELDS: tuple[str, ...] = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")
if sys.version_info >= (3, 12):
    _FUNCTION_FIELDS += ("__type_params__",)
#: What relative imports, warnings and new classes read from a function's globals.
_OF_THE_MODULE = frozenset({"__name__", "__package__", "__path__", "__file__"})
_MADE_WITH_THE_CLASS = frozenset({"__dict__", "__weakref__", object_internals.ABC_STATE, "__slotnames__", "__slots__"})
_class_sources: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class _Scope:
    """Stands for globals that no import leads to, so that functions which share them do so on the other side too.

    It travels empty: each function brings the variables that it uses.
    """

    def __init__(self, variables: dict[str, Any] | None = None) -> None:
        self.variables = {"__builtins__": __builtins__} if variables is None else variables
        _scopes[id(self.variables)] = self

    def __reduce__(self) -> Any:
        name = str(self.variables.get("__name__", ""))
        is_module = goes_by_value(name) and getattr(sys.modules.get(name), "__dict__", None) is self.variables
        return (_scope_of, (name,)) if is_module else (_Scope, ())


def _scope_of(module: str) -> _Scope:
    variables = vars(module_by_value(module))
    return _scopes.get(id(variables)) or _Scope(variables)


_scopes: weakref.WeakValueDictionary[int, _Scope] = weakref.WeakValueDictionary()


class _Functions(Handler):
    def describe(self, obj: Any, scan: Scanning) -> Parts:
        code, used = obj.__code__, names.of_code(obj.__code__)
        module = sys.modules.get(obj.__globals__.get("__name__", ""))
        own_globals: dict[str, Any] = {}
        reached: set[str] = set()
        if obj.__globals__ is scan.table.namespace.variables:
            home: str | _Scope = _NOTEBOOK
            reached = used.reads | used.writes | used.mentions | _own_name(obj, scan)
            scan.note_code(used)
        elif module is not None and vars(module) is obj.__globals__ and _is_imported_there(module.__name__):
            home = module.__name__
        else:
            home = _scopes.get(id(obj.__globals__)) or _Scope(obj.__globals__)
            wanted = sorted((used.reads | used.writes | _OF_THE_MODULE).intersection(obj.__globals__))
            own_globals = {name: obj.__globals__[name] for name in wanted}
        # Version 2 of marshal has no back-references, so equal code gives equal bytes.
        shell = (marshal.dumps(code, 2), home, obj.__closure__)
        state = (*self.state_of(obj)[:-1], items_of(own_globals))
        source = code.co_filename if home == _NOTEBOOK else ""
        return Parts(Kind.FUNCTION, shell, state, names=sorted(reached), source=source)

    def state_of(self, obj: Any) -> Any:
        annotations = {}
        with contextlib.suppress(NameError):  # evaluated on demand from Python 3.14
            annotations = obj.__annotations__
        fields = tuple(getattr(obj, name) for name in _FUNCTION_FIELDS)
        return fields, items_of(obj.__kwdefaults__ or {}), items_of(annotations), items_of(vars(obj)), ((), ())

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        code, home, closure = shell
        if home == _NOTEBOOK:
            scope = patch.table.namespace.variables
        else:
            scope = home.variables if isinstance(home, _Scope) else vars(importlib.import_module(home))
        return types.FunctionType(marshal.loads(code), scope, None, None, closure)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        fields, keywords, annotations, own, own_globals = state
        for name, value in zip(_FUNCTION_FIELDS, fields, strict=True):
            setattr(obj, name, value)
        obj.__kwdefaults__ = as_dict(keywords) or None
        obj.__annotations__, obj.__dict__ = as_dict(annotations), as_dict(own)
        obj.__globals__.update(as_dict(own_globals))

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            yield f".<closure {name}>", cell
        yield from ((f".__defaults__{index}", value) for index, value in indexed(obj.__defaults__ or ()))
        yield from attributes(obj)


class _Cells(Handler):
    def describe(self, obj: Any, scan: Scanning) -> Parts:
        return Parts(Kind.CELL, None, self.state_of(obj))

    def state_of(self, obj: Any) -> Any:
        try:
            return (obj.cell_contents,)
        except ValueError:
            return ()

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        return types.CellType()

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if state:
            obj.cell_contents = state[0]
        elif old:
            del obj.cell_contents

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return [("", value) for value in self.state_of(obj)]


class _Classes(Handler):
    """A class is copied, not defined again: what its metaclass and its decorators did is in its attributes."""

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        slots = vars(obj).get("__slots__")
        if slots is not None:
            slots = (slots,) if isinstance(slots, str) else tuple(slots)
        shell = (type(obj), obj.__name__, obj.__bases__, obj.__module__, slots, vars(obj).get("__orig_bases__"))
        own = sorted(_own_name(obj, scan))
        return Parts(Kind.CLASS, shell, self.state_of(obj), names=own, source=class_source(obj))

    def state_of(self, obj: Any) -> Any:
        own = {
            name: value
            for name, value in vars(obj).items()
            if name not in _MADE_WITH_THE_CLASS
            and not isinstance(value, types.MemberDescriptorType)
            and not (name == "__annotations__" and not value)  # made by merely looking
        }
        registered = sorted(object_internals.virtual_subclasses(obj), key=lambda c: (str(c.__module__), c.__qualname__))
        return obj.__qualname__, items_of(own), tuple(registered)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        meta, name, bases, module, slots, generic_bases = shell
        body = {"__module__": module, "__slots__": slots, "__orig_bases__": generic_bases}
        body = {key: value for key, value in body.items() if value is not None}
        new: Any = abc.ABCMeta.__new__ if issubclass(meta, abc.ABCMeta) else type.__new__
        ancestors = {ancestor for base in bases for ancestor in base.__mro__ if "__init_subclass__" in vars(ancestor)}
        try:  # a library's hook may register the class in this process; the notebook's has had its effect
            with _without_subclass_hooks(cls for cls in ancestors if not is_importable(cls)):
                cls = new(meta, name, bases, body)
        except Exception:  # it may want keywords of the class statement, which a class does not keep
            _log.debug("making the class %s without any `__init_subclass__`", name, exc_info=True)
            with _without_subclass_hooks(ancestors - {object}):
                cls = new(meta, name, bases, body)
        if record.source:
            _class_sources[cls] = record.source
        return cls

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        qualname, items, registered = state
        for name in set(self.state_of(obj)[1][0]).difference(items[0], ("__doc__",)):
            type.__delattr__(obj, name)
        for name, value in zip(*items, strict=True):
            type.__setattr__(obj, name, value)
        type.__setattr__(obj, "__qualname__", qualname)
        for subclass in registered:
            abc.ABCMeta.register(obj, subclass)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return ((f".{name}", value) for name, value in vars(obj).items())


@contextlib.contextmanager
def _without_subclass_hooks(classes: Iterable[type]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for cls in classes:
            restore.callback(type.__setattr__, cls, "__init_subclass__", vars(cls)["__init_subclass__"])
            type.__setattr__(cls, "__init_subclass__", classmethod(lambda cls: None))
        yield


def _is_imported_there(module: str) -> bool:
    return module != _NOTEBOOK and not goes_by_value(module)


def _own_name(obj: Any, scan: Scanning) -> set[str]:
    """The name that `torch.save` and loader workers will look the object up by."""
    top = obj.__qualname__.partition(".")[0]
    bound = scan.table.namespace.variables.get(top)
    # A rank may know a class whose name it has not been given, and must not report that as a change.
    return {top} if bound is obj or (isinstance(obj, type) and obj.__module__ == _NOTEBOOK) else set()


def class_source(cls: type) -> str:
    """The cell that defined a notebook class, which Python does not record."""
    if cls.__module__ != _NOTEBOOK:
        return ""
    if cls not in _class_sources:
        methods = (value.__code__ for value in vars(cls).values() if isinstance(value, types.FunctionType))
        cells = [file for file, entry in reversed(linecache.cache.items()) if len(entry) == 4 and entry[1] is None]
        cells[:0] = reversed(object_internals.cells_of_ipython_7())
        definition = re.compile(rf"^\s*class\s+{re.escape(cls.__name__)}\b", re.MULTILINE)
        candidates = [*(code.co_filename for code in methods), *cells]
        _class_sources[cls] = next((f for f in candidates if definition.search("".join(linecache.getlines(f)))), "")
    return _class_sources[cls]


FUNCTION, CELL, CLASS = _Functions(), _Cells(), _Classes()
