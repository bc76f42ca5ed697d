"""Turns the text of a `%%ddp` cell into Python whose lines keep their numbers, or refuses it before anything runs."""

from __future__ import annotations

import ast
import builtins
import re
import sys
import textwrap
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

from nbddp._compat import kernel_shell
from nbddp._errors import NbddpError
from nbddp._kernel.run import places
from nbddp._objects import names
from nbddp._protocol.conventions import RANK_MAGICS

_FIRST_LINE = "# %%ddp\n"
_CELL_MAGIC = re.compile(r"\A((?:\s*(?:#.*)?\n)*)%%(\w+)(.*)")
_numbers: dict[str, int] = {}
places.cell_numbers.insert(0, _numbers)


class SyntaxError(NbddpError):
    """Named like the built-in, for which IPython would show nbddp's frames."""


@dataclass
class Source:
    text: str
    file: str
    tree: ast.Module
    names: names.Names
    #: Its last expression is to be shown.
    has_result: bool
    #: See `Run.under`.
    under: list[str]


def read(shell: Any, cell: str) -> Source:
    body = textwrap.dedent(cell.replace("\r\n", "\n"))
    under = []
    while (inner := _CELL_MAGIC.match(body)) and inner[2] in ("time", "capture"):
        under.append(inner[2] + inner[3])
        body = _CELL_MAGIC.sub(r"\1# %%\2", body)
    if inner and inner[2] not in ("timeit", "prun"):
        raise NbddpError(f"%%{inner[2]} cannot run on the ranks. Put it above %%ddp, or in a plain cell.")
    if inner:
        body = inner[1] + shell.transform_cell(body[inner.end(1) :])
    text = (_FIRST_LINE + body).removesuffix("\n") + "\n"
    if shell.input_transformers_post or not _is_python(text):  # IPython's tokenizer takes a millisecond
        text = shell.transform_cell(text)
    known = kernel_shell.cell_numbers(shell) or {}
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    typed = next((file for file in files if file in known), "")
    number = known.get(typed, shell.execution_count)
    file = shell.compile.cache(text, number)
    _numbers[file] = number
    places.as_typed.update({file: typed} if typed else {})
    try:
        tree = ast.parse(text, file)
        compile(tree, file, "exec", shell.compile.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (builtins.SyntaxError, ValueError) as error:
        raise SyntaxError(_describe(error, text)) from None
    magics = magics_in(tree) if "_magic(" in text else []
    for magic in magics:
        if magic not in RANK_MAGICS:
            raise NbddpError(f"%{magic} cannot run on the ranks. Put it in a plain cell.")
    used = names.of_cell(tree)
    used.dynamic |= "run" in magics and "('run', '-i " in text
    return Source(text, file, tree, used, _has_result(tree, text), under)


def _has_result(tree: ast.Module, text: str) -> bool:
    """Whether it ends in an expression with no semicolon after it."""
    if not tree.body or not isinstance(tree.body[-1], ast.Expr):
        return False
    last = tree.body[-1]
    line = text.encode().splitlines()[(last.end_lineno or 1) - 1]  # the offsets count bytes
    return not line[last.end_col_offset :].lstrip().startswith(b";")


def note_number(shell: Any, result: Any) -> None:
    """IPython 7 does not record which cell a file name stands for."""
    if kernel_shell.cell_numbers(shell) is None and getattr(result, "execution_count", None):
        text, number = result.info.raw_cell, result.execution_count
        _numbers[shell.compile.get_code_name(text, text, number)] = number


def _is_python(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(ast.parse(text))
    except (builtins.SyntaxError, ValueError):
        return False


def magics_in(tree: ast.AST) -> list[str]:
    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [ast.Constant(name), *_]):
                found.append(str(name))
    return found


def _describe(error: Exception, text: str) -> str:
    if not isinstance(error, builtins.SyntaxError) or not error.lineno:
        return str(error)
    line = [*text.split("\n"), ""][min(error.lineno - 1, text.count("\n") + 1)]
    return f"{error.msg}, on line {error.lineno} of the cell\n    {line}\n    {' ' * ((error.offset or 1) - 1)}^"
