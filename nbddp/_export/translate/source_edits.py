"""Edits source text without changing what it means. Pure; used by the exporting process."""

from __future__ import annotations

import ast
from collections.abc import Iterable


def commented(text: str) -> str:
    """Comment lines, whatever line breaks and control characters `text` holds."""
    lines = ("".join(c if c.isprintable() else " " for c in line.expandtabs()) for line in text.strip().splitlines())
    return "\n".join(f"# {line}".rstrip() for line in lines)


def indented(source: str) -> str:
    """One level deeper. The inside of a string that spans lines is data, and stays as it is."""
    inside: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            inside.update(range(node.lineno + 1, (node.end_lineno or 0) + 1))
    lines = enumerate(source.split("\n"), 1)
    return "\n".join(line if number in inside or not line.strip() else f"    {line}" for number, line in lines)


def beside(source: str, statement: ast.stmt, text: str) -> tuple[ast.stmt, str]:
    """For `replace_spans`: the change that runs `text` after a simple statement, or first in a loop's body."""
    if not isinstance(statement, ast.For):
        line, column, text = statement.end_lineno or 0, statement.end_col_offset or 0, f"; {text}"
    elif hasattr(first := statement.body[0], "body") or hasattr(first, "cases"):  # it must begin a line
        line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
        column = first.col_offset
        text += "\n" + source.split("\n")[line - 1][:column]
    else:
        line, column, text = first.lineno, first.col_offset, f"{text}; "
    return ast.Pass(lineno=line, col_offset=column, end_lineno=line, end_col_offset=column), text


def replace_spans(source: str, changes: Iterable[tuple[ast.stmt, str]]) -> str:
    """Put each text in the place of its statement."""
    lines = source.encode().split(b"\n")  # columns count bytes
    for node, text in sorted(changes, key=lambda change: (change[0].lineno, change[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        lines[first : last + 1] = [lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]]
    return b"\n".join(lines).decode()
