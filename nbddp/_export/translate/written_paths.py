"""Names a plain cell's writes to older variables, in the notation of `sets`. Pure; used by the exporting process.

These are the statements that a kernel would watch as they run. One that is sure to run goes in the cell's `sets`, which
is read when the cell ends. Any other is followed by a call of `script.wrote`, so that it counts only if it does run.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Set

from nbddp._export.translate.effects import root
from nbddp._export.translate.usage import Usage, at_top_level
from nbddp._rules.assignments import Instrumenter


def find(tree: ast.Module, usage: Usage, uses: Set[str]) -> tuple[set[str], dict[ast.stmt, list[str]]]:
    """The paths for `sets`, and those that follow a statement."""
    watcher = Instrumenter("", is_shared=uses.__contains__, is_function=usage.global_setters.__contains__)
    certain: set[str] = set()
    beside: dict[ast.stmt, list[str]] = {}
    for statement in at_top_level(tree):
        for written in _written(statement, watcher):
            is_name = isinstance(written, ast.Name)
            if is_name and root(written) in usage.binds:  # the plan lists those itself
                continue
            assert isinstance(statement, ast.stmt)
            # By the end of a cell that binds its first name, a path may lead to another object.
            if statement in tree.body and not is_name and root(written) not in usage.writes:
                certain.add(_text(written))
            else:
                beside.setdefault(statement, []).append(_text(written))
    return certain, beside


def _written(statement: ast.AST, watcher: Instrumenter) -> Iterator[ast.expr]:
    match statement:
        case ast.Expr(ast.Call(callee)) if any(watcher.before_call(callee)):
            yield ast.Call(callee, [], [])
        case ast.Assign(targets):
            yield from _assigned(targets, watcher)
        case ast.For(target) | ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()):
            yield from _assigned([target], watcher)


def _assigned(targets: list[ast.expr], watcher: Instrumenter) -> Iterator[ast.expr]:
    for target in targets:
        if isinstance(target, ast.Tuple | ast.List):
            yield from _assigned(target.elts, watcher)
        elif any(watcher.after_assignment([target])):
            computed = isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant)
            yield ast.Subscript(target.value, ast.Slice()) if computed else target  # type: ignore[attr-defined]


def _text(written: ast.expr) -> str:
    """Spaces part the paths, and can only be inside a key's quotes."""
    return ast.unparse(written).replace(" ", "\\x20")
