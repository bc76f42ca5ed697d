"""Takes one `Run` from the receipt of its variables to its `Report`. Runs on a rank's main thread.

Every `Run` is answered by exactly one `Report`, unless the process dies. A stop can land only while variables are
unpickled and while the user's code runs. Nothing is reported until the GPU has run dry and been mended.
"""

from __future__ import annotations

import bdb
import contextlib
import ctypes
import gc
import inspect
import logging
import os
import traceback
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, NoReturn

import torch

from nbddp._compat import progress_bars
from nbddp._compat.pytorch import cuda, wrappers
from nbddp._compat.pytorch.distributed import c10d, cpp_log
from nbddp._compat.pytorch.optim import is_optimizer_code
from nbddp._integrations import registry as frameworks
from nbddp._integrations import trackers
from nbddp._objects.patch import PatchError
from nbddp._objects.table import PROVIDED, UNBOUND
from nbddp._process_state.rank_state import RankProcessState
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link
from nbddp._rank import compare_meter, execute
from nbddp._rank.distributed import wait_probe
from nbddp._rank.distributed.collective_hooks import Strict
from nbddp._rank.distributed.process_groups import Groups
from nbddp._rank.frontend import tracebacks
from nbddp._rank.frontend.console import Console, flush_streams
from nbddp._rank.frontend.debugger import Debugger, Quit
from nbddp._rank.frontend.live_widgets import LiveWidgets
from nbddp._rank.frontend.shell import plain
from nbddp._rank.gpu.rescue import Rescue
from nbddp._rank.heartbeat import Heartbeat
from nbddp._rank.insight import nan_search, step_timer
from nbddp._rank.insight.visual_session import VisualSession
from nbddp._rank.interrupts import Interrupts, involves
from nbddp._rank.mapping.call_runner import CallRunner
from nbddp._rank.steering import Steering
from nbddp._rank.variable_sync import Variables, remember_source
from nbddp._training import cell_boundary, global_rank

_log = logging.getLogger(__name__)
_EPOCHS = 1 << 16  # per cell; the kernel's own come from the upper half


