"""The fork server: it imports torch once, never touches CUDA or starts a thread, and forks ranks on request.

Ranks are forked through a child that exits at once, which hands them to the supervisor. So they outlive this process.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from nbddp._protocol import log_forwarding
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, LocalChannel
from nbddp._rank import startup

_log = logging.getLogger(__name__)
_FILES_PER_RANK = 5
#: In a throwaway child: the pipe for its result, which the ranks that it forks must close.
_reply: list[File] = []


def main(fd: str) -> None:
    channel = LocalChannel(socket.socket(fileno=int(fd)))
    log_forwarding.follow(*channel.receive())
    gc.disable()
    startup.load()
    channel.send(_inventory())
    with contextlib.suppress(EOFError, OSError):
        while True:
            gc.freeze()  # a collection on a rank would otherwise copy every page that it visits
            _serve(channel, *channel.receive())
    os._exit(0)


def _serve(channel: LocalChannel, message: m.Message, files: list[File]) -> None:
    if isinstance(message, m.Spawn):
        channel.send(m.Spawned(_in_child(lambda: _fork_ranks(message.ranks, files))))
    elif isinstance(message, m.DebugLog):
        log_forwarding.follow(message, files)
    elif isinstance(message, m.Preload):
        before = dict(os.environ)
        os.environ.update(message.env)
        for name in message.modules:
            try:
                importlib.import_module(name)
            except Exception:  # the rank that needs it will say what is wrong
                _log.debug("could not preload %s", name, exc_info=True)
        os.environ.clear()
        os.environ.update(before)
        inventory = _inventory()
        if inventory.unclean:
            channel.send(inventory)


def _fork_ranks(specs: list[m.RankSpec], files: list[File]) -> list[int]:
    pids = []
    for index, spec in enumerate(specs):
        pid = os.fork()
        if pid == 0:
            own = files[index * _FILES_PER_RANK : (index + 1) * _FILES_PER_RANK]
            fds = [os.dup(file.fd) for file in own]
            for file in (*files, *_reply):
                file.close()
            _exit_after(lambda: startup.become_rank(spec, fds))  # noqa: B023
        pids.append(pid)
    return pids


def _in_child(work: Callable[[], Any]) -> Any:
    """The result of `work`, which runs in a process that is then thrown away."""
    read, write = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(read)
        _reply.append(File(write))
        _exit_after(lambda: os.write(write, msgspec.json.encode(work())))
    os.close(write)
    result = os.read(read, 1 << 16)
    os.close(read)
    os.waitpid(pid, 0)
    return msgspec.json.decode(result)


def _exit_after(work: Callable[[], object]) -> NoReturn:
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _inventory() -> m.Inventory:
    import torch

    from nbddp._compat.pytorch import cuda

    # Counting may start CUDA. Where forking is unsafe, this process forks no ranks, and may as well count itself.
    gpus, poisoned = _in_child(cuda.survey) if sys.platform == "linux" else cuda.survey()
    unclean = "CUDA was started in the fork server" if poisoned else ""
    if threading.active_count() > 1:
        unclean = "a library started a thread in the fork server"
    return m.Inventory(gpus, cuda.backends(), str(torch.__version__), unclean)
