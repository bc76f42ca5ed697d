"""Runs a cell's source in the rank's namespace, as IPython would.

It may be run a few statements at a time, so that memory is freed between them. The cell's code cannot tell.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import functools
import inspect
import os
import re
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from IPython.display import display
from IPython.utils.capture import capture_output

from nbddp import _host
from nbddp._protocol import messages as m

_DEBUGS = re.compile(r"(?m)^[^#\n]*\b(breakpoint|set_trace)\b")


def run_cell(order: m.Run, namespace: dict[str, Any], after_unbinding: Callable[[list[str]], None]) -> Any:
    """Returns the value of the last expression. `after_unbinding` is told which names a statement has let go of."""
    tree = ast.parse(order.source, order.file)
    flags = order.future_flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with contextlib.ExitStack() as magics:
        for line in order.under:
            name, *words = line.partition("#")[0].split()
            magics.enter_context(_timed() if name == "time" else _captured(words, namespace))
        for statements, names in _stretches(tree.body, may_debug=_DEBUGS.search(order.source) is not None):
            if isinstance(statements[0], ast.Expr) and isinstance(statements[0].value, ast.Constant):
                statements.insert(0, ast.copy_location(ast.Pass(), statements[0]))  # it is not a docstring
            _evaluate(compile(ast.Module(statements, []), order.file, "exec", flags, dont_inherit=True), namespace)
            after_unbinding(names)
        if isinstance(last, ast.Expr):
            code = compile(ast.Expression(last.value), order.file, "eval", flags, dont_inherit=True)
            value = _evaluate(code, namespace)
            if not any(line.startswith("capture") and "--no-display" not in line for line in order.under):
                return value
            if value is not None and "@result" in order.roots:
                display(value)
    return None


def _stretches(body: list[ast.stmt], may_debug: bool) -> Iterator[tuple[list[ast.stmt], list[str]]]:
    """Runs of statements, cut where GPU memory may have become free. On the CPU only `del` is worth a cut."""
    cuts: tuple[type, ...] = (ast.stmt,) if _host.current.device != "cpu" else (ast.Delete,)
    if may_debug:
        cuts = ()  # stepping would stop at each seam
    stretch: list[ast.stmt] = []
    for statement in body:
        stretch.append(statement)
        if isinstance(statement, cuts):
            targets = getattr(statement, "targets", ())
            yield stretch, [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
            stretch = []
    if stretch:
        yield stretch, []


def _evaluate(code: CodeType, namespace: dict[str, Any]) -> Any:
    value = eval(code, namespace)
    return run_coroutine(value) if code.co_flags & inspect.CO_COROUTINE else value


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for the rank's life, so that a task made in one cell can be awaited in the next."""
    return asyncio.new_event_loop()


def run_coroutine(coroutine: Any) -> Any:
    task = _loop().create_task(coroutine)
    try:
        return _loop().run_until_complete(task)
    finally:
        task.cancel()


@contextlib.contextmanager
def _captured(words: list[str], namespace: dict[str, Any]) -> Iterator[None]:
    with capture_output(*(f"--no-{what}" not in words for what in ("stdout", "stderr", "display"))) as captured:
        namespace.update((name, captured) for name in words if name.isidentifier())
        yield


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    start, wall = os.times(), time.perf_counter()
    yield
    user, system = os.times().user - start.user, os.times().system - start.system
    print(f"CPU times: user {user:.3g} s, sys: {system:.3g} s, total: {user + system:.3g} s")
    print(f"Wall time: {time.perf_counter() - wall:.3g} s")
