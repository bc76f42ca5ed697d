"""The kernel's links to the supervisors. Runs in the kernel.

All that they say arrives in one queue. Listeners hear each event once, on the thread that takes it from there, and
before that thread sees it. A node's loss is its last event.
"""

from __future__ import annotations

import logging
import queue
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nbddp import _debug_log, _host
from nbddp._errors import NbddpError
from nbddp._kernel.pool.launchers import Connection, Launcher, LocalLauncher
from nbddp._kernel.stop_button import StopButton
from nbddp._protocol import log_forwarding
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link

_log = logging.getLogger(__name__)

#: They come several times a second, so they are not logged.
_FREQUENT = (m.Output, m.Statuses, m.Display, m.Evidence, m.Arriving, m.Gauged, m.Held, m.WidgetMessage)


class Node:
    def __init__(self, index: int, connection: Connection, inbox: queue.SimpleQueue[Event | None]) -> None:
        self.index, self.name = index, connection.name
        self.address, self.local = connection.address, connection.local
        self.interface, self.certificate = connection.interface, connection.certificate
        self.inventory: m.Inventory | None = None
        self.trouble = ""
        self.alive = True
        #: The segments that its supervisor holds.
        self.segments: set[int] = set()
        self._inbox = inbox
        self.link = Link(connection.channel, self._deliver)

    @property
    def healthy(self) -> bool:
        return self.alive and not self.trouble

    def _deliver(self, message: m.Message | None, files: list[File]) -> None:
        if isinstance(message, m.DebugRecord):  # at once, since nobody reads the queue between cells
            log_forwarding.log_here(message, self.name)
        else:
            self._inbox.put(Event(self, message, files=files))


@dataclass
class Event:
    node: Node
    #: None if the node has been lost.
    message: m.Message | None
    #: The ranks that sent it, if it is not the supervisor's own.
    ranks: list[int] = field(default_factory=list)
    files: list[File] = field(default_factory=list)


class Nodes:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.launcher: Launcher = LocalLauncher()
        self.all: list[Node] = []
        #: Told of every event, whoever is waiting and for whatever.
        self.listeners: list[Callable[[Event], None]] = [self._keep_track]
        #: Called now and then during a wait, so that a view can redraw.
        self.while_waiting: Callable[[], None] = lambda: None
        self.say = say
        self._inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._put_back: deque[Event] = deque()
        self.button = StopButton(self.wake)

    def wake(self) -> None:
        """End a wait in `next`, from any thread."""
        self._inbox.put(None)

    @property
    def healthy(self) -> bool:
        return bool(self.all) and all(node.healthy for node in self.all)

    @property
    def is_quiet(self) -> bool:
        return self._inbox.empty() and not self._put_back

    def connect(self) -> None:
        """Start the supervisors that are missing. The others, and all that they hold, are left alone."""
        kept = {node.index: node for node in self.all if node.healthy}
        replaced = [node for node in self.all if node.index not in kept]
        self.drop(replaced)
        try:
            with self.button.armed():
                connections = self.launcher.start(self.say, kept.keys())
        except BaseException:
            if not self.all:
                self.launcher.stop()
            raise
        self._remove_folders(replaced)
        kept.update((index, Node(index, connection, self._inbox)) for index, connection in connections.items())
        self.all = [kept[index] for index in sorted(kept)]
        _log.debug("connected to %s", [connection.name for connection in connections.values()])
        self.follow_debug_log()

    def follow_debug_log(self) -> None:
        """Switch the log on or off on every node, as it is in the kernel."""
        for node in self.all:
            node.link.send(m.DebugLog(_debug_log.is_on()))

    def drop(self, nodes: Iterable[Node]) -> None:
        """Hang up on these nodes, which ends their supervisors and their ranks."""
        for node in nodes:
            node.link.close()
            if node.alive:
                _log.debug("hung up on %s", node.name)
                self._announce(Event(node, None))

    def close(self) -> None:
        nodes, self.all = self.all, []
        self.drop(nodes)
        self.launcher.stop()
        self._remove_folders(nodes)

    @staticmethod
    def _remove_folders(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.local and node.inventory:  # a supervisor that was killed leaves it behind
                shutil.rmtree(node.inventory.folder, ignore_errors=True)

    def _announce(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def next(self, timeout: float) -> Event | None:
        """None after the timeout, or at a press of the stop button."""
        return self._put_back.popleft() if self._put_back else self._take(timeout)

    def put_back(self, events: Sequence[Event]) -> None:
        self._put_back.extendleft(reversed(events))

    def _take(self, timeout: float) -> Event | None:
        try:
            event = self._inbox.get(timeout=timeout) if timeout > 0 else self._inbox.get_nowait()
        except queue.Empty:
            return None
        if event is None or not event.node.alive:
            return None
        if isinstance(event.message, m.FromRanks):
            event.ranks, event.message = event.message.ranks, m.decode(event.message.body)
        if not isinstance(event.message, _FREQUENT):
            what = "the end of the channel" if event.message is None else type(event.message).__name__
            _log.debug("heard %s from %s", what, f"ranks {event.ranks}" if event.ranks else event.node.name)
        self._announce(event)
        return event

    def catch_up(self) -> None:
        """Take in what has happened since the last cell."""
        while not self.is_quiet:
            self.next(0)

    def until(
        self, done: Callable[[], object], seconds: float | None, what: str, stoppable: bool = True
    ) -> Iterator[Event]:
        """The events that arrive until `done()`. `what` names the wait in `Overdue`."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not done():
            if stoppable:
                self.button.check()
            if deadline is not None and time.monotonic() > deadline:
                _log.debug("overdue: %s", what)
                raise Overdue(f"{what} took more than {seconds:g} s.")
            if event := self.next(0.05):
                yield event
            self.while_waiting()

    def wait(self, done: Callable[[], object], seconds: float | None, what: str, stoppable: bool = True) -> None:
        for _ in self.until(done, seconds, what, stoppable):
            pass

    def wait_aside(self, done: Callable[[], object]) -> None:
        """Wait in the middle of a cell, whose loop still gets every event afterwards, and any press of the button."""
        for _ in self.aside(done):
            pass

    def aside(self, done: Callable[[], object]) -> Iterator[Event]:
        while not done():
            if self.button.presses:
                raise NbddpError("The transfer was stopped.")
            if event := self._take(0.05):
                self._put_back.append(event)
                yield event
            self.while_waiting()

    def _keep_track(self, event: Event) -> None:
        match event.message:
            case None:
                event.node.alive = False
            case m.Inventory() as inventory:
                event.node.inventory = inventory
            case m.Trouble(text):
                event.node.trouble = text
            case m.Notice(text, once=True):
                _host.current.notice_once(text)
            case m.Notice(text, cell=0):
                self.say(text)


class Overdue(NbddpError):
    pass
