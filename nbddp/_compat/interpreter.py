"""What a rank changes of Python itself, since it has neither a terminal nor a main script, and never exits normally."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.import_hooks import when_imported

#: The functions of pickle and `torch.load` that may be on top when a class is looked up in `__main__`.
UNPICKLERS = ("find_class", "load", "_load", "loads")

INPUT = Feature(
    "Asking for input on a rank",
    "builtins",
    "`input` and `getpass` fail in a %%ddp cell",
    needs=["builtins:input", "getpass:getpass"],
)
CLASS_SOURCE = Feature(
    "Finding the source of a notebook's class",
    "inspect",
    "`inspect.getsource` and TorchScript fail on a rank for such a class",
    needs=["inspect:getfile"],
)
STOP_AT_PROMPT = Feature(
    "Stopping at a debugger's prompt",
    "pdb",
    "pdb swallows the first press of the stop button",
    patches={"pdb:Pdb._cmdloop": lambda original, debugger: debugger.cmdloop()},
)
CLEAN_EXIT = Feature(
    "Ending a rank as Python would",
    "atexit",
    "a rank ends without waiting for its threads or calling its `atexit` functions",
    needs=["weakref:finalize._registry", "threading:_shutdown", "atexit:_run_exitfuncs"],
)


def replace_input(ask: Callable[[str, Any], str]) -> None:
    """`ask` takes the prompt, and "input" or "password"."""
    INPUT.install(
        {
            "builtins:input": lambda original, prompt="": ask(str(prompt), "input"),
            "getpass:getpass": lambda original, prompt="Password: ", stream=None, **_: ask(str(prompt), "password"),
        }
    )


def find_classes_with(file_of: Callable[[type], str]) -> None:
    """`inspect` looks for a class in its module's file, and the notebook has none."""

    def getfile(original: Any, object: Any) -> Any:
        return (file_of(object) if isinstance(object, type) else "") or original(object)

    CLASS_SOURCE.install({"inspect:getfile": getfile})


def replace_set_trace(replacement: Callable[..., None]) -> None:
    """In every debugger. It is not wrapped, since it looks at its caller's frame, and it is pickled as pdb's."""
    replacement.__module__, replacement.__qualname__ = "pdb", "set_trace"
    sys.breakpointhook = replacement
    for name in ("pdb", "IPython.core.debugger", "ipdb", "ipdb.__main__"):
        when_imported(name, lambda module: setattr(module, "set_trace", replacement))
    STOP_AT_PROMPT.install()


def disown_finalizers() -> None:
    """After a fork: the fork server's temporary folders and the like are also those of its next ranks."""
    for finalizer in list(weakref.finalize._registry) if CLEAN_EXIT.holds else ():  # type: ignore[attr-defined]
        finalizer.atexit = False


def join_threads() -> None:
    # From another thread, it would wait for a main thread that is stuck.
    if CLEAN_EXIT.holds and threading.current_thread() is threading.main_thread():
        threading._shutdown()  # type: ignore[attr-defined]


def run_exit_functions() -> None:
    if CLEAN_EXIT.holds:
        atexit._run_exitfuncs()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """By descriptor, since a library's log handler keeps the stream that it finds. Its warning filters stay too."""
    with contextlib.ExitStack() as undo, open(os.devnull, "w") as nowhere:
        undo.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.showwarning = lambda *_, **__: None
        for fd, stream in ((1, sys.stdout), (2, sys.stderr)):
            undo.callback(os.close, saved := os.dup(fd))
            undo.callback(os.dup2, saved, fd)
            undo.callback(stream.flush)
            os.dup2(nowhere.fileno(), fd)
        yield
