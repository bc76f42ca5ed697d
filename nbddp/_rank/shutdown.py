"""What Python does at its exit, for a rank that is ended on purpose. The kernel kills one that takes too long."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import threading
import weakref
from collections.abc import Callable
from typing import NoReturn


def disown_inherited() -> None:
    """The fork server's temporary folders and the like are also those of its next ranks."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def leave(drop_variables: Callable[[], None]) -> NoReturn:
    # Files come first too, in case a later step never ends. Dropping the variables closes those with a trailer.
    for step in (_flush, _join_threads, atexit._run_exitfuncs, _flush, drop_variables, gc.collect, _flush):
        with contextlib.suppress(Exception):  # the later ones may still save something
            step()
    os._exit(0)


def _join_threads() -> None:
    if threading.current_thread() is threading.main_thread():  # or it would wait for a main thread that is stuck
        threading._shutdown()  # type: ignore[attr-defined]


def _flush() -> None:
    for obj in gc.get_objects():
        if io.IOBase in type(obj).__mro__ or type(obj).__module__ == "_io":
            with contextlib.suppress(Exception):  # it is closed, or cannot be written to
                obj.flush()
    ctypes.CDLL(None).fflush(None)
