"""Imports torch in the kernel while the fork server does, for a first cell whose results will need it anyway."""

from __future__ import annotations

import importlib
import logging
import sys
import threading

from nbddp._kernel.stop_button import StopButton

_log = logging.getLogger(__name__)


class EarlyImport:
    """On a thread, so that the stop button works meanwhile. nbddp must `finish` before it looks at any object."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        if "torch" not in sys.modules:
            self._thread = threading.Thread(target=_import, name="nbddp-import", daemon=True)
            self._thread.start()

    def finish(self, button: StopButton) -> None:
        while self._thread and self._thread.is_alive():
            button.check()
            self._thread.join(0.05)
        self._thread = None


def _import() -> None:
    try:
        importlib.import_module("torch")
    except Exception:  # the fork server will say what is wrong
        _log.debug("torch could not be imported in the kernel", exc_info=True)
