"""Reloads the user's own modules on a rank when the notebook has, or when they change under `%autoreload`.

A module is reloaded only if its file has changed since this rank loaded it.
"""

from __future__ import annotations

import importlib
import json
import logging
import sys
from collections.abc import Mapping
from typing import Any

from nbddp._usercode.tracking import OwnModules, modified

_log = logging.getLogger(__name__)

_RELOADS, _AUTOMATIC = "reloads", "autoreload"


def items(reloads: Mapping[str, int], automatic: bool) -> dict[str, bytes]:
    """What the kernel tells the ranks. With counts, a rank that sat a cell out still learns of a reload."""
    return {_RELOADS: json.dumps(reloads).encode(), _AUTOMATIC: b"on" if automatic else b"off"}


class Reloader:
    def __init__(self) -> None:
        self._own = OwnModules(from_now=True)
        self._times: dict[str, int] = {}
        self._reloads: dict[str, int] = {}
        self._automatic = False
        #: IPython's record of the classes and functions that it upgrades in place at each reload.
        self._old_objects: dict[Any, Any] = {}

    def note_new_modules(self) -> None:
        for name in self._own.new():
            self._times.setdefault(name, modified(name))

    def reload(self, changes: Mapping[str, bytes]) -> bool:
        """`changes` has those of `items` that differ from the last time. Returns whether anything was reloaded."""
        before, reloaded = self._reloads, False
        if _RELOADS in changes:
            self._reloads = json.loads(changes[_RELOADS])
        if _AUTOMATIC in changes:
            self._automatic = changes[_AUTOMATIC] == b"on"
        for name, loaded_at in self._times.items():
            wanted = self._automatic or self._reloads.get(name) != before.get(name)
            if not wanted or name not in sys.modules or modified(name) == loaded_at:
                continue
            _log.debug("reloading %s", name)
            self._times[name], reloaded = modified(name), True
            if self._automatic:
                from IPython.extensions.autoreload import superreload

                superreload(sys.modules[name], importlib.reload, self._old_objects)
            else:
                importlib.reload(sys.modules[name])
        return reloaded
