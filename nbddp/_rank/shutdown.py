"""What Python does at its exit, for a rank that is ended on purpose. The kernel kills one that takes too long."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import logging
import os
from collections.abc import Callable
from typing import NoReturn

from nbddp._compat.interpreter import join_threads, run_exit_functions

_log = logging.getLogger(__name__)


def leave(drop_variables: Callable[[], None]) -> NoReturn:
    _log.debug("leaving")
    # Files come first too, in case a later step never ends. Dropping the variables closes those with a trailer.
    for step in (_flush, join_threads, run_exit_functions, _flush, drop_variables, gc.collect, _flush):
        try:
            step()
        except Exception:  # the later ones may still save something
            _log.debug("%s failed", step.__name__, exc_info=True)
    os._exit(0)


def _flush() -> None:
    for obj in gc.get_objects():
        if io.IOBase in type(obj).__mro__ or type(obj).__module__ == io.FileIO.__module__:
            with contextlib.suppress(Exception):  # it is closed, or cannot be written to
                obj.flush()
    ctypes.CDLL(None).fflush(None)
