"""Makes tqdm's bars, nested and notebook ones included, one line that the supervisor can recognise."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import weakref
from typing import Any

from nbddp._compat.import_hooks import when_imported
from nbddp._protocol.conventions import LIVE_BAR

_open: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by depth


def install() -> None:
    when_imported("tqdm.std", _adapt)
    when_imported("tqdm.notebook", _adapt_notebook)


def forget() -> None:
    _open.clear()


def texts() -> list[str]:
    return [_text(bar)[:200] for _, bar in sorted(_open.items())]


def progress() -> tuple[float | None, float | None]:
    """How far the outermost bar is, and the innermost one's rate."""
    bars = [bar.format_dict for _, bar in sorted(_open.items())]
    if not bars:
        return None, None
    outer, inner = bars[0], bars[-1]
    rate = inner["rate"] or (inner["n"] / inner["elapsed"] if inner["elapsed"] else None)
    return (float(min(outer["n"] / outer["total"], 1.0)) if outer["total"] else None), rate and float(rate)


def _on_console(bar: Any) -> bool:
    try:
        return bar.fp.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False


def _text(bar: Any) -> str:
    return " ".join(str(bar).split("\n"))


def _adapt(module: Any) -> None:
    display, close, clear = module.tqdm.display, module.tqdm.close, module.tqdm.clear

    def show(bar: Any, msg: str | None = None, pos: int | None = None) -> Any:
        if not _on_console(bar):
            return vars(bar).get("_nbddp_closing") or display(bar, msg, pos)
        _open[abs(bar.pos)] = bar
        line = "  ▸  ".join(_text(each) for _, each in sorted(_open.items()))
        os.write(2, f"{LIVE_BAR}{line[:900]}\n".encode(errors="replace"))  # one write, so that it arrives whole
        return True

    def finish(bar: Any) -> None:
        if getattr(bar, "disable", True) or not _on_console(bar):
            close(bar)
            return
        depth, shown = abs(bar.pos), _open.get(abs(bar.pos)) is bar
        stream, bar.fp, bar._nbddp_closing = bar.fp, io.StringIO(), True  # tqdm's own closing moves the cursor
        close(bar)
        bar.fp = stream
        if shown:
            del _open[depth]
            if bar.leave or (bar.leave is None and depth == 0):
                with contextlib.suppress(OSError, ValueError):
                    sys.stderr.write(f"\r{_text(bar)}\n")

    module.tqdm.display, module.tqdm.close = show, finish
    module.tqdm.clear = lambda bar, nolock=False: None if _on_console(bar) else clear(bar, nolock)


def _adapt_notebook(module: Any) -> None:
    """A rank has no front end for a widget to live in."""
    plain = sys.modules["tqdm.std"].tqdm

    class tqdm_notebook(plain):  # type: ignore[misc,valid-type]
        def __init__(self, *args: Any, display: bool = True, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "ncols": None})

    tqdm_notebook.__module__, tqdm_notebook.__qualname__ = module.__name__, "tqdm_notebook"
    module.tqdm = module.tqdm_notebook = tqdm_notebook
