"""What the kernel needs of the insides of IPython, ipykernel and ipywidgets. `shell` is None in a script."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes

INPUT = Feature(
    "Telling whether the front end takes input",
    "ipykernel",
    "breakpoint() ends the cell where there is no input box",
    needs=["ipykernel.kernelbase:Kernel._allow_stdin"],
)
AUTORELOAD = Feature(
    "%autoreload on the ranks",
    "IPython",
    "the ranks keep the modules that they have imported until %ddp restart",
    needs=["IPython.extensions.autoreload:ModuleReloader.enabled"],
    probe=uses_attributes("IPython.extensions.autoreload:AutoreloadMagics", "_reloader"),
)
POST_MORTEM = Feature(
    "%debug on the rank that failed",
    "IPython",
    "only %ddp debug opens that rank's frames",
    needs=["IPython.core.interactiveshell:InteractiveShell.debugger"],
)
CSS_CLASSES = Feature(
    "The dashboard's layout",
    "ipywidgets",
    "the dashboard is unstyled while a cell runs",
    needs=["ipywidgets:DOMWidget._dom_classes"],
)


def css_classes(*names: str) -> dict[str, Any]:
    """Arguments for a widget's constructor. `add_class` would cost a message each."""
    return {"_dom_classes": names} if CSS_CLASSES.holds else {}


def can_ask(shell: Any) -> bool:
    if not hasattr(shell, "kernel"):
        return sys.stdin is not None
    return not INPUT.holds or bool(getattr(shell.kernel, "_allow_stdin", True))  # a kernel need not be ipykernel's


def sender_to_this_cell(shell: Any) -> Callable[[str, dict[str, Any]], None]:
    """For any thread, at any later time: sends a message of some type as output of the cell that is running now."""
    kernel, parent = shell.kernel, shell.get_parent()
    return lambda kind, content: kernel.session.send(kernel.iopub_socket, kind, content, parent=parent)


def autoreloads(shell: Any) -> bool:
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    return bool(magics and AUTORELOAD.holds and magics._reloader.enabled)


def cell_numbers(shell: Any) -> dict[str, int] | None:
    """A live mapping from each cell's file name to its number. IPython 7 keeps none."""
    return getattr(shell.compile, "_filename_map", None)


def redirect_debugger(shell: Any, replacement: Callable[[Callable[[bool], Any], bool], Any]) -> Callable[[], None]:
    """Have `%debug` and `%pdb` call `replacement(original, force)`. Returns what undoes that."""
    if POST_MORTEM.holds:
        original = shell.debugger
        shell.debugger = lambda force=False: replacement(original, force)
    return lambda: vars(shell).pop("debugger", None)
