"""Tells the kernel how this rank's random streams were seeded, and seeds its GPU's from the notebook's seed."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import torch
import xxhash

from nbddp._compat.import_hooks import when_imported
from nbddp._compat.pytorch import cuda
from nbddp._compat.seed_hooks import SeedWatch
from nbddp._objects.buffers import devices
from nbddp._process_state import setting_table
from nbddp._rules.seeds import gpu_seed
from nbddp._usercode import unbundling
from nbddp._usercode.reloading import Reloader


class RankProcessState:
    """For each cell: `receive` before its variables are unpickled, `begin` after that, and `end` for its report."""

    def __init__(self, rank: int) -> None:
        self._randomness, self._reloader = Randomness(rank), Reloader()
        self._items: Mapping[str, bytes] = {}
        self._before: dict[str, bytes] | None = None
        #: Whether the cell has got as far as `begin`.
        self.begun = False

    def receive(self, items: Mapping[str, bytes]) -> None:
        if not self.begun or items.keys() - {"reloaded"}:
            self._before = None
        self._items, self.begun = items, False
        setting_table.apply(items, when_imported)
        unbundling.install(items)
        self._reloader.reload(json.loads(items.get("reloaded", b"[]")), "autoreload" in items)

    def begin(self, unpickled: bool) -> None:
        if unpickled:  # which may have drawn random numbers
            setting_table.apply({name: value for name, value in self._items.items() if name in setting_table.STREAMS})
        self._randomness.begin(self._items)
        if unpickled or self._before is None:
            self._before = setting_table.snapshot(preferences=False)
        self.begun = True

    def end(self) -> dict[str, bytes]:
        """What the cell changed."""
        self._reloader.note_new_modules()
        if not self.begun or self._before is None:
            return {}
        before, self._before = self._before, setting_table.snapshot(preferences=False)
        return setting_table.difference(self._before, before) | self._randomness.end()


class Randomness:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._marks: dict[str, bytes] = {}
        self._torch_seed = 0
        self._gpu_from: int | None = None
        watch = SeedWatch(self._mark)
        for stream in setting_table.STREAMS:
            watch.watch(stream)

    def _mark(self, stream: str) -> None:
        self._marks[stream] = xxhash.xxh3_64_digest(setting_table.read(stream) or b"")

    def begin(self, items: Mapping[str, bytes]) -> None:
        if seed := items.get("seed"):  # for the streams of libraries that the notebook has not imported
            for stream, set_seed in (("random:numpy", np.random.seed), ("random:torch", torch.manual_seed)):
                if stream not in items:
                    set_seed(int(seed))
        self._marks.clear()
        self._torch_seed = torch.initial_seed()
        if items.get("random:gpu"):
            cuda.set_random_state(items["random:gpu"])
        elif self._gpu_from != self._torch_seed or "random:gpu" in items:
            cuda.seed(gpu_seed(self._torch_seed, self._rank))
        self._gpu_from = self._torch_seed

    def end(self) -> dict[str, bytes]:
        """A mark for each stream that the cell seeded. Ranks with different marks were seeded differently."""
        self._gpu_from = torch.initial_seed()
        if self._gpu_from != self._torch_seed or "random:torch" in self._marks:
            # By the seed in force at the end, since `fork_rng` and `prepare` seed for a while and then put it back.
            self._marks["random:torch"] = str(self._gpu_from).encode()
        marks = {f"seeded {stream}": mark for stream, mark in self._marks.items()}
        has_stream = cuda.on_gpu() and not devices.host_copy
        return {**marks, "random:gpu": cuda.random_state()} if has_stream else marks
