"""Starts, signals and reaps the supervisor's descendants. It runs there, and signals no other process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from nbddp._protocol.conventions import python_command
from nbddp._resources import cgroup_counters, cgroup_folders

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> bool:
    """Become the parent of every descendant that loses its own. Forked ranks do so on purpose."""
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def start(module: str, args: Sequence[object], env: dict[str, str], fds: Sequence[int], output: int) -> int:
    process = subprocess.Popen(
        python_command(module, *args),
        env=env,
        pass_fds=fds,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    process.returncode = 0  # `reap` waits for it, not the subprocess module
    return process.pid


def reap() -> Iterator[tuple[int, int]]:
    """The children that have ended, each with its exit code; a negative one is a signal."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def send(pid: int, signum: int) -> None:
    """As for `os.kill`, a negative `pid` means the group that it leads."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def children_of(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def interrupt(children: Sequence[psutil.Process]) -> None:
    for child in children:
        with contextlib.suppress(psutil.Error):  # psutil checks that the pid is still that process's
            child.send_signal(signal.SIGINT)


def kill_descendants(seconds: float = 3) -> None:
    deadline = time.monotonic() + seconds
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in our cgroup if it counts, else anywhere."""
    files = (folder / name for folder in cgroup_folders("memory") for name in ("memory.events", "memory.oom_control"))
    for file in (*files, Path("/proc/vmstat")):
        if "oom_kill" in (counters := cgroup_counters(file)):
            return counters["oom_kill"]
    return 0
