"""Makes the calls of a map that the kernel deals to this rank, one after another. Runs on a rank's main thread.

To the rest of the rank this is one cell, which leaves no trace in its variables, its settings or its random streams.
To the helpers and the frameworks each call is a cell of its own, in a world of one. A call's error ends only that call.
"""

from __future__ import annotations

import bdb
import contextlib
import gc
import inspect
import os
import queue
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy.random
import torch

from nbddp._compat import progress_bars
from nbddp._compat.pytorch import cuda
from nbddp._integrations import registry as frameworks
from nbddp._objects.patch import PatchError
from nbddp._objects.table import PROVIDED
from nbddp._process_state import setting_table
from nbddp._process_state.libraries.following import Follower
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link
from nbddp._protocol.records import FUNCTION
from nbddp._rank import execute
from nbddp._rank.distributed.process_groups import Groups
from nbddp._rank.frontend import tracebacks
from nbddp._rank.frontend.console import Console, flush_streams
from nbddp._rank.frontend.debugger import Debugger, Quit
from nbddp._rank.heartbeat import Heartbeat
from nbddp._rank.interrupts import Interrupts, involves
from nbddp._rank.mapping.call_variables import CallVariables
from nbddp._rank.on_demand import OnDemand
from nbddp._rules.seeds import NUMPY, PYTHON, TORCH
from nbddp._training import cell_boundary, world
from nbddp._usercode import ranked_modules

#: The share of the time that may go on collecting the garbage of earlier calls.
_FOR_GARBAGE = 0.02


@dataclass
class CallRunner:
    link: Link
    shell: Any
    console: Console
    groups: Groups
    interrupts: Interrupts
    debugger: Debugger
    on_demand: OnDemand
    orders: queue.SimpleQueue[tuple[m.Message, list[File]]]

    def run(
        self, order: m.Run, heartbeat: Heartbeat, libraries: Follower, until_cell_ends: contextlib.ExitStack
    ) -> None:
        """The rank is put back by `until_cell_ends`, which is closed even if a call never returns."""
        self.interrupts.forbid()
        self._cell, self._heartbeat, self._libraries = order.cell, heartbeat, libraries
        self._provided: dict[str, str] = {}
        self._collect_at = 0.0
        until_cell_ends.callback(gc.collect)
        # These two read the rank from the environment as they begin and as they end, so it is put back first.
        outer = until_cell_ends.enter_context(contextlib.ExitStack())
        until_cell_ends.enter_context(self.groups.alone(order.backend))
        outer.enter_context(frameworks.alone())
        outer.enter_context(ranked_modules.set_aside())
        until_cell_ends.enter_context(world.alone())
        self._variables = variables = CallVariables(self.on_demand.variables.namespace)
        until_cell_ends.enter_context(variables.in_place_of_own())
        until_cell_ends.callback(setattr, self.on_demand, "variables", self.on_demand.variables)
        self.on_demand.variables = variables
        self._settings, gpu_stream = setting_table.snapshot(preferences=False), cuda.random_state()
        until_cell_ends.callback(self._restore_settings)
        until_cell_ends.callback(cuda.set_random_state, gpu_stream)
        for message, files in self._messages(until_cell_ends):
            if isinstance(message, m.MapInputs):
                variables.start_from(message.changes, files)
                self._provided = message.provided
            else:
                self._serve(message, files)

    def _messages(self, until_cell_ends: contextlib.ExitStack) -> Iterator[tuple[m.MapInputs | m.Call, list[File]]]:
        """The kernel answers each `Returned`, even while it stops the map, so the wait need not be interrupted."""
        others: list[tuple[m.Message, list[File]]] = []
        until_cell_ends.callback(lambda: list(map(self.orders.put, others)))
        while True:
            message, files = self.orders.get()
            if not isinstance(message, m.MapInputs | m.Call | m.NoMoreCalls):
                others.append((message, files))
            elif message.cell != self._cell:
                continue
            elif isinstance(message, m.NoMoreCalls):
                return
            else:
                yield message, files

    def _serve(self, call: m.Call, files: list[File]) -> None:
        returned = m.Returned(call.cell)
        segments: dict[int, File] = {}
        try:
            try:
                self.interrupts.allow(call.cell)
                value = self._evaluate(call, files)
            finally:
                self.interrupts.forbid()
            # A call that swallows the stop returns what it had by then, which must not pass for its result.
            if self.interrupts.has_stopped(call.cell):
                raise KeyboardInterrupt
            self._end_call()
            returned.changes, segments = self._variables.pack(value, call.first_segment)
            del value
        except BaseException as error:
            if not self.console.connected or self.interrupts.has_stopped(call.cell):
                raise
            if involves(error, (Quit, bdb.BdbQuit)):
                raise
            returned.failure = _failure_of(error)
            self._collect_at = 0.0  # its frames may hold most of a GPU
            self._end_failed_call(returned)
        returned.segments = sorted(segments)
        flush_streams()
        with self._heartbeat.last_metrics(wait=not returned.fatal) as returned.metrics:
            self.link.send(returned, [segments[number] for number in returned.segments])
        if returned.fatal:
            self.link.drain()
            os._exit(70)

    def _evaluate(self, call: m.Call, files: list[File]) -> Any:
        namespace = self._variables.namespace
        self._restore_settings()
        self._variables.begin_call(call.changes, files)
        files.clear()
        self._libraries.follow(namespace)
        self._collect_garbage()
        device = str(self.console.device)
        namespace.variables.update(zip(PROVIDED, (0, 0, 1, torch.device(device)), strict=True))
        for name in self._provided.keys() & PROVIDED:
            namespace.variables[name] = device if self._provided[name] == "text" else namespace.get(f"@{name}")
        frameworks.begin_cell()
        random.seed(call.seeds[PYTHON])
        numpy.random.seed(call.seeds[NUMPY] >> 32)
        torch.manual_seed(call.seeds[TORCH])
        value = namespace.get(FUNCTION)(namespace.get(call.name))
        if inspect.iscoroutine(value):
            value = execute.run_coroutine(value)
        if not self.console.connected:  # the call forked, and the child ran on to its end
            os._exit(0)
        cuda.synchronize()
        return value

    def _end_call(self) -> None:
        self.debugger.reset()
        self.interrupts.restore()
        cell_boundary.end_cell()
        frameworks.end_cell()
        progress_bars.forget()
        self.shell.events.trigger("post_execute")  # shows the figures that are still open

    def _end_failed_call(self, returned: m.Returned) -> None:
        try:
            cuda.synchronize()
        except RuntimeError:
            returned.fatal = True
        else:
            self._end_call()

    def _restore_settings(self) -> None:
        now = setting_table.snapshot(preferences=False)
        setting_table.apply(setting_table.difference(self._settings, now))
        self.groups.export()
        cuda.make_current()

    def _collect_garbage(self) -> None:
        """A model in a cycle, as under a trainer, would otherwise keep its GPU memory into the next call."""
        began = time.monotonic()
        if began >= self._collect_at:
            gc.collect()
            self._collect_at = began + (time.monotonic() - began) / _FOR_GARBAGE


def _failure_of(error: BaseException) -> m.Failure:
    if not (isinstance(error, PatchError) and error.__cause__):
        return tracebacks.failure_of(error)
    failure = tracebacks.failure_of(error.__cause__)
    failure.hint = f"`{error.name}` could not be rebuilt on the rank, so the function was not called."
    return failure
