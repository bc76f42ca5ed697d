"""The kernel's side of the setting table: knows what each rank has, sends what it lacks, and takes the lead's changes.

Every cell starts from the notebook's directory, path and random streams, but for the streams that `OwnStreams` keeps
apart. Any other setting that a rank chose for itself stays until the notebook changes it.
"""

from __future__ import annotations

import copy
import importlib
import logging
import random
import sys
from collections.abc import Callable, Collection, Mapping

from nbddp._compat.seed_hooks import SeedWatch
from nbddp._process_state import environment, setting_table
from nbddp._process_state.setting_table import FIRST_SEED, SEEDED, row_of
from nbddp._rules.seeds import GPU, NUMPY, STREAMS, TORCH, OwnStreams
from nbddp._usercode import reloading, shipping_out
from nbddp._usercode.tracking import LoadedModules

_log = logging.getLogger(__name__)

Items = dict[str, bytes]
_NOTHING: Items = {}


class Surroundings:
    def __init__(self) -> None:
        #: What each rank has. Ranks that have the same share one dict, so the work goes by nodes and not by ranks.
        self._known: dict[int, Items] = {}
        #: What stands in for the settings of libraries that the kernel has not imported: the lead's, as it left them.
        self._kept: Items = {FIRST_SEED: str(random.SystemRandom().getrandbits(32)).encode()}
        self._own_streams, self._watch = OwnStreams(), SeedWatch()
        #: The notebook's items as the last run began.
        self._sent: Items = {}
        self._torch_seed: int | None = None
        self._modules, self._shipper = LoadedModules(), shipping_out.Shipper()
        #: The environment variables that the user has named: in the settings, or by setting them in a cell.
        self._named: Collection[str] = ()
        self._set_by_cells: set[str] = set()

    def close(self) -> None:
        self._watch.stop()

    def lose(self, rank: int) -> None:
        self._known.pop(rank, None)

    def resize(self) -> None:
        self._own_streams.clear()

    def seeds(self) -> Items:
        """By stream, what stands for the notebook's seed. Only torch remembers one; the others' state serves."""
        items = self._kept | setting_table.random_states()
        if (torch_seed := _torch_seed()) is not None:
            items[TORCH] = str(torch_seed).encode()
        return {stream: stream.encode() + items.get(stream, items[FIRST_SEED]) for stream in STREAMS}

    def outgoing(
        self,
        ranks: Mapping[int, bool],
        named: Collection[str],
        autoreload: bool,
        imports: Collection[str],
        more: Items = _NOTHING,
    ) -> dict[int, Items]:
        """What each rank lacks. `ranks` says whether each is on the kernel's machine."""
        self._named = named
        if _torch_seed() != self._torch_seed:  # by a way that the watch does not see, such as a generator's method
            self._own_streams.reseeded(TORCH)
        self._modules.refresh()
        environment.load_frameworks()
        here = self._kept | setting_table.snapshot() | reloading.items(self._modules.reloads, autoreload) | more
        self._sent = here
        elsewhere: Items = {}
        if not all(ranks.values()):
            elsewhere = {item: value for item, value in here.items() if self._crosses(item)}
            # Any value may be pickled by the name of its class's module, so all the user's loaded modules go.
            elsewhere |= self._shipper.items({*imports, *self._modules.packages()}) | shipping_out.folders()

        lacking, now = {}, {}
        differences: dict[tuple[int, int], Items] = {}
        for rank, local in ranks.items():
            wanted, known = here if local else elsewhere, self._known.get(rank, _NOTHING)
            if own := self._own_streams.of(rank):
                wanted = wanted | own
            pair = id(wanted), id(known)
            if pair not in differences:
                differences[pair] = setting_table.difference(wanted, known)
            lacking[rank], now[rank] = differences[pair], wanted
        self._known.update(now)
        return lacking

    def undoer(self, of_lead: Mapping[str, bytes]) -> Callable[[], None]:
        """Before `incoming`: what takes it back, apart from the settings that the notebook has changed since."""
        sent, streams = self._sent, copy.deepcopy(self._own_streams)

        def undo() -> None:
            now = self._kept | setting_table.snapshot(preferences=False)
            unchanged = {item for item, value in of_lead.items() if now.get(item, environment.REMOVED) == value}
            before = {item: sent[item] for item in unchanged & sent.keys()}
            self._take(
                before | dict.fromkeys(filter(environment.variable_of, unchanged - sent.keys()), environment.REMOVED)
            )
            self._own_streams.go_back_to(streams)
            self._torch_seed = _torch_seed()

        return undo

    def changed_since_sent(self) -> set[str]:
        now = setting_table.snapshot(preferences=False)
        return {item for item, value in now.items() if self._sent.get(item, value) != value}

    def incoming(
        self,
        reports: Mapping[int, Mapping[str, bytes]],
        lead: int,
        local: bool,
        keep: bool = True,
        but: Collection[str] = (),
    ) -> None:
        """The notebook takes the lead's changes. Without `keep`, the next cell undoes them on the ranks instead."""
        of_lead = {item: value for item, value in reports.get(lead, {}).items() if keep and item not in but}
        taken = {item: value for item, value in of_lead.items() if self._comes_back(item, value, local)}
        self._note_what_ranks_have(reports, taken, local, keep)
        if not keep:
            return
        if not local:
            self._set_by_cells.update(filter(None, map(environment.variable_of, taken)))
        self._take(taken)
        marks = {
            rank: {stream: report[SEEDED + stream] for stream in STREAMS if SEEDED + stream in report}
            for rank, report in reports.items()
        }
        self._own_streams.after_cell(marks, self._known)
        # The notebook's seeding functions are left as they are until there is a reason to know when they are called.
        watched = {TORCH if stream == GPU else stream for stream in self._own_streams.streams}
        setting_table.watch_seeding(self._watch, watched, self._own_streams.reseeded)
        self._torch_seed = _torch_seed()

    def _note_what_ranks_have(
        self, reports: Mapping[int, Mapping[str, bytes]], taken: Items, local: bool, keep: bool
    ) -> None:
        """A rank keeps a change that is not noted here, since the next cell then finds nothing to send it."""
        now = {}
        updated: dict[tuple[int, int], Items] = {}
        for rank, report in reports.items():
            if not report or rank not in self._known:
                continue
            pair = id(self._known[rank]), id(report)
            if pair not in updated:
                known = updated[pair] = dict(self._known[rank])
                for item, value in report.items():
                    if item.startswith(SEEDED):
                        continue
                    if not keep or item in (*STREAMS, GPU) or (local and _is_local(item)):
                        known[item] = value
                    elif item in taken:
                        known[item] = taken[item]
            now[rank] = updated[pair]
        self._known.update(now)

    def _take(self, items: Items) -> None:
        if changed := items.keys() - set(STREAMS):
            _log.debug("the notebook takes from the lead: %s", sorted(changed))
        if NUMPY in items and "numpy" in sys.modules:
            importlib.import_module("numpy.random")  # NumPy puts this off until it is first used
        setting_table.apply(items)
        for item, value in items.items():
            setting = row_of(item)
            if setting and setting.module not in sys.modules:
                self._kept[item] = value

    def _crosses(self, item: str) -> bool:
        """Whether it goes to ranks on other machines."""
        if variable := environment.variable_of(item):
            return variable in self._set_by_cells or environment.goes_to_other_machines(variable, self._named)
        return not _is_local(item)

    def _comes_back(self, item: str, value: bytes, local: bool) -> bool:
        if row_of(item) is None:
            return False
        if local or self._crosses(item):
            return True
        variable = environment.variable_of(item)
        return variable is not None and environment.holds_anywhere(variable, value)


def _is_local(item: str) -> bool:
    setting = row_of(item)
    return setting is not None and setting.local


def _torch_seed() -> int | None:
    return int(sys.modules["torch"].initial_seed()) if "torch" in sys.modules else None
