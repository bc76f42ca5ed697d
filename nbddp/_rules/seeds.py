"""The rule for random seeds, for a pool and for an exported script alike. Pure: it touches no generator.

Every `%%ddp` cell starts from the notebook's streams, and the notebook carries on from the leading rank's. Ranks that a
cell seeded differently keep their own stream, until the notebook seeds it or a cell seeds it alike on all its ranks. A
GPU's generator is seeded from torch's seed and the rank, and runs on until that seed changes or the notebook seeds.

A generator's state cannot tell seeding from having drawn numbers, so the caller says when a stream is seeded.
"""

from __future__ import annotations

from collections.abc import Mapping

import xxhash

PYTHON, NUMPY, TORCH, GPU = "random:python", "random:numpy", "random:torch", "random:gpu"
#: The streams that the notebook has too.
STREAMS = (PYTHON, NUMPY, TORCH)

#: By stream: a generator's state.
States = Mapping[str, bytes]
#: By stream, for those that one cell seeded: a value that is equal on ranks that were seeded alike.
Marks = Mapping[str, bytes]


def gpu_seed(torch_seed: int, rank: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{torch_seed} {rank}".encode()) >> 1


def item_seed(seed: bytes, place: int) -> int:
    """For one stream in one call of a map: 64 bits that depend on nothing else, and not on the rank."""
    return xxhash.xxh3_64_intdigest(seed, place)


class RankSeeds:
    """How one rank has been seeded. Wherever it takes `torch_seed`, that is `torch.initial_seed()`."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._marks: dict[str, bytes] = {}
        #: The torch seed that the GPU's generator follows. None if it is to be seeded at the next cell.
        self._gpu_follows: int | None = None

    def seeded(self, stream: str, state: bytes) -> None:
        """Code has just seeded this stream, which left it in this state."""
        self._marks[stream] = xxhash.xxh3_64_digest(state)

    def reseed_gpu(self) -> None:
        """The notebook has seeded torch, perhaps with the same seed as before, or the ranks were restarted."""
        self._gpu_follows = None

    def begin_cell(self, torch_seed: int) -> int | None:
        """Call it once the rank has its streams. Returns the seed for its GPU, or None if that stream runs on."""
        self._marks.clear()
        followed, self._gpu_follows = self._gpu_follows, torch_seed
        return None if followed == torch_seed else gpu_seed(torch_seed, self._rank)

    def end_cell(self, torch_seed: int) -> Marks:
        if torch_seed != self._gpu_follows or TORCH in self._marks:
            # By the seed in force at the end, since `fork_rng` and `prepare` seed for a while and then put it back.
            self._marks[TORCH] = str(torch_seed).encode()
        self._gpu_follows = torch_seed  # `torch.manual_seed` seeds the GPU's generator too
        return self.take_marks()

    def take_marks(self) -> Marks:
        """What has been seeded since the last cell began or ended. A script asks this after a plain cell."""
        marks, self._marks = self._marks, {}
        return marks


class OwnStreams:
    """The streams that ranks do not take from the notebook. A script's process need give it only its own states."""

    def __init__(self) -> None:
        #: By stream, then by rank. An empty state means that a GPU's generator is to be seeded again.
        self._states: dict[str, dict[int, bytes]] = {}

    @property
    def streams(self) -> list[str]:
        return list(self._states)

    def of(self, rank: int) -> dict[str, bytes]:
        """What this rank starts a cell from, in place of the notebook's. Rank 0's CPU streams are the notebook's."""
        return {
            stream: by_rank[rank]
            for stream, by_rank in self._states.items()
            if rank in by_rank and (rank != 0 or stream == GPU)
        }

    def after_cell(self, marks: Mapping[int, Marks], states: Mapping[int, States]) -> None:
        """`marks` has every rank that ran the cell, and no other. `states` are the ranks' streams at its end."""
        for stream in STREAMS:
            distinct = {of_rank.get(stream) for of_rank in marks.values()}
            if len(distinct) > 1:
                self._states.setdefault(stream, {})
            elif any(distinct):
                self._states.pop(stream, None)
        if any(GPU in states.get(rank, ()) for rank in marks):
            self._states.setdefault(GPU, {})
        for stream, by_rank in self._states.items():
            for rank, of_rank in states.items():
                # A rank that sat the cell out has yet to take what is kept for it here.
                if stream in of_rank and (rank in marks or rank not in by_rank):
                    by_rank[rank] = of_rank[stream]

    def reseeded(self, stream: str) -> None:
        """The notebook has seeded this stream."""
        self._states.pop(stream, None)
        if stream == TORCH and GPU in self._states:
            self._states[GPU] = dict.fromkeys(self._states[GPU], b"")

    def go_back_to(self, earlier: OwnStreams) -> None:
        on_gpus = {GPU: dict.fromkeys(self._states[GPU], b"")} if GPU in self._states else {}
        self._states = on_gpus | earlier._states

    def clear(self) -> None:
        self._states.clear()
