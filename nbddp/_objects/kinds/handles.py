"""Files and connections that an object opens when it first needs them. Runs wherever objects are scanned.

A dataset with `if self.file is None: self.file = h5py.File(path)` is written so that each process opens its own. So it
is described as it was before it did, and every side keeps what it has opened until the object is next patched.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import io
import pickle
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbddp._objects.kinds.base import ATOMS
from nbddp._objects.origins import is_library, stock_names

_UNSET: Any = object()
_STORES = {dis.opmap["STORE_ATTR"], dis.opmap["STORE_SUBSCR"]}
_MOST_TRIED = 2000


class _Opening(NamedTuple):
    """A branch that runs unless some attributes show that it has run before."""

    #: The attributes that it assigns, and those of them that it tests.
    assigned: set[str]
    tested: set[str]
    #: The containers that it tests and assigns items of; and whether it tests for a key, not for None.
    filled: set[str]
    by_key: bool


class _Class(NamedTuple):
    openings: list[_Opening]
    #: What `__init__` assigns: constants as they are, and anything else as `_UNSET`.
    initial: dict[str, Any]
    #: It says where to read each time, so a file's position is no part of its state.
    seeks: bool


_classes: weakref.WeakKeyDictionary[type, _Class] = weakref.WeakKeyDictionary()


def opens_lazily(cls: type) -> bool:
    if cls not in _classes:
        _classes[cls] = _read_class(cls)
    return bool(_classes[cls].openings)


def unopened(cls: type, attributes: dict[str, Any], containers: dict[int, Any]) -> dict[str, Any]:
    """An instance's attributes without what it has opened. `containers` gets the same for those it fills, by id."""
    openings, initial, seeks = _classes[cls]
    is_handle = functools.partial(_is_handle, seeks=seeks)
    kept = dict(attributes)
    for opening in openings:
        for name in opening.filled:
            value = attributes.get(name)
            if type(value) is list:
                containers[id(value)] = [None if is_handle(member) else member for member in value]
            elif type(value) is dict:
                gone = [key for key, member in value.copy().items() if is_handle(member)]
                items = value | dict.fromkeys(gone, _UNSET if opening.by_key else None)
                containers[id(value)] = {key: member for key, member in items.items() if member is not _UNSET}
        opened = {name for name in opening.assigned if is_handle(attributes.get(name))}
        for name in opened | opening.tested if opened else ():
            if name not in initial:
                kept.pop(name, None)
            elif initial[name] is not _UNSET or name in opened:
                kept[name] = None if initial[name] is _UNSET else initial[name]
    return kept


def _is_handle(value: Any, seeks: bool) -> bool:
    """Whether it cannot be pickled, and one opened again would do as well. A writer or a generator would not."""
    cls = type(value)
    if cls in (list, tuple, dict):
        members = list(value.values() if cls is dict else value[:_MOST_TRIED])
        return any(_is_handle(member, seeks) for member in members if type(member) not in (list, tuple, dict))
    if cls in ATOMS or not is_library(str(cls.__module__)) or _is_left_out(value):
        return False
    if isinstance(value, io.IOBase):
        return seeks and not value.closed and not value.writable()
    if (hasattr(cls, "__next__") and not hasattr(cls, "close")) or cls is types.GeneratorType:
        return False
    if hasattr(cls, "close") or hasattr(cls, "__exit__"):
        writes = hasattr(cls, "mode") or "mode" in getattr(value, "__dict__", ())
        with contextlib.suppress(Exception):  # a closed one may refuse to say
            writes = writes and not set(str(value.mode)).isdisjoint("wax+")
        return not writes and not can_be_pickled(value)
    return not can_be_pickled(value, most=1)


def _is_left_out(obj: Any) -> bool:
    """Code and bulk data, which have kinds of their own, and which a trial would fail on or take long over."""
    if issubclass(type(obj), type | types.FunctionType | types.ModuleType | weakref.ref):
        return True
    return not {"torch.Tensor", "torch.Module", "torch.Optimizer", "numpy.ndarray"}.isdisjoint(stock_names(type(obj)))


class _Trial(pickle.Pickler):
    left = 0

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in ATOMS:
            return None
        self.left -= 1
        return 0 if self.left < 0 or _is_left_out(obj) else None


