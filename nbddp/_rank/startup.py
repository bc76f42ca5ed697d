"""How a process becomes a rank, whether it was forked or is a fresh interpreter.

It imports no torch until the defaults below are set, and ties the rank to its supervisor's life before anything slow.
"""

from __future__ import annotations

import ctypes
import faulthandler
import fcntl
import functools
import gc
import io
import multiprocessing
import os
import signal
import socket
import sys
from typing import Any

import msgspec

from nbddp._protocol import log_forwarding
from nbddp._protocol import messages as m
from nbddp._protocol.channel import LocalChannel
from nbddp._protocol.conventions import INSIST, python_command

#: Read when torch is imported or a group is made. The user's own values win.
_DEFAULTS = {
    "TORCH_FR_BUFFER_SIZE": "512",  # the flight recorder tells what a rank waits in
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # nbddp aborts collectives itself
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # the monitor would kill a rank that sits at a breakpoint
    "TORCH_NCCL_ENABLE_TIMING": "1",  # tells a GPU that is stuck in a collective from one that has yet to reach it
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # the watchdog would crash a rank before it can name a device-side assertion
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # with the next: the watchdog would sleep for a minute after an error
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",  # about a choice that was nbddp's
}
_LINE_BUFFERED = 1


@functools.cache
def load() -> Any:
    """Import all that a rank needs. Returns the controller of the BLAS thread pools."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    import threadpoolctl
    import torch

    torch.compiler.disable(lambda: None)  # imports Dynamo, as DDP and the optimizers would, which takes seconds

    from nbddp._rank import rank

    rank.load()
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def main(spec: str, *fds: str) -> None:
    become_rank(msgspec.json.decode(spec, type=m.RankSpec), [int(fd) for fd in fds], forked=False)


def become_rank(spec: m.RankSpec, fds: list[int], forked: bool = True) -> None:
    channel, out, err, faults, lifeline = fds
    if os.getsid(0) != os.getpid():
        os.setsid()
    _take_streams(out, err)
    _die_with_supervisor(lifeline)
    blas = load()
    import torch

    from nbddp._compat import interpreter
    from nbddp._compat.pytorch import cuda
    from nbddp._rank import rank

    if forked and spec.device != "cpu" and cuda.in_bad_fork():
        for fd in fds:
            os.set_inheritable(fd, True)
        os.execv(sys.executable, python_command(__name__, msgspec.json.encode(spec).decode(), *fds))
    for fd in fds:
        os.set_inheritable(fd, False)
    os.close(out)
    os.close(err)
    faulthandler.enable(faults)
    signal.signal(INSIST, lambda *_: None)
    gc.enable()
    os.environ.update(spec.env)
    if forked:
        interpreter.disown_finalizers()
    if sys.platform == "linux":  # only a forked loader worker knows the notebook's classes
        multiprocessing.set_start_method("fork", force=True)
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(spec.threads)
        torch.set_num_threads(spec.threads)
        blas.limit(limits=spec.threads)
    sys.argv[:] = [""]
    to_supervisor = LocalChannel(socket.socket(fileno=channel))
    log_forwarding.follow(*to_supervisor.receive())
    rank.Rank(spec, to_supervisor, faults).serve()


def _die_with_supervisor(lifeline: int) -> None:
    """Have Linux kill this whole group when the pipe closes. That needs neither a thread nor the GIL."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _take_streams(out: int, err: int) -> None:
    """Line-buffered, so that lines from Python and from C keep their order and a crash loses none."""
    for name, fd, target in (("stdout", out, 1), ("stderr", err, 2)):
        stream = getattr(sys, name)  # libraries' log handlers hold this very object
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        os.dup2(fd, target)
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setvbuf(stdout, None, _LINE_BUFFERED, 0)
