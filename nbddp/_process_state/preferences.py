"""Library settings that the ranks take from the notebook, so that they print, plot and log as a plain cell would.

They go one way: libraries change these as they are imported on a rank, which is no reason to change the notebook's.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from nbddp._objects.origins import is_library

_PANDAS = tuple(
    f"display.{name}" for name in ("max_rows", "min_rows", "max_columns", "max_colwidth", "width", "precision")
)
_installed: list[tuple[logging.Logger, logging.Handler]] = []


def _logging(_: Any) -> Any:
    found = {}
    others = [item for item in logging.root.manager.loggerDict.items() if item[0][:5] != "torch"]
    for name, logger in [("", logging.root), *others]:
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers):
            top = name.partition(".")[0]
            own = top not in sys.modules or not is_library(top)
            handlers = [_handler(handler) for handler in logger.handlers if own]
            found[name] = (logger.level, logger.propagate if own else None, [h for h in handlers if h])
    return found


def _handler(handler: Any) -> Any:
    form = (handler.formatter._fmt, handler.formatter.datefmt) if type(handler.formatter) is logging.Formatter else ()
    if isinstance(handler, logging.FileHandler):
        import fcntl

        if handler.stream:  # opened with "w", it would write over the lines that the ranks add
            fcntl.fcntl(handler.stream, fcntl.F_SETFL, os.O_APPEND)
        return handler.baseFilename, handler.level, form
    if type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        return handler.stream is sys.stdout, handler.level, form
    return None


def _set_logging(_: Any, loggers: Any) -> None:
    while _installed:
        logger, handler = _installed.pop()
        logger.removeHandler(handler)
        handler.close()
    for name, (level, propagate, handlers) in loggers.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate = logger.propagate if propagate is None else propagate
        for target, own_level, form in handlers:
            with contextlib.suppress(OSError, ValueError):  # on another machine, the folder may not be there
                stream = sys.stdout if target else sys.stderr
                handler = logging.FileHandler(target) if isinstance(target, str) else logging.StreamHandler(stream)
                handler.setLevel(own_level)
                handler.setFormatter(logging.Formatter(*form))
                logger.addHandler(handler)
                _installed.append((logger, handler))


def _warning_filters(_: Any) -> Any:
    return [entry for entry in warnings.filters if entry[2].__module__ == "builtins"]


def _set_warning_filters(_: Any, filters: Any) -> None:
    others = [entry for entry in warnings.filters if entry[2].__module__ != "builtins"]
    warnings.resetwarnings()
    warnings.filters[:] = [*others, *filters]  # type: ignore[index]


def _numpy(numpy: Any) -> Any:
    return {
        key: value for key, value in numpy.get_printoptions().items() if value is not None and key != "formatter"
    }, numpy.geterr()


def _set_numpy(numpy: Any, value: Any) -> None:
    numpy.set_printoptions(**value[0])
    numpy.seterr(**value[1])


def _matplotlib(matplotlib: Any) -> Any:
    return {key: value for key, value in dict.items(matplotlib.rcParams) if key not in ("backend", "interactive")}


#: By module: how to read its settings, and how to set them.
PREFERENCES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "logging": (_logging, _set_logging),
    "warnings": (_warning_filters, _set_warning_filters),
    "sys": (lambda _: sys.getrecursionlimit(), lambda _, limit: sys.setrecursionlimit(limit)),
    "numpy": (_numpy, _set_numpy),
    "torch._tensor_str": (
        lambda module: vars(module.PRINT_OPTS),
        lambda module, own: vars(module.PRINT_OPTS).update(own),
    ),
    "pandas": (
        lambda pandas: {key: pandas.get_option(key) for key in _PANDAS},
        lambda pandas, own: [pandas.set_option(*item) for item in own.items()],
    ),
    "matplotlib": (_matplotlib, lambda matplotlib, own: dict.update(matplotlib.rcParams, own)),
    "sklearn": (lambda sklearn: sklearn.get_config(), lambda sklearn, own: sklearn.set_config(**own)),
}