def can_be_pickled(obj: Any, most: int = _MOST_TRIED) -> bool:
    """As far as its first `most` parts show."""
    trial = _Trial(types.SimpleNamespace(write=len), 5)
    trial.left = most
    try:
        trial.dump(obj)
    except Exception:  # pickling runs code of any kind
        return False
    return True


# Reading a class's source.


def _read_class(cls: type) -> _Class:
    is_dataset = "torch.Dataset" in stock_names(cls)
    bases = [base for base in reversed(cls.__mro__) if is_dataset or not is_library(str(base.__module__))]
    members = [(name, member) for base in bases for name, member in vars(base).items()]
    cached = [name for name, member in members if isinstance(member, functools.cached_property)]
    openings = [_Opening({name}, set(), set(), False) for name in cached]
    found = ((name, member.fget if isinstance(member, property) else member) for name, member in members)
    functions = [(name, function) for name, function in found if type(function) is types.FunctionType]
    seeks = hasattr(cls, "__getitem__") or any("seek" in function.__code__.co_names for _, function in functions)
    if all(name == "__init__" or _STORES.isdisjoint(function.__code__.co_code[::2]) for name, function in functions):
        return _Class(openings, {}, seeks)
    trees = [(name, tree) for name, function in functions if (tree := _tree_of(function))]
    methods = dict(trees)
    initial: dict[str, Any] = {}
    for name, tree in trees:
        if name == "__init__":
            initial.update(_assignments(tree))
        else:
            openings += _openings_in(tree, methods)
    return _Class(openings, initial, seeks)


def _tree_of(function: Any) -> ast.AST | None:
    try:
        source = inspect.getsource(function)
        return ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TypeError, ValueError):
        return None


def _own(node: ast.AST) -> str:
    """The `file` of `self.file`; empty for any other node."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return ""


def _assignments(tree: ast.AST) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.With | ast.For):
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            pairs: list[Any] = [(target, getattr(node, "value", None)) for target in targets]
            for target, value in pairs:
                if isinstance(target, ast.Tuple):
                    values = value.elts if isinstance(value, ast.Tuple) else [None] * len(target.elts)
                    pairs += zip(target.elts, values, strict=False)
                elif name := _own(target):
                    yield name, _constant(value)


def _constant(node: Any) -> Any:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return _UNSET
    return value if type(value) in ATOMS else _UNSET


def _branches(method: ast.AST) -> Iterator[tuple[list[Any], list[Any]]]:
    """What is tested, and what then may run or not."""
    for node in ast.walk(method):
        match node:
            case ast.If(test, body, other):
                yield [test], [method] if isinstance(body[-1], ast.Return) else [*body, *other]
            case ast.Try(body, handlers):
                yield body, handlers
            case ast.Assign(value=ast.BoolOp() | ast.IfExp()):
                yield [node.value], [node]


def _walk(trees: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _openings_in(method: ast.AST, methods: dict[str, ast.AST]) -> Iterator[_Opening]:
    local = {n.targets[0].id: n.value for n in ast.walk(method) if isinstance(n, ast.Assign) and _binds_a_name(n)}  # type: ignore[attr-defined]
    for tests, region in _branches(method):
        tests = [*tests, *(local[n.id] for n in _walk(tests) if isinstance(n, ast.Name) and n.id in local)]
        # A string may name an attribute, as in `hasattr(self, "file")`.
        tested = {_own(node) or (node.value if isinstance(node, ast.Constant) else "") for node in _walk(tests)}
        region = [*region, *(methods[name] for node in _walk(region) if (name := _own(node)) in methods)]
        assigned = {name for tree in region for name, _ in _assignments(tree)}
        items = (n for n in _walk(region) if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store))
        filled = {_own(item.value) for item in items if _own(item.value) in tested} - {""}
        by_key = not any(isinstance(node, ast.Subscript) for node in _walk(tests)) or isinstance(tests[0], ast.stmt)
        if filled or not assigned.isdisjoint(tested):
            yield _Opening(assigned, {name for name in assigned if name in tested}, filled, by_key)


def _binds_a_name(assignment: ast.Assign) -> bool:
    return isinstance(assignment.targets[0], ast.Name) and not any(map(_own, assignment.targets))
