"""Names a plain cell's writes to older variables, in the notation of `sets`. Pure; used by the exporting process.

These are the statements that a kernel would mark as they run. One that is sure to run goes in the cell's `sets`, which
is read when the cell ends. Any other is followed by a call of `script.wrote`, so that it counts only if it does run.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Set

from nbddp._export.translate.effects import root
from nbddp._export.translate.usage import Usage, at_top_level
from nbddp._rules.observed import OVERWRITING

_IN_PLACE = OVERWRITING | {"zero_", "fill_", "copy_"}


def find(tree: ast.Module, usage: Usage, uses: Set[str]) -> tuple[set[str], dict[ast.stmt, list[str]]]:
    """The paths for `sets`, and those that follow a statement."""
    certain: set[str] = set()
    beside: dict[ast.stmt, list[str]] = {}
    for statement in at_top_level(tree):
        for written in _written(statement, uses, usage.global_setters):
            is_name = isinstance(written, ast.Name)
            if is_name and root(written) in usage.binds:  # the plan lists those itself
                continue
            assert isinstance(statement, ast.stmt)
            # By the end of a cell that binds a name in it, a path may lead to another object.
            names = {node.id for node in ast.walk(written) if isinstance(node, ast.Name)}
            if statement in tree.body and not is_name and names.isdisjoint(usage.writes):
                certain.add(_text(written))
            else:
                beside.setdefault(statement, []).append(_text(written))
    return certain, beside


def _written(statement: ast.AST, uses: Set[str], setters: Set[str]) -> Iterator[ast.expr]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, method) as callee)) if method in _IN_PLACE and _is_path(
            owner, uses
        ):
            yield ast.Call(callee, [], [])
        case ast.Expr(ast.Call(ast.Name(function) as callee)) if function in setters:
            yield ast.Call(callee, [], [])
        case ast.Assign(targets):
            yield from _assigned(targets, uses)
        case ast.For(target) | ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()):
            yield from _assigned([target], uses)


def _assigned(targets: list[ast.expr], uses: Set[str]) -> Iterator[ast.expr]:
    for target in targets:
        if isinstance(target, ast.Tuple | ast.List):
            yield from _assigned(target.elts, uses)
        elif _is_path(target, uses):
            yield target
        elif isinstance(target, ast.Subscript) and _is_path(target.value, uses):
            yield ast.Subscript(target.value, ast.Slice())


def _is_path(node: ast.expr, uses: Set[str]) -> bool:
    """Whether it is such as `a.b['c'][d]`, from an older variable."""
    match node:
        case ast.Attribute(inner) | ast.Subscript(inner, ast.Constant() | ast.Name()):
            return _is_path(inner, uses)
    return isinstance(node, ast.Name) and node.id in uses


def _text(written: ast.expr) -> str:
    """Spaces part the paths, and can only be inside a key's quotes."""
    return ast.unparse(written).replace(" ", "\\x20")
