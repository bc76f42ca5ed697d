"""Keeps the ranks' directory, environment, settings and random streams in step with the notebook's."""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
from collections.abc import Collection, Mapping
from typing import Any

from nbddp._notebook import environment
from nbddp._state import ambient
from nbddp._state.origins import is_library
from nbddp._state.seeding import SeedWatch

_OF_THIS_MACHINE = ("cwd", "path")
#: Libraries set these as they are imported on a rank, which is no reason to change the notebook's.
_ONE_WAY = ("logging", "warnings")
_GPU = "random:gpu"


class Surroundings:
    def __init__(self) -> None:
        self._known: dict[int, dict[str, bytes]] = {}
        #: Items of libraries that the kernel has not imported, as rank 0 left them.
        self._kept: dict[str, bytes] = {"seed": str(random.SystemRandom().getrandbits(32)).encode()}
        #: The streams that ranks do not take from the notebook: they seeded them differently, or they are a GPU's.
        self._own: dict[str, dict[int, bytes]] = {}
        self._torch_seed: int | None = None
        self._watch = SeedWatch(self._reseeded)
        self._specs: dict[str, Any] = {}

    def close(self) -> None:
        self._watch.stop()

    def lose(self, rank: int) -> None:
        self._known.pop(rank, None)

    def resize(self) -> None:
        self._own.clear()

    def _reseeded(self, stream: str) -> None:
        self._own.pop(stream, None)
        if stream == "random:torch" and _GPU in self._own:
            self._own[_GPU] = dict.fromkeys(self._own[_GPU], ambient.GONE)

    def outgoing(
        self, ranks: Mapping[int, bool], named: Collection[str], autoreload: bool, imports: Collection[str]
    ) -> dict[int, dict[str, bytes]]:
        """What each rank lacks. `ranks` says whether each is on the kernel's machine."""
        if self._own and _torch_seed() != self._torch_seed:
            self._reseeded("random:torch")
        here = self._kept | ambient.snapshot()
        elsewhere = {} if all(ranks.values()) else {n: v for n, v in here.items() if _crosses(n, named)}
        always = {"reloaded": json.dumps(self._reloaded()).encode()} | ({"autoreload": b"on"} if autoreload else {})
        lacking = {}
        for rank, local in ranks.items():
            own = {
                name: states[rank] for name, states in self._own.items() if rank in states and (rank or name == _GPU)
            }
            wanted = (here if local else elsewhere) | own
            lacking[rank] = ambient.difference(wanted, self._known.get(rank, {})) | always
            self._known[rank] = wanted
        return lacking

    def incoming(self, reports: Mapping[int, Mapping[str, bytes]], lead: int, local: bool, keep: bool = True) -> None:
        """The notebook takes the lead's changes. Without `keep`, the next cell undoes them on the ranks instead."""
        led = {name: value for name, value in reports.get(lead, {}).items() if keep and _comes_back(name, local)}
        for rank, report in reports.items():
            known = self._known.get(rank, {})
            for name, value in report.items():
                # A rank keeps a variable or a setting that it chose for itself, until the notebook changes it.
                follows = name.startswith("random:") or (name in _OF_THIS_MACHINE and local) or not keep
                if not name.startswith("seeded ") and (follows or name in led):
                    known[name] = value if follows else led[name]
        if not keep:
            return
        if "random:numpy" in led and "numpy" in sys.modules:
            importlib.import_module("numpy.random")
        ambient.apply(led)
        self._kept.update((name, value) for name, value in led.items() if name.startswith(("random:", "get_", "is_")))
        for stream in ambient.STREAMS:
            marks = {report.get(f"seeded {stream}") for report in reports.values()}
            if len(marks) > 1:
                self._own.setdefault(stream, {})
            elif marks != {None} and reports:
                self._own.pop(stream, None)
        if any(_GPU in report for report in reports.values()):
            self._own.setdefault(_GPU, {})
        for stream, states in self._own.items():
            states.update((rank, known[stream]) for rank, known in self._known.items() if stream in known)
            self._watch.watch("random:torch" if stream == _GPU else stream)
        self._torch_seed = _torch_seed()

    def _reloaded(self) -> list[str]:
        """The user's modules that the notebook has reloaded since the last cell."""
        for name in sys.modules.keys() - self._specs.keys():
            self._specs[name] = None if is_library(name) else getattr(sys.modules[name], "__spec__", None)
        now = {name: getattr(sys.modules.get(name), "__spec__", None) for name, spec in self._specs.items() if spec}
        reloaded = [name for name, spec in now.items() if spec and spec is not self._specs[name]]
        self._specs.update((name, now[name]) for name in reloaded)
        return reloaded


def _torch_seed() -> int | None:
    return int(sys.modules["torch"].initial_seed()) if "torch" in sys.modules else None


def _crosses(item: str, named: Collection[str]) -> bool:
    variable = ambient.variable_of(item)
    return environment.goes_to_other_machines(variable, named) if variable else item not in _OF_THIS_MACHINE


def _comes_back(item: str, local: bool) -> bool:
    return not item.startswith("seeded ") and item not in (*_ONE_WAY, _GPU) and (local or _crosses(item, os.environ))
