"""Reads the notebook's loggers and warning filters, and sets a rank's to match. Two rows of the setting table.

A rank keeps the handlers that it or a library added: only those that came from the notebook are ever replaced.
"""

from __future__ import annotations

import logging
import os
import sys
from typing import Any, NamedTuple

from nbddp._objects.origins import is_library

_installed: list[tuple[logging.Logger, logging.Handler]] = []


class _Handler(NamedTuple):
    #: "stdout", "stderr", or a file's absolute path.
    target: str
    level: int
    formatter: logging.Formatter | None


class _Logger(NamedTuple):
    level: int
    #: None for a library's logger. Only its level is sent, since the library sets up the rest on each rank.
    propagate: bool | None
    handlers: list[_Handler]


def loggers(_: Any) -> dict[str, _Logger]:
    found = {}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if name.startswith("torch") or not isinstance(logger, logging.Logger) or not (logger.level or logger.handlers):
            continue
        package = name.partition(".")[0]
        if package == "nbddp":  # the debug log has its own way to the ranks
            continue
        if package in sys.modules and is_library(package):
            found[name] = _Logger(logger.level, None, [])
        else:
            found[name] = _Logger(logger.level, logger.propagate, list(filter(None, map(_describe, logger.handlers))))
    return found


def _describe(handler: logging.Handler) -> _Handler | None:
    """None unless it writes to a file or to a standard stream."""
    if isinstance(handler, logging.FileHandler):
        import fcntl  # Windows has none, and must get as far as being told that nbddp does not run there

        if handler.stream:  # opened with "w", it would write over the lines that the ranks add
            fcntl.fcntl(handler.stream, fcntl.F_SETFL, os.O_APPEND)
        target = handler.baseFilename
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    formatter = None
    if type(handler.formatter) is logging.Formatter:
        # Without what was assigned on it afterwards, such as a `converter`, which pickle may not be able to send.
        formatter = logging.Formatter()
        vars(formatter).update({key: vars(handler.formatter)[key] for key in vars(formatter)})
    return _Handler(target, handler.level, formatter)


def set_loggers(_: Any, wanted: dict[str, _Logger]) -> None:
    while _installed:
        logger, handler = _installed.pop()
        logger.removeHandler(handler)
        handler.close()
    unopened = None
    for name, (level, propagate, handlers) in wanted.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        if propagate is not None:
            logger.propagate = propagate
        for described in handlers:
            try:
                _install(logger, described)
            except OSError as error:  # on another machine, the folder may not be there; the others still hold
                unopened = error
    if unopened:
        raise unopened


def _install(logger: logging.Logger, described: _Handler) -> None:
    stream = {"stdout": sys.stdout, "stderr": sys.stderr}.get(described.target)
    handler = logging.StreamHandler(stream) if stream else logging.FileHandler(described.target)
    handler.setLevel(described.level)
    handler.setFormatter(described.formatter)
    logger.addHandler(handler)
    _installed.append((logger, handler))


def _is_builtin(warning_filter: Any) -> bool:
    """To unpickle a filter for another category, a rank would have to import the library that defines it."""
    _action, _message, category, *_ = warning_filter
    return bool(category.__module__ == "builtins")


def warning_filters(warnings: Any) -> list[Any]:
    return list(filter(_is_builtin, warnings.filters))


def set_warning_filters(warnings: Any, wanted: list[Any]) -> None:
    others = [entry for entry in warnings.filters if not _is_builtin(entry)]
    warnings.resetwarnings()  # which also makes Python forget the warnings that it has shown
    warnings.filters[:] = [*others, *wanted]
