"""A rank's side of the setting table: takes the notebook's settings and modules, and reports what a cell changed.

It reports only what the cell's own code did, never what the kernel's items or the unpickling of variables did.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy.random
import torch

from nbddp._compat.import_hooks import when_imported
from nbddp._compat.pytorch import cuda
from nbddp._objects.buffers import devices
from nbddp._process_state import setting_table
from nbddp._process_state.libraries.following import Follower
from nbddp._process_state.setting_table import FIRST_SEED, SEEDED
from nbddp._rules.seeds import GPU, NUMPY, STREAMS, TORCH
from nbddp._usercode import shipping_in
from nbddp._usercode.reloading import Reloader


class RankProcessState:
    """For each cell: `receive` before its variables are unpickled, `begin` after that, and `end` for its report."""

    def __init__(self, rank: int) -> None:
        self._seeds, self._reloader = setting_table.rank_seeds(rank), Reloader()
        self.libraries = Follower()
        self._received: Mapping[str, bytes] = {}
        self._ever_received: set[str] = set()
        #: The settings when the last cell began or ended. Empty if they may have changed since.
        self._snapshot: dict[str, bytes] = {}
        #: Whether the cell has got as far as `begin`.
        self.begun = False

    def receive(self, items: Mapping[str, bytes]) -> None:
        undisturbed = self.begun and not items
        self._received, self.begun = items, False
        setting_table.apply(items, when_imported)
        shipping_in.install(items)
        self.libraries.take(items)
        self._ever_received.update(items)
        if self._reloader.reload(items) or not undisturbed:
            self._snapshot = {}

    def import_libraries(self) -> None:
        """What an import sets, the notebook may have set otherwise since. It may draw random numbers too."""
        if self.libraries.missing():
            before = setting_table.snapshot()
            self.libraries.import_missing()
            changed = setting_table.difference(setting_table.snapshot(), before).keys() & self._ever_received
            setting_table.apply({item: value for item, value in before.items() if item in changed})
            self._snapshot = {}

    def begin(self, unpickled: bool) -> None:
        items = self._received
        if unpickled:  # which may have drawn random numbers
            setting_table.apply({stream: items[stream] for stream in STREAMS if stream in items})
        for stream, seed in ((NUMPY, numpy.random.seed), (TORCH, torch.manual_seed)):
            if FIRST_SEED in items and stream not in items:
                seed(int(items[FIRST_SEED]))
        if GPU in items:
            self._seeds.reseed_gpu()
        gpu_seed = self._seeds.begin_cell(torch.initial_seed())
        if items.get(GPU):  # the stream of the rank that this one replaces
            cuda.set_random_state(items[GPU])
        elif gpu_seed is not None:
            cuda.seed(gpu_seed)
        if unpickled or not self._snapshot:
            self._snapshot = setting_table.snapshot(preferences=False)
        self.begun = True

    def end(self) -> dict[str, bytes]:
        self._reloader.note_new_modules()
        if not self.begun:
            return {}
        before, self._snapshot = self._snapshot, setting_table.snapshot(preferences=False)
        report = setting_table.difference(self._snapshot, before)
        report.update((SEEDED + stream, mark) for stream, mark in self._seeds.end_cell(torch.initial_seed()).items())
        if cuda.on_gpu() and not devices.host_copy:
            report[GPU] = cuda.random_state()
        return report
