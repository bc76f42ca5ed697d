"""The global random streams of an exported script's processes. `_rules.seeds` has the rule.

Between cells, every process's CPU generators hold the notebook's streams. A rank's own are kept aside meanwhile.
"""

from __future__ import annotations

import numpy.random  # noqa: F401  (a stream is watched and shared only once its module is loaded)
import torch

from nbddp._export.runtime.group import Group
from nbddp._process_state import setting_table
from nbddp._rules.seeds import TORCH, OwnStreams


class Streams:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._seeds, self._own = setting_table.rank_seeds(group.rank), OwnStreams()
        self._follow(0)

    def before_ddp_cell(self, restart: bool) -> None:
        if restart:
            self._own.clear()
            self._seeds.reseed_gpu()
        setting_table.apply(self._own.of(self._group.rank))
        gpu_seed = self._seeds.begin_cell(torch.initial_seed())
        if gpu_seed is not None and self._group.device.type == "cuda":
            torch.cuda.manual_seed(gpu_seed)

    def after_ddp_cell(self, ranks: list[int]) -> None:
        marks = self._group.gather(self._seeds.end_cell(torch.initial_seed()))
        self._own.after_cell({rank: marks[rank] for rank in ranks}, {self._group.rank: setting_table.random_states()})
        self._follow(ranks[0])

    def after_plain_cell(self) -> None:
        for stream in self._group.broadcast(self._seeds.take_marks(), 0):
            self._own.reseeded(stream)
            if stream == TORCH:
                self._seeds.reseed_gpu()
        self._follow(0)

    def _follow(self, source: int) -> None:
        setting_table.apply(self._group.broadcast(setting_table.random_states(), source))
