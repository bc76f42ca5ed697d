"""The seam: every CUDA and NCCL call that a rank makes for nbddp, with what stands in for it on the CPU.

The order on a rank is `claim`, then the process group, then the first unpickling. Each call names the rank's GPU, since
a cell may have made another one current, and a side thread starts with GPU 0.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._compat.features import Feature

_log = logging.getLogger(__name__)

#: While one thread captures a CUDA graph, a CUDA call from any other fails, and spoils the capture.
_capturing = False
_looking = threading.RLock()
_side_streams: list[Any] = []


def _begin_capture(original: Any, *args: Any, **kwargs: Any) -> None:
    global _capturing
    with _looking:
        original(*args, **kwargs)
        _capturing = True


def _end_capture(original: Any, *args: Any, **kwargs: Any) -> None:
    global _capturing
    try:
        original(*args, **kwargs)
    finally:
        _capturing = False


CAPTURES = Feature(
    "Keeping out of a CUDA graph's capture",
    "torch",
    "capturing a CUDA graph on a rank may fail",
    patches={"torch.cuda:CUDAGraph.capture_begin": _begin_capture, "torch.cuda:CUDAGraph.capture_end": _end_capture},
)
BAD_FORKS = Feature(
    "Noticing that CUDA started before a fork",
    "torch",
    'ranks fail to start after importing a library that starts CUDA, unless `DDPMagics.start_method` is "spawn"',
    needs=["torch.cuda:_is_in_bad_fork"],
)
NCCL_ABORT = Feature(
    "Aborting NCCL",
    "torch",
    "a rank that is blocked in a collective has to be killed",
    needs=["torch.distributed.distributed_c10d:_abort_process_group"],
)


def survey() -> tuple[int, bool]:
    """How many GPUs are visible, and whether CUDA is unusable in forks. It may start CUDA: call it in a throwaway."""
    if not torch.backends.cuda.is_built():
        return 0, False
    poisoned = in_bad_fork()
    return torch.cuda.device_count(), poisoned


def in_bad_fork() -> bool:
    return BAD_FORKS.holds and bool(torch.cuda._is_in_bad_fork())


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
    # Now, since making one may wait for a GPU that is stuck. torch hands out the same 32 streams of a priority again
    # and again, so this has one that neither NCCL nor FSDP uses.
    _side_streams.append(torch.cuda.Stream(device, priority=-2))
    CAPTURES.install()
    return str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))


def own_index() -> int:
    return _own().index


def free_memory() -> int:
    return torch.cuda.mem_get_info(_own())[0]


def make_current() -> None:
    if on_gpu():
        torch.cuda.set_device(_own())


def is_capturing() -> bool:
    return _capturing


@contextlib.contextmanager
def looking() -> Iterator[bool]:
    """Around a side thread's CUDA calls. It says whether they may be made, and no capture begins meanwhile."""
    with _looking:
        allowed = on_gpu() and not _capturing
        if allowed and threading.current_thread() is not threading.main_thread():
            with contextlib.suppress(RuntimeError):  # after a device-side assertion, every CUDA call fails
                make_current()  # or asking about an event would take memory on GPU 0 for a context
        yield allowed


def group_options(backend: str) -> dict[str, Any]:
    """Naming the device makes NCCL connect, and so fail, at once rather than in the user's first collective."""
    return {"device_id": _own()} if on_gpu() and "nccl" in backend else {}


def synchronize() -> None:
    """Wait for queued work. NCCL collectives return once queued, so this is where a rank may find itself stuck."""
    if on_gpu() and not _capturing:
        torch.cuda.synchronize(_own())


def has_queued_work() -> bool:
    with looking() as allowed, contextlib.suppress(RuntimeError):
        return allowed and not torch.cuda.default_stream(_own()).query()
    return False


def event_now() -> Any:
    """An event that the GPU passes once it has done all that is queued by now."""
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(_own()))
    return event


def timing_event() -> Any:
    """None on the CPU, and during a capture."""
    if not on_gpu() or _capturing:
        return None
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """For a side thread, to get past whatever the cell has queued."""
    make_current()
    with torch.cuda.stream(_side_streams[0]):
        yield


def reaches(tensor: torch.Tensor) -> bool:
    """Whether work on this rank's GPU can write to it. bitsandbytes' paged state only looks like the CPU's."""
    return tensor.device == _own() or (tensor.is_cpu and (tensor.is_pinned() or getattr(tensor, "is_paged", False)))


def release_cache() -> None:
    if on_gpu():
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()


def abort_nccl() -> None:
    """Afterwards torch.distributed has no groups at all. If this fails or hangs, a blocked rank is killed."""
    try:
        make_current()
        if NCCL_ABORT.holds:
            dist.distributed_c10d._abort_process_group()
    except (RuntimeError, ValueError):
        _log.debug("aborting NCCL failed", exc_info=True)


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
