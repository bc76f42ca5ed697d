"""Keeps the ranks' directory, environment, settings and random streams in step with the notebook's."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import random
import sys
from collections.abc import Collection, Mapping
from typing import Any

from nbddp._compat.seed_hooks import SeedWatch
from nbddp._objects.origins import is_library_file
from nbddp._process_state import environment, setting_table
from nbddp._protocol import shipping
from nbddp._usercode.bundling import Bundler
from nbddp._usercode.tracking import OwnModules

_OF_THIS_MACHINE = ("cwd", "path")
_GPU = "random:gpu"
_NOTHING: dict[str, bytes] = {}


class Surroundings:
    def __init__(self) -> None:
        #: What each rank has. Ranks that have the same share one dict, so the work goes by nodes and not by ranks.
        self._known: dict[int, dict[str, bytes]] = {}
        #: Items of libraries that the kernel has not imported, as rank 0 left them.
        self._kept: dict[str, bytes] = {"seed": str(random.SystemRandom().getrandbits(32)).encode()}
        #: The streams that ranks do not take from the notebook: they seeded them differently, or they are a GPU's.
        self._own: dict[str, dict[int, bytes]] = {}
        self._torch_seed: int | None = None
        self._watch = SeedWatch(self._reseeded)
        self._specs: dict[str, Any] = {}
        self._own_modules, self._modules = OwnModules(), Bundler()
        #: The environment variables that the user has named: in the settings, or by setting them in a cell.
        self._named: Collection[str] = ()
        self._set_by_cells: set[str] = set()

    def close(self) -> None:
        self._watch.stop()

    def lose(self, rank: int) -> None:
        self._known.pop(rank, None)

    def resize(self) -> None:
        self._own.clear()

    def _reseeded(self, stream: str) -> None:
        self._own.pop(stream, None)
        if stream == "random:torch" and _GPU in self._own:
            self._own[_GPU] = dict.fromkeys(self._own[_GPU], setting_table.GONE)

    def outgoing(
        self, ranks: Mapping[int, bool], named: Collection[str], autoreload: bool, imports: Collection[str]
    ) -> dict[int, dict[str, bytes]]:
        """What each rank lacks. `ranks` says whether each is on the kernel's machine."""
        if self._own and _torch_seed() != self._torch_seed:
            self._reseeded("random:torch")
        here = self._kept | setting_table.snapshot()
        always = {"reloaded": json.dumps(self._reloaded()).encode()} | ({"autoreload": b"on"} if autoreload else {})
        self._named = named
        elsewhere = {} if all(ranks.values()) else self._for_other_machines(here, imports)
        before, lacking = dict(self._known), {}
        alike: dict[tuple[int, bool], dict[str, bytes]] = {}
        for rank, local in ranks.items():
            own = {
                name: states[rank] for name, states in self._own.items() if rank in states and (rank or name == _GPU)
            }
            wanted, known = here if local else elsewhere, before.get(rank, _NOTHING)
            if own:
                wanted = wanted | own
                lacking[rank] = setting_table.difference(wanted, known) | always
            elif (id(known), local) in alike:
                lacking[rank] = alike[id(known), local]
            else:
                lacking[rank] = alike[id(known), local] = setting_table.difference(wanted, known) | always
            self._known[rank] = wanted
        return lacking

    def _for_other_machines(self, here: Mapping[str, bytes], imports: Collection[str]) -> dict[str, bytes]:
        named = {*self._named, *self._set_by_cells}
        items = {name: value for name, value in here.items() if _crosses(name, named)}
        # Any value may be pickled by the name of its class's module, so all the user's loaded modules go.
        loaded = {name.partition(".")[0] for name, spec in self._specs.items() if spec}
        items |= self._modules.items({*imports, *loaded})
        own_path = [entry for entry in map(str, sys.path) if not is_library_file(os.path.join(entry, ""))]
        items[shipping.SEARCH_PATH] = json.dumps(own_path).encode()
        with contextlib.suppress(OSError):
            items[shipping.FOLDER] = json.dumps(os.getcwd()).encode()
        return items

    def _comes_back(self, item: str, value: bytes, local: bool) -> bool:
        if item.startswith("seeded ") or item == _GPU:
            return False
        if local or _crosses(item, {*self._named, *self._set_by_cells}):
            return True
        variable = setting_table.variable_of(item)
        return variable is not None and environment.holds_anywhere(variable, value[1:])

    def incoming(self, reports: Mapping[int, Mapping[str, bytes]], lead: int, local: bool, keep: bool = True) -> None:
        """The notebook takes the lead's changes. Without `keep`, the next cell undoes them on the ranks instead."""
        led = {n: v for n, v in reports.get(lead, {}).items() if keep and self._comes_back(n, v, local)}
        self._set_by_cells.update(filter(None, map(setting_table.variable_of, led)) if not local else ())
        before = dict(self._known)
        alike: dict[tuple[int, int], dict[str, bytes]] = {}
        for rank, report in reports.items():
            if not report or rank not in before:
                continue
            if (likeness := (id(before[rank]), id(report))) in alike:
                self._known[rank] = alike[likeness]
                continue
            known = self._known[rank] = alike[likeness] = dict(before[rank])
            for name, value in report.items():
                # A rank keeps a variable or a setting that it chose for itself, until the notebook changes it.
                follows = name.startswith("random:") or (name in _OF_THIS_MACHINE and local) or not keep
                if not name.startswith("seeded ") and (follows or name in led):
                    known[name] = value if follows else led[name]
        if not keep:
            return
        if "random:numpy" in led and "numpy" in sys.modules:
            importlib.import_module("numpy.random")
        setting_table.apply(led)
        self._kept.update((name, value) for name, value in led.items() if name.startswith(("random:", "get_", "is_")))
        for stream in setting_table.STREAMS:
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
        for name in self._own_modules.new():
            self._specs.setdefault(name, getattr(sys.modules[name], "__spec__", None))
        now = {name: getattr(sys.modules.get(name), "__spec__", None) for name, spec in self._specs.items() if spec}
        reloaded = [name for name, spec in now.items() if spec and spec is not self._specs[name]]
        self._specs.update((name, now[name]) for name in reloaded)
        return reloaded


def _torch_seed() -> int | None:
    return int(sys.modules["torch"].initial_seed()) if "torch" in sys.modules else None


def _crosses(item: str, named: Collection[str]) -> bool:
    variable = setting_table.variable_of(item)
    return environment.goes_to_other_machines(variable, named) if variable else item not in _OF_THIS_MACHINE
