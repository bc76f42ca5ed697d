"""Reads the notation of `sets`, in the script's process that plays the notebook.

A write of the value that was there already leaves nothing for a scan to find. A kernel sees such writes by adding calls
to a cell's code. A script names them, and they reach the same `Observer` from here. `nbddp.script` has the notation.
"""

from __future__ import annotations

import ast
import functools
import logging

from nbddp._rules import writes
from nbddp._rules.assignments import Instrumenter, Observer

_log = logging.getLogger(__name__)

_OBSERVER = "__nbddp_observer__"


def tell(observer: Observer, path: str) -> None:
    variables = observer.table.namespace.variables
    name, dot, rest = path.partition(".")
    if name.isidentifier() and rest in ("", "*"):
        observer.forget([name])
        key = observer.table.keys.get(id(variables.get(name)))
        if dot and key:
            writes.contents_assigned(observer.ledger, key, deep=rest == "*")
        return
    for call in _calls_for(path):
        try:
            eval(call, variables, {_OBSERVER: observer})
        except (NameError, AttributeError, LookupError):  # the cell has removed it since, and a scan sees that
            _log.debug("%s is gone", path, exc_info=True)


@functools.cache
def _calls_for(path: str) -> list[str]:
    written = ast.parse(path, mode="eval").body
    finder = Instrumenter(_OBSERVER, is_shared=lambda name: True, is_function=lambda name: True)
    calls = finder.before_call(written.func) if isinstance(written, ast.Call) else finder.after_assignment([written])
    return [f"{_OBSERVER}.{call}" for call in calls]
