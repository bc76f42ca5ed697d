"""The supervisor's loop. It forwards messages, drains the ranks' output, and notices exits.

It never blocks on a peer and never unpickles. When its channel to the kernel closes, it kills every descendant,
removes its folder and ends. What several ranks say alike goes to the kernel once.

Only the main thread touches its state. The links' threads and the signal handlers post tasks for that one.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import queue
import selectors
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from nbddp import _resources
from nbddp._node import processes
from nbddp._node.meters import Meter
from nbddp._node.rank_handle import Rank
from nbddp._node.server_handle import ForkServer
from nbddp._node.streams import Kind, Log
from nbddp._protocol import messages as m
from nbddp._protocol.channel import Channel, File, Link, LocalChannel
from nbddp._protocol.log_forwarding import LogRelay
from nbddp._protocol.shipping import MODULES_FOLDER

if TYPE_CHECKING:  # only a cluster's nodes have `cryptography`
    from nbddp._node.passing_on import Peers

_log = logging.getLogger(__name__)

_TICK = 0.03
_STATUS_EVERY = 0.2
_LOG_SHOWN = 800_000


def main(fd: str, kernel_pid: str) -> None:
    serve(LocalChannel(socket.socket(fileno=int(fd))), int(kernel_pid))


def serve(channel: Channel, parent: int | None = None, peers: Peers | None = None) -> None:
    """Run until the channel closes, or `parent` ends: a child that the kernel forked in C may hold the channel open."""
    # VS Code's stop button signals every descendant of the kernel. The fork server and new ranks inherit this.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _resources.allow_many_files()
    with tempfile.TemporaryDirectory(prefix="nbddp-", ignore_cleanup_errors=True) as folder:
        try:
            Supervisor(channel, Path(folder), parent, peers).run()
        finally:
            processes.kill_descendants()


class Supervisor:
    def __init__(self, channel: Channel, folder: Path, parent: int | None, peers: Peers | None) -> None:
        self._folder, self._parent, self._peers = folder, parent, peers
        self._can_fork = processes.adopt_orphans()
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._selector = selectors.DefaultSelector()
        self._bell, self._ring = socket.socketpair()
        self._running = True
        self._server: ForkServer | None = None
        self._ranks: dict[int, Rank] = {}
        self._output_logs: dict[int, Log] = {}
        self._segments: dict[int, File] = {}
        #: Exit codes by pid, kept while any rank's pid is still unknown.
        self._exits: dict[int, int] = {}
        self._cell = 0
        self._has_output = False
        #: The ranks that have yet to report on the cell, and those that have yet to answer a `Join`.
        self._busy: set[int] = set()
        self._joining: set[int] = set()
        #: Those answers, each with the ranks that gave it. They wait a tick for other ranks to say the same.
        self._held: dict[bytes, list[int]] = {}
        self._statuses: list[m.Status] = []
        self._ticked = self._statuses_sent = 0.0
        self._kernel = Link(channel, functools.partial(self._post, self._from_kernel))
        self._relay = LogRelay(self._kernel)

    def run(self) -> None:
        self._ring.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ, lambda: self._bell.recv(4096))
        self._selector.register(self._relay.socket, selectors.EVENT_READ, self._relay.drain)
        signal.set_wakeup_fd(self._ring.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: self._tasks.put(self._reap))
        for signum in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, lambda *_: setattr(self, "_running", False))
        while self._running and (self._parent is None or os.getppid() == self._parent):
            calm = _STATUS_EVERY if self._busy or self._statuses else 1
            for key, _ in self._selector.select(_TICK if self._has_output or self._held else calm):
                key.data()
            while not self._tasks.empty():
                self._tasks.get()()
            if time.monotonic() - self._ticked >= _TICK:
                self._ticked = time.monotonic()
                self._flush()

    def _read_output(self, rank: Rank, stream: Kind) -> None:
        self._has_output = True
        if not rank.read(stream, most=1 << 18):
            self._selector.unregister(rank.pipes[stream].fd)

    def _post(self, handler: Callable[..., None], *args: object) -> None:
        self._tasks.put(functools.partial(handler, *args))
        with contextlib.suppress(BlockingIOError):
            self._ring.send(b".")

    def _from_kernel(self, message: m.Message | None, files: list[File]) -> None:
        match message:
            case None:
                self._running = False
            case m.ToRanks():
                body, attached = m.decode(message.body), [self._segments[number] for number in message.segments]
                if isinstance(body, m.Join):
                    self._joining = set(message.ranks)
                for rank in self._among(message.ranks):
                    if isinstance(body, m.Release) and body.action == "interrupt":
                        rank.note_children()
                    rank.link.send(body, attached)
            case m.Begin(late=True):
                for rank in self._among(message.ranks):
                    self._busy.add(rank.number)
                    rank.begin(message.shown if rank.number in message.show else 0)
            case m.Begin():
                self._cell, self._busy = message.cell, set(message.ranks) & set(self._ranks)
                _log.debug("cell %d begins on ranks %s", self._cell, sorted(self._busy))
                shown = self._busy.intersection(message.show)
                for rank in self._ranks.values():
                    rank.begin(message.shown if rank.number in shown else 0)
            case m.Signal():
                for rank in self._among(message.ranks):
                    rank.signal(message.how)
            case m.Gauge():
                found = {r.number: r.meter.is_working() for r in self._among(sorted(self._busy)) if r.meter}
                working = [number for number in found if found[number] is True]
                idle = [number for number in found if found[number] is False]
                self._kernel.send(m.Gauged(message.cell, working, idle))
            case m.Segment():
                self._segments[message.id] = files[0]
                if not isinstance(self._kernel.channel, LocalChannel):
                    self._kernel.send(m.Stored(message.id))
            case m.Arriving() | m.Stored():  # the channel's own word on a segment that is on its way here
                self._kernel.send(message)
            case m.Offer() if self._peers:
                self._kernel.send(self._peers.offer(message, self._segments))
            case m.Collect() if self._peers:
                self._peers.collect(message, functools.partial(self._post, self._from_kernel))
            case m.Cancel() if self._peers:
                self._peers.cancel(message.ids)
            case m.GetSegment():
                self._kernel.send(m.Segment(message.id), [self._segments[message.id]])
            case m.DropSegments():
                for number in message.ids:
                    self._segments.pop(number, None)
            case m.Configure():
                self._configure(msgspec.structs.replace(message, fork=message.fork and self._can_fork))
            case m.Preload() if self._server and self._server.forks:
                self._server.link.send(message)
            case m.Spawn():
                self._spawn(message.ranks)
            case m.ReadLog():
                for rank in self._among([message.rank]):
                    rank.catch_up()
                log = self._output_log(message.rank)
                text, left_out = log.read(_LOG_SHOWN)
                self._kernel.send(m.LogText(text, str(log.path), left_out))
            case m.DebugLog(on):
                self._relay.switch(on)
                _log.debug("serving over a %s; ranks: %s", type(self._kernel.channel).__name__, sorted(self._ranks))
                if self._server:
                    self._relay.tell(self._server.link, "fork server")
                for rank in self._ranks.values():
                    self._relay.tell(rank.link, f"rank {rank.number}")

    def _among(self, numbers: list[int]) -> list[Rank]:
        return [self._ranks[number] for number in numbers if number in self._ranks]

    def _output_log(self, number: int) -> Log:
        if number not in self._output_logs:
            self._output_logs[number] = Log(self._folder / f"rank-{number}.log")
        return self._output_logs[number]

    def _configure(self, config: m.Configure) -> None:
        if config.extend:
            config.env[MODULES_FOLDER] = str(self._folder / "modules")
        if self._server and self._server.inventory and self._server.config == config:
            self._from_server(self._server, self._server.inventory)
        else:
            self._start_server(config)

    def _start_server(self, config: m.Configure) -> None:
        if self._server:
            self._server.close()
        self._server = ForkServer(config, functools.partial(self._post, self._from_server))
        self._relay.tell(self._server.link, "fork server")

    def _from_server(self, server: ForkServer, message: m.Message | None) -> None:
        if server is not self._server:
            return
        if isinstance(message, m.Inventory):
            server.inventory = message
            message.hostname, message.folder = socket.gethostname(), str(self._folder)
            message.cores, message.memory = _resources.permitted_cores(), _resources.free_memory()
            _log.debug("the fork server is ready: %s", message)
            self._kernel.send(message)
        elif isinstance(message, m.Spawned):
            for rank, pid in zip(self._among(server.owed.pop(0)), message.pids, strict=False):
                rank.started(pid)
            self._reap()
        elif message is None:
            _log.debug("the fork server has ended, and owed the ranks %s", server.owed)
            server.close()
            for rank in self._among([number for numbers in server.owed for number in numbers]):
                rank.code, rank.ends = -signal.SIGKILL, []
                self._bury(rank)
            if server.inventory is None:
                self._kernel.send(m.Trouble(f"the fork server ended while importing torch:\n{server.last_words()}"))
            else:
                self._kernel.send(m.Notice("the fork server had ended, and was replaced. Nothing was lost."))
                self._start_server(server.config)

    def _spawn(self, specs: list[m.RankSpec]) -> None:
        assert self._server is not None
        deliver = functools.partial(self._post, self._from_rank)
        ranks = [Rank(spec.rank, self._output_log(spec.rank), deliver) for spec in specs]
        for rank in ranks:
            self._ranks[rank.number] = rank
            self._relay.tell(rank.link, f"rank {rank.number}")
            for stream, pipe in rank.pipes.items():
                read = functools.partial(self._read_output, rank, stream)
                self._selector.register(pipe.fd, selectors.EVENT_READ, read)
        _log.debug("starting ranks %s; by fork: %s", [spec.rank for spec in specs], self._server.forks)
        if self._server.forks:
            self._server.owed.append([rank.number for rank in ranks])
            self._server.link.send(m.Spawn(specs), [end for rank in ranks for end in rank.ends])
            return
        for spec, rank in zip(specs, ranks, strict=True):
            rank.started(self._server.start_afresh(spec, rank.ends))

    def _from_rank(self, rank: Rank, message: m.Message | None, files: list[File]) -> None:
        if message is None:
            rank.connected = False
            rank.kill()
            self._bury(rank)
        elif isinstance(message, m.Status):
            if rank.meter:
                rank.meter.fill(message)
            self._statuses.append(message)
        elif isinstance(message, m.Report | m.Joined):
            if isinstance(message, m.Report):
                self._finish(rank)
            self._joining.discard(rank.number)
            self._held.setdefault(m.encode(message), []).append(rank.number)
            awaited = self._busy if isinstance(message, m.Report) else self._joining
            if not awaited:
                self._flush()
        else:
            if isinstance(message, m.Ready):
                rank.meter = Meter(message.pid, message.gpu_id)
            elif isinstance(message, m.Fetched):
                numbers = sorted({place.segment for place in message.places.values()})
                self._segments.update(zip(numbers, files, strict=True))
            elif isinstance(message, m.Returned):
                self._segments.update(zip(message.segments, files, strict=True))
                rank.catch_up()
                self._has_output = True
                self._send_statuses()  # what they have logged belongs to this call, and not to the next
            elif isinstance(message, m.Display | m.Ask | m.AtBreakpoint | m.Failed):
                rank.catch_up()  # what it printed before must be shown before
                self._send_output([rank], final=not isinstance(message, m.Display))
                if isinstance(message, m.Display):
                    rank.link.send(m.Shown())
            self._kernel.send(m.FromRanks([rank.number], m.encode(message)))

    def _finish(self, rank: Rank) -> None:
        """Send all that it has logged and printed, ahead of its report or its exit."""
        self._relay.drain()
        rank.catch_up()
        self._send_output([rank], final=True)
        rank.output.begin(0)
        self._busy.discard(rank.number)

    def _reap(self) -> None:
        self._exits.update(processes.reap())
        if self._server and self._server.pid in self._exits:
            self._server.alive = False
        for rank in list(self._ranks.values()):
            if rank.pid in self._exits and rank.code is None:
                rank.code = self._exits[rank.pid]
                rank.kill()
                self._bury(rank)
        if all(rank.pid for rank in self._ranks.values()):  # a rank may end before its pid is known
            self._exits.clear()

    def _bury(self, rank: Rank) -> None:
        """Report an exit once its last message has been read too."""
        if rank.connected or rank.code is None or self._ranks.get(rank.number) is not rank:
            return
        self._finish(rank)
        self._send_statuses()
        self._flush()
        for pipe in rank.pipes.values():
            with contextlib.suppress(KeyError):
                self._selector.unregister(pipe.fd)
        rank.link.close()
        del self._ranks[rank.number]
        self._kernel.send(rank.obituary())

    def _send_output(self, ranks: list[Rank], final: bool = False) -> None:
        parts = [(rank.number, kind, text) for rank in ranks for kind, text in rank.output.take(final)]
        if parts:
            self._kernel.send(m.Output(self._cell, parts))

    def _send_statuses(self) -> None:
        if self._statuses:
            self._kernel.send(m.Statuses(self._statuses))
            self._statuses, self._statuses_sent = [], time.monotonic()

    def _flush(self) -> None:
        self._has_output = False
        if self._kernel.backlog < 100:  # else the budget holds the output back, and bounds it
            self._send_output(self._among(sorted(self._busy)))
        if self._held or time.monotonic() - self._statuses_sent >= _STATUS_EVERY:
            self._send_statuses()
        for body, numbers in self._held.items():
            self._kernel.send(m.FromRanks(numbers, body))
        self._held = {}
