"""Reads the notebook's loggers and warning filters, and sets a rank's to match. Two rows of the setting table.

A rank keeps the handlers that it or a library added: only those that came from the notebook are ever replaced. Its
lines in the notebook's log files begin as its printed ones do, and reach those files from another machine too.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbddp import _host
from nbddp._objects.origins import is_library
from nbddp._protocol.shipping import MODULES_FOLDER

_installed: list[tuple[logging.Logger, logging.Handler]] = []
_adjusted: list[logging.Logger] = []


class _Handler(NamedTuple):
    #: "stdout", "stderr", or a file's absolute path.
    target: str
    level: int
    formatter: logging.Formatter | None


class _Logger(NamedTuple):
    level: int
    disabled: bool
    #: None for a library's logger. Only its level is sent, since the library sets up the rest on each rank.
    propagate: bool | None
    handlers: list[_Handler]


def loggers(_: Any) -> dict[str, _Logger]:
    found = {}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if not isinstance(logger, logging.Logger) or not (logger.level or logger.handlers or logger.disabled):
            continue
        package = name.partition(".")[0]
        if package == "nbddp":  # the debug log has its own way to the ranks
            continue
        if package in sys.modules and is_library(package):
            found[name] = _Logger(logger.level, logger.disabled, None, [])
        else:
            handlers = list(filter(None, map(_describe, logger.handlers)))
            found[name] = _Logger(logger.level, logger.disabled, logger.propagate, handlers)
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
    while _adjusted:  # one that the notebook has set back to the defaults is not among those that are wanted
        logger = _adjusted.pop()
        logger.level, logger.disabled = logging.NOTSET, False
    unopened = None
    for name, (level, disabled, propagate, handlers) in wanted.items():
        _adjusted.append(logger := logging.getLogger(name))
        logger.level, logger.disabled = level, disabled
        if propagate is not None:
            logger.propagate = propagate
        for described in handlers:
            try:
                _install(logger, described)
            except OSError as error:  # the folder may be gone; the others still hold
                unopened = error
    logging.root.setLevel(logging.root.level)  # once for all: it clears every logger's cache of what is enabled
    if unopened:
        raise unopened


def _install(logger: logging.Logger, described: _Handler) -> None:
    if any(own and own.target == described.target for own in map(_describe, logger.handlers)):
        return  # a script's ranks have run the cell that added it
    handler: logging.Handler
    if stream := {"stdout": sys.stdout, "stderr": sys.stderr}.get(described.target):
        handler = logging.StreamHandler(stream)
    else:
        on_another_machine = MODULES_FOLDER in os.environ
        handler = _ToNotebook(described.target) if on_another_machine else logging.FileHandler(described.target)
        _label(handler)
    handler.setLevel(described.level)
    handler.setFormatter(described.formatter)
    logger.addHandler(handler)
    _installed.append((logger, handler))


class _ToNotebook(logging.Handler):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        try:
            _host.current.append_to_log(self._path, self.format(record))
        except Exception:  # as every handler does, for a message that cannot be formatted
            self.handleError(record)


def append(path: str, text: str) -> None:
    """In the kernel, for a rank on another machine. Only a file that the notebook logs to is written."""
    if any(handler.baseFilename == path for handler in _file_handlers()):
        with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(text + "\n")


@contextlib.contextmanager
def labelling_new_files() -> Iterator[None]:
    """Around a plain cell of an exported script, whose log files are the notebook's."""
    before = _file_handlers()
    yield
    for handler in _file_handlers() - before:
        _label(handler)


def _file_handlers() -> set[logging.FileHandler]:
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in known for handler in getattr(logger, "handlers", ()))
    return {handler for handler in handlers if isinstance(handler, logging.FileHandler)}


def _label(handler: logging.Handler) -> None:
    vars(handler).setdefault("format", functools.partial(_labelled, handler.format))


def _labelled(formatted: Callable[[logging.LogRecord], str], record: logging.LogRecord) -> str:
    rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    label = "" if (rank, size) == ("0", "1") else f"[rank {rank}] "
    return label + formatted(record).replace("\n", f"\n{label}")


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
