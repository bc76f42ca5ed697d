"""Reads the notation of `sets`, in the script's process that plays the notebook.

A write of the value that was there already leaves nothing for a scan to find. Tensors and attributes are watched, as in
a kernel. What a kernel sees by marking a cell's code, a script names. `nbddp.script` has the notation.
"""

from __future__ import annotations

import ast
import functools
import inspect
from typing import Any

from nbddp._objects.table import UNBOUND
from nbddp._rules import writes
from nbddp._rules.ledger import EVERY
from nbddp._rules.observed import OVERWRITING, Observer, is_array, is_tensor


def tell(observer: Observer, path: str) -> None:
    variables = observer.table.namespace.variables
    name, dot, rest = path.partition(".")
    if name.isidentifier() and rest in ("", "*"):
        observer.forget([name])
        key = observer.table.keys.get(id(variables.get(name)))
        if dot and key:
            deep = rest == "*" or is_tensor(variables[name]) or is_array(variables[name])
            writes.overwritten(observer.ledger, observer.ledger.reach([key], EVERY, names=False) if deep else {key})
        return
    match _parsed(path):
        case ast.Attribute(owner, attribute):
            observer.set_attribute(_follow(owner, variables), attribute)
        case ast.Subscript(owner, index):
            observer.set_item(_follow(owner, variables), _follow(index, variables))
        case ast.Call(ast.Name(function)):
            for name in observer.sure_writes(variables.get(function)):
                observer.bound(name)
        case ast.Call(ast.Attribute(owner, method)):
            found = _follow(owner, variables)
            if method in OVERWRITING or (is_tensor(found) and method in ("zero_", "fill_", "copy_")):
                observer.called(found, "fill")


@functools.cache
def _parsed(path: str) -> ast.expr:
    return ast.parse(path, mode="eval").body


def _follow(path: ast.expr, variables: dict[str, Any]) -> Any:
    """What it leads to, without running the user's properties again. `UNBOUND` if it leads nowhere any more."""
    match path:
        case ast.Name(name):
            return variables.get(name, UNBOUND)
        case ast.Constant(value):
            return value
        case ast.Slice():
            return slice(None)
        case ast.Attribute(inner, name):
            owner = _follow(inner, variables)
            return (
                UNBOUND
                if isinstance(inspect.getattr_static(owner, name, None), property)
                else getattr(owner, name, UNBOUND)
            )
        case ast.Subscript(inner, index):
            owner, key = _follow(inner, variables), _follow(index, variables)
            if isinstance(owner, dict) and key.__hash__:
                return dict.get(owner, key, UNBOUND)
            if isinstance(owner, list | tuple) and type(key) is int and -len(owner) <= key < len(owner):
                return owner[key]
    return UNBOUND
