"""Puts a rank together, and hands each of the kernel's orders to the part that serves it.

The main thread takes one order at a time, in the order of arrival. The channel's thread serves what cannot wait for
that, and never runs the user's code. A rank whose channel closes kills itself and all that it has started.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import queue
import signal
from types import FrameType
from typing import Any, NoReturn

import torch

import nbddp
from nbddp import _host
from nbddp._compat import interpreter, progress_bars
from nbddp._compat.pytorch import cuda, optim, use_counts, wrappers
from nbddp._compat.pytorch.distributed import c10d, flight_recorder
from nbddp._integrations import registry as frameworks
from nbddp._objects import dispatch
from nbddp._objects.kinds import code
from nbddp._objects.table import Namespace
from nbddp._protocol import log_forwarding
from nbddp._protocol import messages as m
from nbddp._protocol.channel import Channel, File, Link
from nbddp._protocol.conventions import LIVE_BAR
from nbddp._rank import shutdown
from nbddp._rank.cell_runner import CellRunner
from nbddp._rank.distributed.process_groups import Groups
from nbddp._rank.frontend import shell, tracebacks
from nbddp._rank.frontend.console import Console
from nbddp._rank.frontend.debugger import Debugger
from nbddp._rank.frontend.live_widgets import LiveWidgets
from nbddp._rank.frontend.peeking import Peeking
from nbddp._rank.gpu.rescue import Rescue
from nbddp._rank.insight.visual_session import VisualSession
from nbddp._rank.interrupts import Interrupts
from nbddp._rank.mapping.call_runner import CallRunner
from nbddp._rank.on_demand import OnDemand
from nbddp._rank.steering import Steering
from nbddp._rank.variable_sync import Variables
from nbddp._training import guards

_log = logging.getLogger(__name__)
_IDLE_AFTER = 0.2


@functools.cache
def load() -> Any:
    """What can be done once, before the fork. Returns the shell."""
    _host.current = Console(None)  # it says nothing: each rank tells of the features that were missed here
    for name in nbddp.__all__:
        if name not in ("launch", "map", "peek", "per_rank"):
            getattr(nbddp, name)
    wrappers.watch_ddp()
    c10d.EXCHANGES.install()
    # These two have no patches. They are probed here, and not in a signal handler or under a mode of the user's.
    optim.WHOLE_UPDATES.install()
    use_counts.USE_COUNTS.install()
    interpreter.find_classes_with(code.class_source)
    progress_bars.install(LIVE_BAR)
    frameworks.load()
    dispatch.for_class(torch.Tensor)  # imports the handlers
    return shell.create()


class Rank:
    def __init__(self, spec: m.RankSpec, channel: Channel, faults: int) -> None:
        self._spec, ipython = spec, load()
        self._orders: queue.SimpleQueue[tuple[m.Message, list[File]]] = queue.SimpleQueue()
        self._console = console = Console(spec.device)
        console.install()
        self._variables = variables = Variables(Namespace(ipython.user_ns, ipython.user_ns_hidden))
        self._groups = groups = Groups(spec)
        self._rescue = rescue = Rescue(lambda storage: id(storage) in variables.table.keys)
        interrupts = Interrupts(faults, rescue, abandon=self._abandon, outside_cell=variables.interrupt_pickling)
        self._steering = steering = Steering(console, groups, rescue, interrupts)
        self._on_demand = OnDemand(console, variables, interrupts)
        self._debugger = debugger = Debugger(console, spec.rank, self._on_demand.fetch)
        debugger.install()
        ipython.display_pub.send = console.display
        ipython.user_ns["__getattr__"] = self._on_demand.main_getattr
        self._visual, self._widgets = VisualSession(console), LiveWidgets(console, ipython.display_pub)
        self._link = link = Link(channel, self._on_message)  # all that `_on_message` uses must exist by here
        console.connect(link.send)
        self._peeking = Peeking(link, console, interrupts.on_main_thread, variables.pack_variable)
        calls = CallRunner(link, ipython, console, groups, interrupts, debugger, self._on_demand, self._orders)
        parts = variables, groups, rescue, interrupts, steering, debugger, calls, self._visual, self._widgets
        self._runner = CellRunner(spec, link, ipython, console, *parts)

    def serve(self) -> None:
        self._groups.export()
        try:
            gpu_id = cuda.claim(self._spec.device)
        except RuntimeError as error:
            _log.debug("could not claim %s", self._spec.device, exc_info=True)
            self._link.send(m.Joined(tracebacks.failure_of(error)))
            self._take_orders()
        if cuda.on_gpu():
            self._rescue.steps.install()
            flight_recorder.ROOTS.install()
            use_counts.after_conversions(self._runner.after_conversion)
        guards.install()
        frameworks.install()
        _log.debug("rank %d of %d is ready on %s", self._spec.rank, self._spec.world_size, self._spec.device)
        self._link.send(m.Ready(os.getpid(), gpu_id))
        self._take_orders()

    def _abandon(self, frame: FrameType) -> NoReturn:
        """The cell's code never gets its thread back, so the orders that follow are taken from here."""
        self._runner.abandon(frame)
        self._take_orders()

    def _take_orders(self) -> NoReturn:
        while True:
            self._obey(*self._next_order())

    def _next_order(self) -> tuple[m.Message, list[File]]:
        with contextlib.suppress(queue.Empty):
            return self._orders.get(timeout=_IDLE_AFTER)
        self._variables.tidy()
        return self._orders.get()

    def _obey(self, order: m.Message, files: list[File]) -> None:
        match order:
            case m.Run():
                with self._peeking.between_steps() if order.background else contextlib.nullcontext():
                    self._runner.run(order, files)
            case m.Listen():
                self._link.send(m.Listening(self._groups.listen()))
            case m.Join():
                try:
                    self._groups.join(order, self._variables.table)
                    self._link.send(m.Joined())
                except Exception as error:  # a backend may raise anything; the kernel shows it
                    _log.debug("could not join the group", exc_info=True)
                    self._link.send(m.Joined(tracebacks.failure_of(error)))
            case m.Fetch():
                self._link.send(*self._variables.fetch(order))
            case m.Forget():
                self._variables.forget(order.keys)
            case m.Rename():
                self._variables.table.rename(order.keys)
            case m.Leave():
                shutdown.leave(self._variables.drop_all)

    def _on_message(self, message: m.Message | None, files: list[File]) -> None:
        """On the channel's thread."""
        with self._steering.lock:
            match message:
                case None:
                    os.killpg(os.getpid(), signal.SIGKILL)
                case m.DebugLog():
                    log_forwarding.follow(message, files)
                case m.Shown():
                    self._console.shown.release()
                case m.Answer():
                    self._console.answers.put(message)
                case m.Supply():
                    self._on_demand.supplies.put((message, files))
                case m.Passable():
                    if message.owner != self._spec.rank:
                        self._debugger.passable.add(message.place)
                case m.Hold():
                    self._steering.hold(message.cell)
                case m.Release():
                    self._steering.release(message)
                case m.StopIsDue(cell):
                    self._console.stop_is_due = cell == self._console.cell
                case m.Peek():
                    self._peeking.begin(message)
                case m.DebugProtocol():
                    self._visual.hear(message)
                case m.WidgetMessage():
                    self._widgets.hear(message)
                case m.Abort():
                    self._steering.abort()
                case m.Run():
                    self._debugger.passable = set()  # here, or it could wipe a `Passable` that follows at once
                    self._orders.put((message, files))
                case _:
                    self._orders.put((message, files))
