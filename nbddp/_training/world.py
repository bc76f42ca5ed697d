"""Where this code runs: on a pool's rank, under torchrun, or alone.

A plain cell is a world of one, whatever its environment says. Asking for a rank or a size never imports torch,
and nothing here starts CUDA in a kernel.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from nbddp import _host

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

_log = logging.getLogger(__name__)

# A timeout breaks a group for good, and one rank may well keep the others waiting for hours.
_PATIENCE = timedelta(days=365)

_alone = 0
#: In an exported script's plain cell: says whether the plain cells have put anything on a GPU.
_exported_plain: Callable[[], bool] | None = None
#: The model that was last prepared in a plain cell, if it is still there.
_prepared_here: weakref.ref[Any] | None = None
_cpu_groups: tuple[ProcessGroup, ProcessGroup] | None = None  # a default group, and the gloo group made beside it


def rank() -> int:
    """This process's number among all ranks, from 0."""
    if _alone:
        return 0
    if dist := _initialised():
        return int(dist.get_rank())
    return int(os.environ["RANK"]) if _launched() else 0


def world_size() -> int:
    """The number of ranks on all nodes together."""
    if _alone:
        return 1
    if dist := _initialised():
        return int(dist.get_world_size())
    return int(os.environ["WORLD_SIZE"]) if _launched() else 1


def local_rank() -> int:
    """This process's number among the ranks of its node, from 0."""
    return 0 if world_size() == 1 else int(os.environ.get("LOCAL_RANK", rank()))


def local_world_size() -> int:
    """The number of ranks on this node."""
    return 1 if world_size() == 1 else int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def device() -> torch.device:
    """This rank's device. In a plain cell it is that of the model last prepared there.

    Before any, it is the CPU, unless the notebook itself keeps something on a GPU.
    """
    import torch

    if _host.current.device is not None:
        return torch.device(_host.current.device)
    if in_plain_cell():
        model = _prepared_here() if _prepared_here else None
        parameter = None if model is None else next(model.parameters(), None)
        if parameter is not None:
            return torch.device(parameter.device)
        uses_gpu = _exported_plain or torch.cuda.memory_allocated
        return torch.device("cuda", torch.cuda.current_device()) if uses_gpu() else torch.device("cpu")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if chosen == 0:  # any other GPU is the script's own choice
        dist = _initialised()
        chosen = int(os.environ.get("LOCAL_RANK", dist.get_rank() if dist else 0)) % torch.cuda.device_count()
    return torch.device("cuda", chosen)


def in_plain_cell() -> bool:
    return _exported_plain is not None or _in_kernel()


def follow(model: Any) -> None:
    """In a plain cell a model stays where the notebook has it, and batches go there."""
    global _prepared_here
    _prepared_here = weakref.ref(model)


@contextmanager
def exported_plain_cell(uses_gpu: Callable[[], bool]) -> Iterator[None]:
    global _exported_plain
    _exported_plain = uses_gpu
    try:
        yield
    finally:
        _exported_plain = None


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block the helpers see a world of one, on this rank's device, and need no other rank."""
    global _alone
    _alone += 1
    try:
        yield
    finally:
        _alone -= 1


def is_alone() -> bool:
    """Whether this is inside `alone`."""
    return _alone > 0


def ensure_group(backend: str | None = None) -> None:
    """Under torchrun, initialise the default process group unless that is done. Elsewhere, do nothing."""
    if _alone or _initialised() or not _launched():
        return
    import torch
    import torch.distributed as dist

    here = device()
    own_gpu = False
    if here.type == "cuda":
        torch.cuda.set_device(here)
        visible = torch.cuda.device_count()
        # NCCL refuses two ranks on one GPU. Some schedulers show each rank only its own, and torchrun never does.
        own_gpu = local_world_size() <= visible or "TORCHELASTIC_RUN_ID" not in os.environ
    backend = backend or ("nccl" if own_gpu else "gloo")
    _log.debug("joining the launcher's group over %s, on %s", backend, here)
    dist.init_process_group(backend, timeout=_PATIENCE)
    # A thread of gloo's needs the GIL to let go of the last collective's tensors, and aborts the process if Python is
    # ending by then. Nothing tells when it has, and a model that holds the group keeps the thread from being joined.
    atexit.register(time.sleep, 0.1)


def cpu_group() -> ProcessGroup:
    """A group of all ranks that carries CPU tensors. Every rank must ask, since the first call may create it."""
    global _cpu_groups
    import torch.distributed as dist

    ensure_group()
    default = dist.group.WORLD
    assert default is not None
    if dist.get_backend() == "gloo":
        return default
    if _cpu_groups is None or _cpu_groups[0] is not default:
        _log.debug("making a gloo group beside the %s one", dist.get_backend())
        _cpu_groups = default, dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _cpu_groups[1]


def _initialised() -> Any:
    """`torch.distributed` if it has a default group, else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def _launched() -> bool:
    # Training pods export these variables to everything they run, a Jupyter server included.
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")) and not _in_kernel()


def _in_kernel() -> bool:
    if _host.current.device is not None or "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")
