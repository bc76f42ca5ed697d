"""The global random streams of an exported script's processes, by the notebook's rule.

Every cell starts from the stream that the notebook would have, which is rank 0's. Ranks that a `%%ddp` cell seeded
differently keep their own streams for later `%%ddp` cells, until a plain cell seeds again.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy.random  # noqa: F401  (a stream is watched and shared only once its module is loaded)
import torch
import xxhash

from nbddp._compat.seed_hooks import SeedWatch
from nbddp._export.runtime.group import Group
from nbddp._process_state import setting_table
from nbddp._rules.seeds import STREAMS, gpu_seed

_TORCH = "random:torch"


class Seeds:
    def __init__(self, group: Group) -> None:
        self._group = group
        #: The streams that this cell has seeded, each with a mark that is equal where the seeds were.
        self._marks: dict[str, bytes] = {}
        #: This rank's own streams, while they are apart from the notebook's.
        self._apart: dict[str, bytes] = {}
        self._torch_seed = 0
        #: The seed that the GPU's generator follows. None if it is to be seeded anew.
        self._gpu_from: int | None = None
        setting_table.watch_seeding(SeedWatch(), STREAMS, self._mark)

    def before_ddp_cell(self, restart: bool) -> None:
        if restart:
            self._apart, self._gpu_from = {}, None
        setting_table.apply(self._apart)
        self._torch_seed = torch.initial_seed()
        if self._gpu_from != self._torch_seed and self._group.device.type == "cuda":
            torch.cuda.manual_seed(gpu_seed(self._torch_seed, self._group.rank))

    def after_ddp_cell(self, ranks: list[int]) -> None:
        self._gpu_from = torch.initial_seed()
        if self._gpu_from != self._torch_seed or _TORCH in self._marks:
            # By the seed in force at the end, since `fork_rng` and `prepare` seed for a while and then put it back.
            self._marks[_TORCH] = str(self._gpu_from).encode()
        marks, self._marks = self._group.gather(self._marks), {}
        apart = set(self._apart)
        for stream in {stream for rank in ranks for stream in marks[rank]}:
            alike = len({marks[rank].get(stream) for rank in ranks}) == 1
            apart = apart - {stream} if alike else apart | {stream}
        self._apart = _states(apart) if self._group.rank else {}  # rank 0's stream is the notebook's
        self._follow(ranks[0])

    def after_plain_cell(self) -> None:
        seeded, self._marks = self._group.broadcast(set(self._marks), 0), {}
        self._apart = {stream: state for stream, state in self._apart.items() if stream not in seeded}
        self._gpu_from = None if _TORCH in seeded else self._gpu_from
        self._follow(0)

    def _mark(self, stream: str) -> None:
        self._marks[stream] = xxhash.xxh3_64_digest(setting_table.random_states()[stream])

    def _follow(self, source: int) -> None:
        setting_table.apply(self._group.broadcast(_states(STREAMS), source))


def _states(streams: Iterable[str]) -> dict[str, bytes]:
    return {stream: state for stream, state in setting_table.random_states().items() if stream in streams}
