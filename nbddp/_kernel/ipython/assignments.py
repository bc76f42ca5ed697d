"""Sees a plain cell assign to a per-rank variable. Writing an equal value leaves no other trace.

Such statements get a mark beside them, which calls back here as the cell runs.
"""

from __future__ import annotations

import ast
import dis
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbddp._kernel.variables.notebook_side import Shared
from nbddp._kernel.variables.outbound import Outbound
from nbddp._objects.origins import is_library
from nbddp._protocol.records import Kind, Trait
from nbddp._rules.ledger import EVERY

_OVERWRITING = frozenset({"clear", "fill", "load_state_dict", "zero_grad"})
#: What the marks call.
current: Marker | None = None


class Marker(ast.NodeTransformer):
    def __init__(self, shared: Shared, outbound: Outbound) -> None:
        global current
        self._shared, self._outbound, current = shared, outbound, self

    def assigned(self, name: str | None, obj: Any, deep: bool, attribute: str | None) -> None:
        """The notebook has assigned this, perhaps the very value that it had: the ranks' own values give way."""
        shared = self._shared
        if name is not None and (key := shared.table.keys.get(id(obj))) is None:
            shared.forget([name])
        elif (
            (key := shared.table.keys.get(id(obj), 0)) in shared.ledger.base
            and attribute is not None
            and shared.ledger.base[key].kind in (Kind.OBJECT, Kind.DICT)
        ):
            self._outbound.assign_attributes(key, [attribute])
        elif key := shared.table.keys.get(id(obj)):
            bulk = shared.ledger.base.get(key) and shared.ledger.base[key].kind in (Kind.TENSOR, Kind.VIEW)
            skip = (
                (lambda record: record.traits & Trait.TRAINABLE)
                if name and not any(shared.ledger.shelved.values())
                else None
            )
            keys = shared.ledger.reach([name or key], EVERY, names=False, stop=skip) if deep or bulk else [key]
            shared.ledger.level(keys)

    def calling(self, owner: Any, name: str) -> None:
        """A notebook function with no branch in it, such as a meter's `reset`, makes every assignment that it has."""
        shared = self._shared
        function = getattr(type(owner), name, None) if name else owner
        if not isinstance(function, types.FunctionType) or is_library(function.__module__):
            return
        steps = list(dis.get_instructions(function))
        if any("JUMP" in step.opname or step.opname == "FOR_ITER" for step in steps):
            return
        read = {step.argval for step in steps if step.opname.startswith("LOAD_") and isinstance(step.argval, str)}
        if function.__globals__ is shared.namespace.variables:
            shared.forget(
                ({step.argval for step in steps if step.opname == "STORE_GLOBAL"} - read) & shared.ledger.names
            )
        if name and (key := shared.table.keys.get(id(owner))):
            stored = {step.argval for step in steps if step.opname == "STORE_ATTR"} - read
            self._outbound.assign_attributes(key, stored & getattr(owner, "__dict__", {}).keys())

    def _is_shared(self, node: ast.AST) -> bool:
        root = _root(node)
        return root is not None and root in self._shared.ledger.names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            return node
        self.generic_visit(node)
        if (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and isinstance(node.value.func, ast.Attribute)
        ):
            method = node.value.func
            if (method.attr in _OVERWRITING or method.attr in ("zero_", "fill_", "copy_")) and self._is_shared(
                method.value
            ):
                return [_mark(node, None, method.value, True), node]  # before it, so that it stays the last expression
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            callee = node.value.func
            if isinstance(callee, ast.Attribute) and isinstance(callee.value, ast.Name) and self._is_shared(callee):
                return [_statement(node, f"calling({callee.value.id}, {callee.attr!r})"), node]
            if isinstance(callee, ast.Name) and isinstance(self._shared.namespace.get(callee.id), types.FunctionType):
                return [_statement(node, f"calling({callee.id}, '')"), node]
        if isinstance(node, ast.For):
            node.body[:0] = self._marks(node, [node.target])
        elif isinstance(node, ast.Assign):
            return [node, *self._marks(node, node.targets)]
        elif isinstance(node, ast.AugAssign) or (isinstance(node, ast.AnnAssign) and node.value):
            return [node, *self._marks(node, [node.target])]
        return node

    def _marks(self, statement: ast.stmt, targets: Iterable[ast.expr]) -> Iterator[ast.stmt]:
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                yield from self._marks(statement, target.elts)
            elif isinstance(target, ast.Name) and self._is_shared(target):
                yield _mark(statement, target.id, target, True)
            elif isinstance(target, ast.Attribute | ast.Subscript) and self._is_shared(target.value):
                yield _mark(
                    statement,
                    None,
                    target.value,
                    False,
                    str(getattr(target, "attr", getattr(getattr(target, "slice", None), "value", ""))),
                )


def _mark(at: ast.stmt, name: str | None, value: ast.expr, deep: bool, attribute: str | None = None) -> ast.stmt:
    return _statement(at, f"assigned({name!r}, {ast.unparse(value)}, {deep}, {attribute!r})")


def _statement(at: ast.stmt, call: str) -> ast.stmt:
    mark = ast.parse(f"__import__({__name__!r}, fromlist=['_']).current.{call}").body[0]
    for node in ast.walk(mark):
        ast.copy_location(node, at)
    return mark


def _root(node: ast.AST) -> str | None:
    """The name at the start of a path such as `a.b['c']`, if following the path again has no effect."""
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
