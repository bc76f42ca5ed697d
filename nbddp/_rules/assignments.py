"""Sees plain code assign to a per-rank variable. A scan cannot: writing an equal value leaves no trace.

`total = 0` must reset every rank's `total`, even if rank 0's was 0 already. `Instrumenter` puts a call beside each such
statement, so that only an assignment which really runs counts, and `Observer` is what those calls reach.
"""

from __future__ import annotations

import ast
import dis
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nbddp._objects.origins import is_library
from nbddp._objects.table import Table
from nbddp._protocol.records import ABSENT, Kind
from nbddp._rules import writes
from nbddp._rules.ledger import Ledger

#: Methods that overwrite all that their object holds.
_OVERWRITING = frozenset({"clear", "fill", "load_state_dict", "zero_grad", "zero_", "fill_", "copy_"})


@dataclass
class Observer:
    """Tells the ledger what the notebook has just assigned, or is about to. It only reads the table."""

    table: Table
    ledger: Ledger
    #: Takes names out of the ledger, so that the notebook's values are sent anew.
    forget: Callable[[Collection[str]], None]
    say: writes.Say

    def bound(self, name: str, value: Any) -> None:
        """After `name = value`."""
        if id(value) in self.table.keys:
            writes.name_assigned(self.ledger, name)
        else:
            self.forget([name])

    def stored(self, owner: Any, attribute: str) -> None:
        """After `owner.attribute = ...` or `owner["attribute"] = ...`."""
        key = self.table.keys.get(id(owner))
        if key is None:
            return
        if self.ledger.notebook.get(key, ABSENT).kind in (Kind.OBJECT, Kind.DICT):
            writes.attributes_assigned(self.ledger, key, [attribute], self.say)
        else:
            writes.contents_assigned(self.ledger, key, deep=False)

    def overwriting(self, owner: Any) -> None:
        """Before `owner.clear()` and its like."""
        if key := self.table.keys.get(id(owner)):
            writes.contents_assigned(self.ledger, key, deep=True)

    def calling(self, owner: Any, method: str) -> None:
        """Before `owner.method()`, or `owner()`. A function of the user's with no branch makes all its assignments."""
        function = getattr(type(owner), method, None) if method else owner
        if not isinstance(function, types.FunctionType) or is_library(function.__module__):
            return
        steps = list(dis.get_instructions(function))
        if any("JUMP" in step.opname or step.opname == "FOR_ITER" for step in steps):
            return
        # `self.count += 1` goes on from each rank's own value, and so resets nothing.
        read = {step.argval for step in steps if step.opname.startswith("LOAD_") and isinstance(step.argval, str)}

        def assigned_by(opname: str) -> set[str]:
            return {step.argval for step in steps if step.opname == opname} - read

        if function.__globals__ is self.table.namespace.variables:
            self.forget(assigned_by("STORE_GLOBAL") & self.ledger.names)
        key = self.table.keys.get(id(owner))
        if method and key:
            attributes = assigned_by("STORE_ATTR") & getattr(owner, "__dict__", {}).keys()
            writes.attributes_assigned(self.ledger, key, attributes, self.say)


@dataclass
class Instrumenter(ast.NodeTransformer):
    """Adds the calls to a cell's top-level statements. They keep the line numbers of what they stand beside."""

    #: The source of an expression that gives the `Observer`.
    observer: str
    #: Of a global name: whether the ranks have it, and whether it holds a function.
    is_shared: Callable[[str], bool]
    is_function: Callable[[str], bool]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            return node
        self.generic_visit(node)
        match node:
            case ast.Expr(ast.Call(callee)):  # ours comes first, so that it stays the cell's last expression
                return [*self._statements(node, self.before_call(callee)), node]
            case ast.For(target):
                node.body[:0] = self._statements(node, self.after_assignment([target]))
            case ast.Assign(targets):
                return [node, *self._statements(node, self.after_assignment(targets))]
            case ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()):
                return [node, *self._statements(node, self.after_assignment([target]))]
        return node

    def before_call(self, callee: ast.expr) -> Iterator[str]:
        match callee:
            case ast.Attribute(owner, method) if method in _OVERWRITING and self._is_shared_path(owner):
                yield f"overwriting({ast.unparse(owner)})"
            case ast.Attribute(ast.Name(owner), method) if self.is_shared(owner):
                yield f"calling({owner}, {method!r})"
            case ast.Name(function) if self.is_function(function):
                yield f"calling({function}, '')"

    def after_assignment(self, targets: Iterable[ast.expr]) -> Iterator[str]:
        for target in targets:
            match target:
                case ast.Tuple(members) | ast.List(members):
                    yield from self.after_assignment(members)
                case ast.Name(name) if self.is_shared(name):
                    yield f"bound({name!r}, {name})"
                case ast.Attribute(owner, attribute) if self._is_shared_path(owner):
                    yield f"stored({ast.unparse(owner)}, {attribute!r})"
                case ast.Subscript(owner, index) if self._is_shared_path(owner):
                    item = str(index.value) if isinstance(index, ast.Constant) else ""
                    yield f"stored({ast.unparse(owner)}, {item!r})"

    def _is_shared_path(self, node: ast.expr) -> bool:
        """Whether it is a path such as `a.b['c']`, which can be followed again to no effect, from a shared name."""
        match node:
            case ast.Attribute(inner) | ast.Subscript(inner, ast.Constant()):
                return self._is_shared_path(inner)
        return isinstance(node, ast.Name) and self.is_shared(node.id)

    def _statements(self, beside: ast.stmt, calls: Iterable[str]) -> list[ast.stmt]:
        statements = [ast.parse(f"{self.observer}.{call}").body[0] for call in calls]
        for statement in statements:
            for node in ast.walk(statement):
                ast.copy_location(node, beside)
        return statements
