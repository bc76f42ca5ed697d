"""The seam: every CUDA and NCCL call that a rank makes for nbddp, with what stands in for it on the CPU.

The order on a rank is `claim`, then the process group, then the first unpickling. Each call names the rank's GPU, since
a cell may have made another one current, and a side thread starts with GPU 0.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _host


def survey() -> tuple[int, bool]:
    """How many GPUs are visible, and whether CUDA is unusable in forks. It may start CUDA: call it in a throwaway."""
    if not torch.backends.cuda.is_built():
        return 0, False
    poisoned = in_bad_fork()
    return torch.cuda.device_count(), poisoned


def in_bad_fork() -> bool:
    return bool(getattr(torch.cuda, "_is_in_bad_fork", bool)())


def backends() -> list[str]:
    return [name for name in dist.Backend.backend_list if name != "undefined" and dist.is_backend_available(name)]


def on_gpu() -> bool:
    return (_host.current.device or "cpu") != "cpu"


def _own() -> torch.device:
    return torch.device(_host.current.device or "cpu")


def claim(device: str) -> str:
    """Make `device` this process's own, and return the id by which NVML knows it."""
    if device == "cpu":
        return ""
    torch.cuda.set_device(device)
    return str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))


def group_options(backend: str) -> dict[str, Any]:
    """Naming the device makes NCCL connect, and so fail, at once rather than in the user's first collective."""
    return {"device_id": _own()} if on_gpu() and "nccl" in backend else {}


def synchronize() -> None:
    """Wait for queued work. NCCL collectives return once queued, so this is where a rank may find itself stuck."""
    if on_gpu():
        torch.cuda.synchronize(_own())


def release_cache() -> None:
    if on_gpu():
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()


def abort_nccl() -> None:
    """Afterwards torch.distributed has no groups at all. If this fails or hangs, a blocked rank is killed."""
    with contextlib.suppress(RuntimeError, ValueError):
        torch.cuda.set_device(_own())
        dist.distributed_c10d._abort_process_group()


def nccl_trace(entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
    if dump is None or not on_gpu():
        return {}
    with contextlib.suppress(RuntimeError):  # after a device-side assertion, every CUDA call fails
        if threading.current_thread() is not threading.main_thread():
            torch.cuda.set_device(_own())  # it queries events, which would take memory on GPU 0 for a context
        return dict(pickle.loads(dump(entries, False, False)))
    return {}


def _generator() -> torch.Generator:
    """`claim` has started CUDA, which makes the generators."""
    return torch.cuda.default_generators[_own().index]


def seed(value: int) -> None:
    if on_gpu():
        _generator().manual_seed(value)


def random_state() -> bytes:
    return bytes(_generator().get_state().tolist()) if on_gpu() else b""


def set_random_state(state: bytes) -> None:
    if on_gpu() and state:
        _generator().set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
