"""Makes tqdm's bars on a rank, nested and notebook ones included, one line that the supervisor can recognise.

tqdm is adapted when it is imported, and never imported for that. A bar that writes to a file is left alone.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import weakref
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.import_hooks import when_imported

_open: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by depth

ONE_LINE = Feature(
    "Showing progress bars",
    "tqdm",
    "bars print line after line, and the dashboard shows no progress",
    needs=[f"tqdm.std:tqdm.{name}" for name in ("display", "close", "clear")],
)


def install(prefix: str) -> None:
    """`prefix` begins each line of a bar that is still moving."""
    replacements: list[Any] = [functools.partial(_display, prefix), functools.partial(_close, prefix), _clear]
    when_imported("tqdm.std", lambda _: ONE_LINE.install(dict(zip(ONE_LINE.needs, replacements, strict=True))))
    when_imported("tqdm.notebook", _adapt_notebook)


def forget() -> None:
    _open.clear()


def progress() -> tuple[float | None, float | None]:
    """How far the outermost bar is, and the innermost one's rate."""
    bars = [bar.format_dict for _, bar in sorted(_open.items())]
    if not bars:
        return None, None
    outer, inner = bars[0], bars[-1]
    rate = inner["rate"] or (inner["n"] / inner["elapsed"] if inner["elapsed"] else None)
    share = float(min(outer["n"] / outer["total"], 1.0)) if outer["total"] else None
    return share, rate and float(rate)


def _on_console(bar: Any) -> bool:
    try:
        return bar.fp.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False


def _text(bar: Any) -> str:
    return " ".join(str(bar).split("\n"))


def _display(prefix: str, original: Any, bar: Any, msg: str | None = None, pos: int | None = None) -> Any:
    if not _on_console(bar):
        return vars(bar).get("_nbddp_closing") or original(bar, msg, pos)
    _open[abs(bar.pos)] = bar
    _draw(prefix)
    return True


def _draw(prefix: str) -> None:
    line = "  ▸  ".join(_text(each) for _, each in sorted(_open.items()))
    os.write(2, f"{prefix}{line[:900]}\n".encode(errors="replace"))  # one write, so that it arrives whole


def _close(prefix: str, original: Any, bar: Any) -> None:
    if getattr(bar, "disable", True) or not _on_console(bar):
        original(bar)
        return
    depth, shown = abs(bar.pos), _open.get(abs(bar.pos)) is bar
    stream, bar.fp, bar._nbddp_closing = bar.fp, io.StringIO(), True  # tqdm's own closing moves the cursor
    original(bar)
    bar.fp = stream
    if shown:
        del _open[depth]
        with contextlib.suppress(OSError, ValueError):
            if bar.leave or (bar.leave is None and depth == 0):
                sys.stderr.write(f"\r{_text(bar)}\n")
            else:
                _draw(prefix)


def _clear(original: Any, bar: Any, nolock: bool = False) -> None:
    if not _on_console(bar):
        original(bar, nolock)


def _adapt_notebook(module: Any) -> None:
    """A rank has no front end for a widget to live in."""
    plain = sys.modules["tqdm.std"].tqdm

    class tqdm_notebook(plain):  # type: ignore[misc,valid-type]
        def __init__(self, *args: Any, display: bool = True, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "ncols": None})

    tqdm_notebook.__module__, tqdm_notebook.__qualname__ = module.__name__, "tqdm_notebook"
    module.tqdm = module.tqdm_notebook = tqdm_notebook
