"""Reloads the user's own modules on a rank when the notebook has, or when they change under `%autoreload`.

A module is reloaded only if its file has changed since this rank loaded it.
"""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Collection
from typing import Any

from nbddp._usercode.tracking import OwnModules, modified

_log = logging.getLogger(__name__)


class Reloader:
    def __init__(self) -> None:
        self._own = OwnModules(from_now=True)
        self._times: dict[str, int] = {}
        #: IPython's record of the classes and functions that it upgrades in place at each reload.
        self._old_objects: dict[Any, Any] = {}

    def note_new_modules(self) -> None:
        for name in self._own.new():
            self._times.setdefault(name, modified(name))

    def reload(self, names: Collection[str], automatic: bool) -> None:
        for name, loaded_at in self._times.items():
            if name not in sys.modules or not (automatic or name in names) or modified(name) == loaded_at:
                continue
            _log.debug("reloading %s", name)
            self._times[name] = modified(name)
            if automatic:
                from IPython.extensions.autoreload import superreload

                superreload(sys.modules[name], importlib.reload, self._old_objects)
            else:
                importlib.reload(sys.modules[name])
