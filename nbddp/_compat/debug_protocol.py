"""The insides of ipykernel's debugger, for the kernel, and of debugpy, for a rank."""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.interpreter import silenced
from nbddp._compat.patching import around

Json = dict[str, Any]
_LOSS = "the visual debugger does not stop in a %%ddp cell, though breakpoint() does"
FORWARDING = Feature(
    "Passing the debugger's requests to a rank", "ipykernel", _LOSS, ["ipykernel.debugger:Debugger._forward_message"]
)


def _pydevd() -> Any:
    """Importing it takes over `breakpoint()`, and warns of frozen modules."""
    hook, builtin = sys.breakpointhook, sys.__breakpointhook__
    with silenced():
        importlib.import_module("debugpy.server")
    sys.breakpointhook, sys.__breakpointhook__ = hook, builtin
    return sys.modules["pydevd"]


ON_A_SOCKET = Feature(
    "Debugging a rank",
    "debugpy",
    _LOSS,
    probe=lambda: hasattr(_pydevd(), "start_client") and hasattr(sys.modules["pydevd_file_utils"], "exists"),
)


@contextlib.contextmanager
def undebugged() -> Iterator[None]:
    """Around starting a Python process, which a debugger would have wait for a client."""
    with getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)():
        yield


def intercept(debugger: Any, forward: Callable[[Callable[[Json], Awaitable[Json]], Json], Awaitable[Json]]) -> Any:
    """Have the requests that the kernel would send to its own debugpy go to `forward`. Returns what undoes that."""
    return around(debugger, "_forward_message", forward) if not FORWARDING.fault else lambda: None


def serve(connection: socket.socket) -> None:
    """Start debugpy's server on this end of a socket pair. It listens on no port, and sees only this thread."""
    pydevd = _pydevd()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            hide(thread)
    pydevd.start_client = lambda *_: connection
    sys.modules["pydevd_file_utils"].exists = lambda _: True  # type: ignore[attr-defined]  # a cell has no file here
    options = dict.fromkeys(("suspend", "patch_multiprocessing", "wait_for_ready_to_run", "notify_stdin"), False)
    pydevd.settrace("kernel", trace_only_current_thread=True, **options)
    sys.modules["pydevd_tracing"].restore_sys_set_trace_func()  # or it would warn of pdb
    os.register_at_fork(after_in_child=_leave)


def hide(thread: threading.Thread) -> threading.Thread:
    """It goes on while the main thread is stopped."""
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    return thread


def trace(on: bool) -> None:
    importlib.import_module("debugpy").trace_this_thread(on)


def _leave() -> None:
    """In a loader's worker, nobody could answer a stop."""
    debugger = sys.modules["pydevd"].get_global_debugger()
    debugger.breakpoints.clear()
    debugger.pydb_disposed = True
    trace(False)
