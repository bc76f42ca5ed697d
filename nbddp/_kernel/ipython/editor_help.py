"""Tab and Shift-Tab in a `%%ddp` cell."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from IPython.core import completer

from nbddp._compat.patching import around
from nbddp._objects.table import PROVIDED

_MAGIC = re.compile(r"(?:\s*#.*\n)*\s*%%ddp\b")


def install(shell: Any, undo: contextlib.ExitStack) -> None:
    def inspect(original: Callable[..., Any], code: str, cursor: int, *args: Any, **kwargs: Any) -> Any:
        """IPython reads the name without its percent signs, and then prefers the line magic."""
        lines, match = shell.magics_manager.magics["line"], _MAGIC.match(code)
        with contextlib.ExitStack() as hidden:
            if match and cursor <= match.end() + 1 and "ddp" in lines:
                hidden.callback(lines.update, ddp=lines.pop("ddp"))
            return original(code, cursor, *args, **kwargs)

    if hasattr(shell, "kernel"):
        undo.callback(around(shell.kernel, "do_inspect", inspect))
    if hasattr(completer, "context_matcher"):  # before IPython 8.6, a matcher sees only its line
        matcher = completer.context_matcher(identifier="nbddp")(_given_names)
        shell.Completer.custom_matchers.append(matcher)
        undo.callback(shell.Completer.custom_matchers.remove, matcher)


def _given_names(context: Any) -> Any:
    names = (*PROVIDED, "nbddp") if context.token and _MAGIC.match(context.full_text) else ()
    found = [completer.SimpleCompletion(name, type="instance") for name in names if name.startswith(context.token)]
    return {"completions": found, "suppress": False}
