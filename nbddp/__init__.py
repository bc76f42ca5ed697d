"""Multi-GPU PyTorch training in Jupyter: a `%%ddp` cell is an ordinary cell that runs on every GPU.

The public interface is `__all__` and the magics. Names load on first use, so importing this never imports torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nbddp import _debug_log, _objects  # noqa: F401  # importing the first makes the logger silent
from nbddp._errors import RankError

if TYPE_CHECKING:
    from nbddp._kernel.api import launch, map, peek, per_rank
    from nbddp._objects.shared_data import share
    from nbddp._training.checkpoints.resumable import checkpoint
    from nbddp._training.collectives.operations import first, gather, mean, sync
    from nbddp._training.collectives.saving import barrier, save
    from nbddp._training.data.shards import shard
    from nbddp._training.global_rank import local_rank, rank, world_size
    from nbddp._training.metrics import history, log
    from nbddp._training.prepare import prepare
    from nbddp._training.world import device

__version__ = "0.2.0"

_objects.extensions.append("nbddp._integrations.registry")

__all__ = [
    "RankError",
    "barrier",
    "checkpoint",
    "device",
    "first",
    "gather",
    "history",
    "launch",
    "local_rank",
    "log",
    "map",
    "mean",
    "peek",
    "per_rank",
    "prepare",
    "rank",
    "save",
    "shard",
    "share",
    "sync",
    "world_size",
]

_HOMES = {
    "_kernel.api": ("launch", "map", "peek", "per_rank"),
    "_objects.shared_data": ("share",),
    "_training.checkpoints.resumable": ("checkpoint",),
    "_training.collectives.operations": ("first", "gather", "mean", "sync"),
    "_training.collectives.saving": ("barrier", "save"),
    "_training.metrics": ("history", "log"),
    "_training.global_rank": ("local_rank", "rank", "world_size"),
    "_training.prepare": ("prepare",),
    "_training.data.shards": ("shard",),
    "_training.world": ("device",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"nbddp.{home}"), name)
            return value
    raise AttributeError(f"module 'nbddp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("nbddp._kernel.ipython.magics").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("nbddp._kernel.ipython.magics").unload(shell)
