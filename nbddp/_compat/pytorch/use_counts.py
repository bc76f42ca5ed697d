"""Tells a rank when a tensor's memory may have become free. Where it cannot be told, the tensor counts as in use."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from nbddp._compat.features import Feature


def _use_count(obj: Any) -> int:
    is_storage = isinstance(obj, torch.UntypedStorage)
    return int(torch._C._storage_Use_Count(obj._cdata) if is_storage else obj._use_count())


USE_COUNTS = Feature(
    "Freeing tensors during a cell",
    "torch",
    "a tensor from an earlier cell keeps its memory until the cell that deletes it has ended",
    probe=lambda: _use_count(torch.UntypedStorage(1)) == _use_count(torch.empty(1, device="cpu")) == 1,
)
CONVERSIONS = Feature(
    "Following Module.to",
    "torch",
    "a module's old GPU memory is freed later, and a failure in a cell's first step may lose a model that it moved",
    needs=["torch.nn:Module._apply"],
)


def is_held_by_torch(obj: object) -> bool:
    """Whether C++ holds it besides its Python object, as a view holds its base. Python's own count misses that."""
    return isinstance(obj, torch.UntypedStorage | torch.Tensor) and not (USE_COUNTS.holds and _use_count(obj) == 1)


def after_conversions(then: Callable[[torch.nn.Module], None]) -> None:
    """After `Module.to` and its like, on the main thread."""
    busy = threading.Lock()

    def convert(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if busy.locked() or threading.current_thread() is not threading.main_thread():
            return original(module, *args, **kwargs)  # it calls itself for each part of the module
        with busy:
            converted = original(module, *args, **kwargs)
            then(module)
        return converted

    CONVERSIONS.install({"torch.nn:Module._apply": convert})
