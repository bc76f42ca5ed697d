"""Which names a cell works out from its rank or the number of ranks. In a pool of one, nothing else shows that.

It reads the source of the cell and of the user's helpers, so it is a guess, and is only for a notice.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from nbddp._objects.origins import is_library

_OF_RANK = frozenset({"rank", "local_rank", "world_size", "get_rank", "get_world_size", "shard", "RANK", "WORLD_SIZE"})
#: `x.to(rank)`, `DDP(model, device_ids=[rank])` and `gather(mine)` have the same value on any rank.
_SAME_FOR_ALL = frozenset({"to", "cuda", "device_ids", "gather", "mean", "prepare"})
_RESULT = "return"


def names(cell: ast.Module, variables: Mapping[str, Any]) -> set[str]:
    return _Flow(variables, {}).through(cell) - _OF_RANK - {_RESULT}


class _Flow:
    def __init__(self, variables: Mapping[str, Any], helpers: dict[int, bool]) -> None:
        self._variables, self._helpers = variables, helpers
        self._found = set(_OF_RANK)

    def through(self, code: ast.AST) -> set[str]:
        for node in ast.iter_child_nodes(code):
            match node:
                case ast.FunctionDef() | ast.ClassDef():
                    if self._gives_dependent(node, self._variables):
                        self._found |= {node.name, *[_RESULT] * isinstance(code, ast.ClassDef)}
                    continue
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                    for target in itertools.compress(targets, list(map(self._depends, values))):
                        self._found.update(_written(target))
                case ast.Assign(targets, value) if self._depends(value):
                    self._found.update(name for target in targets for name in _written(target))
                case ast.For(target, value) | ast.AnnAssign(target, value=value) if self._depends(value):
                    self._found.update(_written(target))
                case ast.Call(ast.Attribute(target, "append" | "extend"), [value]) if self._depends(value):
                    self._found.update(_written(target))
                case ast.Return(value) | ast.Yield(value) | ast.YieldFrom(value) if self._depends(value):
                    self._found.add(_RESULT)
            self.through(node)
        return self._found

    def _depends(self, value: ast.expr | None) -> bool:
        nodes = list(ast.walk(value)) if value else []
        words = {word for node in nodes for _, word in ast.iter_fields(node) if isinstance(word, str)}
        called = (self._resolve(node.func) for node in nodes if isinstance(node, ast.Call))
        return words.isdisjoint(_SAME_FOR_ALL) and (not words.isdisjoint(self._found) or any(map(self._helps, called)))

    def _resolve(self, path: ast.expr) -> Any:
        if isinstance(path, ast.Attribute):
            return inspect.getattr_static(self._resolve(path.value), path.attr, None)
        return self._variables.get(path.id) if isinstance(path, ast.Name) else None

    def _helps(self, helper: Any) -> bool:
        """Whether it is a function or a class of the user's, whose result depends on the rank."""
        function = vars(helper).get("__init__") if isinstance(helper, type) else helper
        if not inspect.isfunction(function) or is_library(function.__module__ or "builtins"):
            return False
        if id(function) not in self._helpers:
            self._helpers[id(function)] = False  # it may call itself
            try:
                definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
            except (OSError, SyntaxError):
                return False
            self._helpers[id(function)] = self._gives_dependent(definition, function.__globals__)
        return self._helpers[id(function)]

    def _gives_dependent(self, definition: ast.AST, variables: Mapping[str, Any]) -> bool:
        return not _Flow(variables, self._helpers).through(definition).isdisjoint([_RESULT, "self"])


def _written(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(name):
            yield name
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Starred(inner):
            yield from _written(inner)
        case ast.Tuple(members) | ast.List(members):
            yield from (name for member in members for name in _written(member))