@dataclass
class CellRunner:
    spec: m.RankSpec
    link: Link
    shell: Any
    console: Console
    variables: Variables
    groups: Groups
    rescue: Rescue
    interrupts: Interrupts
    steering: Steering
    debugger: Debugger
    calls: CallRunner
    visual: VisualSession
    widgets: LiveWidgets

    def __post_init__(self) -> None:
        self._process_state = RankProcessState(self.spec.rank)
        self._heartbeat = Heartbeat(self.spec.rank, self.console, self.interrupts, self.rescue)
        self._order = m.Run(0, "cell")
        self._grad_enabled = True
        #: Of the latest error, for a post-mortem.
        self._traceback: TracebackType | None = None
        self._failed_last = False
        #: The cell failed inside an optimizer, which may have updated only some of its parameters.
        self._torn = False

    def run(self, order: m.Run, files: list[File]) -> None:
        console = self.console
        self._begin(order)
        received, failed = False, True
        try:
            try:
                self._receive(order, files)
                received, console.state = True, "running"
                self._execute(order)
                failed = False
            finally:
                self.interrupts.forbid()
        except BaseException as error:
            self.interrupts.forbid()  # a stop may have landed just before the one above
            if not console.connected:
                os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
            self._fail(order, error)
        if not console.connected:  # the cell forked, and the child ran on to its end
            os._exit(0)
        self._failed_last = failed
        self._report(order, received, failed)

    def abandon(self, frame: FrameType) -> None:
        """On top of code that swallows every exception, or beside code that is blocked. That code must never go on."""
        self.interrupts.forbid()
        cuda.make_current()
        torch.set_grad_enabled(self._grad_enabled)
        failure = m.Failure("KeyboardInterrupt", "", tracebacks.stack_of(frame))
        self.link.send(m.Failed(self._order.cell, failure, "interrupted"))
        self._report(self._order, received=self._process_state.begun, failed=True, stuck=True)

    def after_conversion(self, module: torch.nn.Module) -> None:
        """Inside a function or a loop, the end of the statement that moved a module may be hours away."""
        if self.console.state == "running":
            self.rescue.note((*module.parameters(), *module.buffers()))
            self._free([])

    def _begin(self, order: m.Run) -> None:
        _log.debug("cell %d: begins as a %s, with %d bytes of changes", order.cell, order.mode, len(order.changes))
        self.console.begin(order.cell)
        self._order = order
        self.groups.begin_cell()
        self.console.state, self.console.guards = "receiving", frozenset(order.guards)
        self._heartbeat.begin()
        if order.mode != "debug":
            self._traceback = None
            self.rescue.begin_cell()
            if self._failed_last:
                gc.collect()  # what its frames held: GPU memory, and loaders whose workers new ones would inherit

    def _receive(self, order: m.Run, files: list[File]) -> None:
        self.groups.export()
        cuda.make_current()
        self._process_state.receive(order.ambient)
        self.interrupts.allow(order.cell)
        self._process_state.import_libraries()
        patch = self.variables.receive(order.changes, files, order.cell * _EPOCHS)
        self.interrupts.forbid()
        self.variables.finish(patch)
        files.clear()
        self._process_state.libraries.follow(self.variables.namespace)
        self._provide(order.provided)
        self.variables.begin(order.roots)
        self._process_state.begin(unpickled=bool(order.changes))

    def _provide(self, provided: dict[str, str]) -> None:
        """Bind `rank` and its like. `provided` has those for which the notebook's own variable wins."""
        spec, namespace = self.spec, self.variables.namespace
        own = (spec.rank, spec.local_rank, int(os.environ["WORLD_SIZE"]), torch.device(spec.device))
        namespace.variables.update(zip(PROVIDED, own, strict=True))
        for name in provided.keys() & PROVIDED:
            namespace.variables[name] = spec.device if provided[name] == "text" else namespace.get(f"@{name}")

    def _execute(self, order: m.Run) -> None:
        self._apply_options(order)
        cell_boundary.begin_cell()
        frameworks.begin_cell()
        trackers.begin_cell(None if order.measure else order.lead == self.spec.rank)
        self._grad_enabled = torch.is_grad_enabled()
        self.interrupts.allow(order.cell)
        namespace = self.variables.namespace
        with contextlib.ExitStack() as watching:
            self.widgets.begin(order.widgets == self.spec.rank)
            if order.measure:
                watching.enter_context(compare_meter.measured(namespace, order.roots))
            if order.detect_nan:
                watching.enter_context(nan_search.searching())
            if order.debug and order.lead == self.spec.rank:
                watching.enter_context(self.visual.attached(order.debug))
            value = self._evaluate(order)
            cuda.synchronize()
            wait_probe.finish_collectives()
        self.debugger.reset()
        if order.mode == "call" or (value is not None and "@result" in order.roots):
            namespace.set("@result", value)
        if order.mode == "cell" and namespace.get("@result") is not UNBOUND:
            data, metadata = self.shell.display_formatter.format(value)
            if data:
                self.console.display("result", plain(data), plain(metadata))
        self.shell.events.trigger("post_execute")  # shows the figures that are still open

    def _apply_options(self, order: m.Run) -> None:
        until_cell_ends = self.steering.until_cell_ends
        if order.file:
            remember_source(order.file, order.source)
        if order.strict:
            c10d.COLLECTIVE_HOOK.require()
            until_cell_ends.enter_context(c10d.before_collectives(Strict(order.cell, self.groups.store)))
        if order.profile:
            until_cell_ends.enter_context(step_timer.profiling(self.console))
        if order.threads:
            until_cell_ends.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(order.threads)
        if "alone" in order.provided:
            until_cell_ends.enter_context(global_rank.left_alone())

    def _evaluate(self, order: m.Run) -> Any:
        namespace = self.variables.namespace
        if order.mode == "cell":
            return execute.run_cell(order, namespace.variables, self._free)
        if order.mode == "call":
            function, args, kwargs = namespace.get("@call")
            value = function(*args, **kwargs)
            return execute.run_coroutine(value) if inspect.iscoroutine(value) else value
        if order.mode == "map":
            self.calls.run(order, self._heartbeat, self._process_state.libraries, self.steering.until_cell_ends)
        elif self._traceback:
            self.debugger.post_mortem(self._traceback)
        return None

    def _free(self, names: list[str]) -> None:
        with self.interrupts.forbidden():
            self.variables.releasing.release(names)

    def _fail(self, order: m.Run, error: BaseException) -> None:
        self.debugger.reset()
        failure = tracebacks.failure_of(error)
        if isinstance(error, PatchError) and error.__cause__:
            failure = tracebacks.failure_of(error.__cause__)
            failure.hint = f"`{error.name}` could not be rebuilt on the ranks, so the cell did not run."
        failed = m.Failed(order.cell, failure)
        # Frameworks turn an interrupt into `sys.exit`, and a broken group turns it into an error.
        if involves(error, (Quit, bdb.BdbQuit)):
            failed.kind = "quit"
        elif involves(error, KeyboardInterrupt):
            failed.kind = "interrupted"
        elif order.mode != "debug":
            self._traceback = error.__traceback__
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            self._torn = is_optimizer_code(innermost) and innermost.f_code.co_name != "__init__"
        _log.debug("cell %d: %s by %s", order.cell, failed.kind, type(error).__name__)
        flush_streams()
        self.link.send(failed)
        self.shell.events.trigger("post_execute")

    def _report(self, order: m.Run, received: bool, failed: bool, stuck: bool = False) -> None:
        report = m.Report(order.cell, received, abandoned="stuck" if stuck else None)
        if not stuck:
            self.interrupts.restore()
        if not self._settle_gpu():
            report.abandoned = "cuda"
        self.steering.end_cell()
        cell_boundary.end_cell()
        frameworks.end_cell()
        progress_bars.forget()
        self._heartbeat.send_last_metrics()
        report.ambient = self._process_state.end()
        report.groups = self.groups.changed_subgroups()
        if received:
            with cpp_log.silenced():  # on a full GPU, it warns of each fingerprint that falls back to the CPU
                report.changes = self.variables.report(order.roots, set(order.attributes), self.rescue.is_spoilt)
        report.broken, report.calls = self.groups.broken, self.groups.calls()
        report.condition = max(self.rescue.condition, m.Condition.TORN if self._torn else m.Condition.CLEAN)
        report.steps, self._torn = list(self.rescue.steps.queued.values()), False
        report.counts, report.wrappers = self.groups.counts(), bool(wrappers.live_wrappers())
        state: m.State = "failed" if failed else "done"
        _log.debug(
            "cell %d: %s, with its state %s (abandoned: %s, storages spoilt: %d, optimizer steps: %s, collectives: %s)",
            *(order.cell, state, report.condition.name, report.abandoned),
            *(len(self.rescue.spoilt), report.steps, report.counts),
        )
        flush_streams()
        ctypes.CDLL(None).fflush(None)
        self.console.state = state
        self.link.send(report)

    def _settle_gpu(self) -> bool:
        """Wait for the GPU, and mend it. False if CUDA is unusable and the report must come from the rescue's copy."""
        try:
            cuda.synchronize()  # without the lock, since an abort may be what ends this wait
            with self.steering.lock:  # an abort that is under way comes first
                cuda.synchronize()
                self.rescue.mend()
        except RuntimeError as error:
            _log.debug("CUDA is unusable", exc_info=True)
            with self.steering.lock:
                if not self.rescue.salvage():
                    self._die_of(error)
            return False
        return True

    def _die_of(self, error: RuntimeError) -> NoReturn:
        """CUDA is unusable in this process from here on, so have it replaced."""
        flush_streams()
        self.link.send(m.Failed(self._order.cell, tracebacks.failure_of(error), "fatal"))
        self.link.drain()
        os._exit(70)
