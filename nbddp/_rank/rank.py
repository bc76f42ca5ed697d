"""A rank's life. Its main thread takes one order at a time; the channel's thread serves what cannot wait for that.

Every `Run` is answered by exactly one `Report`, unless the process dies.
"""

from __future__ import annotations

import bdb
import contextlib
import ctypes
import functools
import gc
import inspect
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import Any, NoReturn

import torch

import nbddp
from nbddp._compat.pytorch import cpp_log, cuda, wrappers
from nbddp._integrations import registry as frameworks
from nbddp._objects import dispatch
from nbddp._objects.origins import is_library_file
from nbddp._objects.patch import PatchError
from nbddp._objects.table import PROVIDED, UNBOUND, Namespace
from nbddp._process_state.rank_state import RankProcessState
from nbddp._protocol import messages as m
from nbddp._protocol.channel import Channel, File, Link
from nbddp._rank import compare_meter, execute, rank_side, shutdown
from nbddp._rank.distributed import collective_hooks, wait_probe
from nbddp._rank.distributed.process_groups import Groups
from nbddp._rank.frontend import progress_bars, shell, tracebacks
from nbddp._rank.frontend.console import Console, flush_streams
from nbddp._rank.frontend.debugger import Debugger, Quit
from nbddp._rank.gpu.freeing import after_conversions
from nbddp._rank.gpu.rescue import Rescue
from nbddp._rank.heartbeat import Heartbeat
from nbddp._rank.interrupts import Interrupts, involves, is_optimizer_code
from nbddp._training import cell_boundary, global_rank, guards

_IDLE_AFTER = 0.2
_EPOCHS = 1 << 16  # per cell; the kernel's own come from the upper half


@functools.cache
def load() -> Any:
    """What can be done once, before the fork."""
    for name in nbddp.__all__:
        if name not in ("launch", "per_rank"):
            getattr(nbddp, name)
    wrappers.watch_ddp()
    collective_hooks.watch_exchanges()
    rank_side.find_notebook_classes()
    progress_bars.install()
    frameworks.load()
    dispatch.for_class(torch.Tensor)  # imports the handlers
    is_library_file(torch.__file__)  # finds the libraries' folders
    return shell.create()


class Rank:
    def __init__(self, spec: m.RankSpec, channel: Channel, faults: int) -> None:
        self._spec, self._shell = spec, load()
        self._orders: queue.SimpleQueue[tuple[m.Message, list[File]]] = queue.SimpleQueue()
        self._supplies: queue.SimpleQueue[tuple[m.Supply, list[File]]] = queue.SimpleQueue()
        self._rescue = Rescue(lambda storage: id(storage) in self._variables.table.keys)
        self._interrupts = Interrupts(faults)
        self._interrupts.otherwise, self._interrupts.abandon = self._interrupt_pickling, self._abandon
        self._interrupts.settle, self._interrupts.needs_mending = self._rescue.settle, lambda: self._rescue.is_due
        self._console = Console(spec.device, lambda message: self._link.send(message))
        self._console.install()
        self._shell.display_pub.send = self._console.display
        self._variables = rank_side.Variables(Namespace(self._shell.user_ns, self._shell.user_ns_hidden))
        self._shell.user_ns["__getattr__"] = self._missing_class
        self._groups = Groups(spec)
        self._debugger = Debugger(self._console, spec.rank, self._need)
        self._debugger.install()
        self._process_state = RankProcessState(spec.rank)
        is_ending = lambda: self._interrupts.ending == self._console.cell  # noqa: E731
        self._heartbeat = Heartbeat(spec.rank, self._console, is_ending, self._rescue)
        self._order = m.Run(0, "cell")
        self._grad_enabled = True
        self._hooks = contextlib.ExitStack()
        self._pause: collective_hooks.Pause | None = None
        self._steering = threading.Lock()  # a cell does not end in the middle of a pause or an abort
        self._traceback: TracebackType | None = None
        self._failed_last = self._torn = False
        self._link = Link(channel, self._on_message)

    def serve(self) -> None:
        self._groups.export()
        try:
            gpu_id = cuda.claim(self._spec.device)
        except RuntimeError as error:
            self._link.send(m.Joined(tracebacks.failure_of(error)))
            self._take_orders()
        if cuda.on_gpu():
            self._rescue.steps.install()
            collective_hooks.watch_roots()
            after_conversions(self._converted)
        guards.install()
        frameworks.install()
        self._link.send(m.Ready(os.getpid(), gpu_id))
        self._take_orders()

    def _take_orders(self) -> NoReturn:
        while True:
            self._obey(*self._next_order())

    def _next_order(self) -> tuple[m.Message, list[File]]:
        with contextlib.suppress(queue.Empty):
            return self._orders.get(timeout=_IDLE_AFTER)
        self._variables.tidy()
        return self._orders.get()

    def _on_message(self, message: m.Message | None, files: list[File]) -> None:
        with self._steering:
            self._steer(message, files)

    def _steer(self, message: m.Message | None, files: list[File]) -> None:
        match message:
            case None:
                os.killpg(os.getpid(), signal.SIGKILL)
            case m.Shown():
                self._console.shown.release()
            case m.Answer():
                self._console.answers.put(message)
            case m.Supply():
                self._supplies.put((message, files))
            case m.Passable() if message.owner != self._spec.rank:
                self._debugger.passable.add(message.place)
            case m.Hold() if message.cell == self._console.cell and self._console.state == "running":
                self._interrupts.ending = message.cell
                if self._pause is None:
                    self._pause = self._hooks.enter_context(
                        collective_hooks.before_collectives(collective_hooks.Pause())
                    )
                self._link.send(m.Held(message.cell, self._pause.paused, self._groups.counts()))
            case m.Release():
                self._obey_release(message)
            case m.Abort():
                self._abort()
            case m.Run():
                self._debugger.passable = set()
                self._orders.put((message, files))
            case _:
                self._orders.put((message, files))

    def _obey_release(self, order: m.Release) -> None:
        if self._pause:
            self._pause.release(order.action)
        if order.action == "interrupt":
            self._interrupts.interrupt(order.cell)
        elif order.action == "force":
            self._interrupts.force(order.cell)

    def _abort(self) -> None:
        self._interrupts.ending = self._console.cell
        if self._groups.broken or not self._groups.uses_nccl:
            self._groups.abort()
        else:
            self._rescue.around(self._groups.abort, self._interrupts.have_mended)

    def _obey(self, order: m.Message, files: list[File]) -> None:
        match order:
            case m.Run():
                self._run(order, files)
            case m.Listen():
                self._link.send(m.Listening(self._groups.listen()))
            case m.Join():
                try:
                    self._groups.join(order, self._variables.table)
                    self._link.send(m.Joined())
                except Exception as error:
                    self._link.send(m.Joined(tracebacks.failure_of(error)))
            case m.Fetch():
                self._link.send(*self._variables.fetch(order))
            case m.Forget():
                self._variables.forget(order.keys)
            case m.Rename():
                self._variables.table.rename(order.keys)
            case m.Leave():
                shutdown.leave(self._variables.drop_all)

    def _run(self, order: m.Run, files: list[File]) -> None:
        console = self._console
        console.begin(order.cell)
        self._order = order
        self._groups.begin_cell()
        console.state, console.guards = "receiving", frozenset(order.guards)
        self._heartbeat.begin()
        if order.mode != "debug":
            self._traceback = None
            self._rescue.begin_cell()
            if self._failed_last:
                gc.collect()  # what its frames held: GPU memory, and loaders whose workers new ones would inherit
        received, failed = False, True
        try:
            try:
                self._receive(order, files)
                received, console.state = True, "running"
                self._execute(order)
                failed = False
            finally:
                self._interrupts.forbid()
        except BaseException as error:
            self._interrupts.forbid()
            if not console.connected:
                os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
            self._fail(order, error)
        if not console.connected:  # the cell forked, and the child ran on to its end
            os._exit(0)
        self._failed_last = failed
        self._report(order, received, failed)

    def _receive(self, order: m.Run, files: list[File]) -> None:
        self._groups.export()
        cuda.make_current()
        self._process_state.receive(order.ambient)
        self._interrupts.allow(order.cell)
        patch = self._variables.receive(order.changes, files, order.cell * _EPOCHS)
        self._interrupts.forbid()
        self._variables.finish(patch)
        files.clear()
        self._provide(order.provided)
        self._variables.begin()
        self._process_state.begin(unpickled=bool(order.changes))

    def _provide(self, provided: dict[str, str]) -> None:
        spec, namespace = self._spec, self._variables.namespace
        own = (spec.rank, spec.local_rank, int(os.environ["WORLD_SIZE"]), torch.device(spec.device))
        namespace.variables.update(zip(PROVIDED, own, strict=True))
        for name, how in ((name, provided[name]) for name in PROVIDED if name in provided):
            namespace.variables[name] = spec.device if how == "text" else namespace.get(f"@{name}")

    def _execute(self, order: m.Run) -> None:
        namespace = self._variables.namespace
        if order.file:
            rank_side.remember_source(order.file, order.source)
        if order.strict:
            self._hooks.enter_context(collective_hooks.before_collectives(collective_hooks.Strict(order.cell)))
        if order.threads:
            self._hooks.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(order.threads)
        if "alone" in order.provided:
            self._hooks.enter_context(global_rank.left_alone())
        cell_boundary.begin_cell()
        frameworks.begin_cell()
        self._grad_enabled = torch.is_grad_enabled()
        self._interrupts.allow(order.cell)
        with compare_meter.measured(namespace, order.roots) if order.measure else contextlib.nullcontext():
            if order.mode == "cell":
                value = execute.run_cell(order, namespace.variables, self._release)
            elif order.mode == "call":
                function, args, kwargs = namespace.get("@call")
                value = function(*args, **kwargs)
                value = execute.run_coroutine(value) if inspect.iscoroutine(value) else value
            else:
                value = None
                if self._traceback:
                    self._debugger.post_mortem(self._traceback)
            cuda.synchronize()
            wait_probe.finish_collectives()
        self._debugger.reset()
        if order.mode == "call" or (value is not None and "@result" in order.roots):
            namespace.set("@result", value)
        if order.mode == "cell" and namespace.get("@result") is not UNBOUND:
            data, metadata = self._shell.display_formatter.format(value)
            if data:
                self._console.display("result", shell.plain(data), shell.plain(metadata))
        self._shell.events.trigger("post_execute")  # shows the figures that are still open

    def _converted(self, module: torch.nn.Module) -> None:
        if self._console.state == "running":
            self._rescue.note((*module.parameters(), *module.buffers()))
            self._release([])

    def _release(self, names: list[str]) -> None:
        with self._interrupts.forbidden():
            self._variables.releasing.release(names)

    def _fail(self, order: m.Run, error: BaseException) -> None:
        self._debugger.reset()
        failure = tracebacks.failure_of(error)
        if isinstance(error, PatchError) and error.__cause__:
            failure = tracebacks.failure_of(error.__cause__)
            failure.hint = f"`{error.name}` could not be rebuilt on the ranks, so the cell did not run."
        # Frameworks turn an interrupt into `sys.exit`, and a broken group turns it into an error.
        interrupted = involves(error, KeyboardInterrupt)
        kind: Any = "quit" if involves(error, (Quit, bdb.BdbQuit)) else "interrupted" if interrupted else "error"
        if kind == "error" and order.mode != "debug":
            self._traceback = error.__traceback__
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            self._torn = is_optimizer_code(innermost) and innermost.f_code.co_name != "__init__"
        flush_streams()
        self._link.send(m.Failed(order.cell, failure, kind))
        self._shell.events.trigger("post_execute")

    def _abandon(self, frame: FrameType) -> NoReturn:
        """On top of code that swallows every exception, or beside code that is blocked. That code never goes on."""
        self._interrupts.forbid()
        cuda.make_current()
        torch.set_grad_enabled(self._grad_enabled)
        failure = m.Failure("KeyboardInterrupt", "", tracebacks.stack_of(frame))
        self._link.send(m.Failed(self._order.cell, failure, "interrupted"))
        self._report(self._order, received=self._process_state.begun, failed=True, stuck=True)
        self._take_orders()

    def _die_of(self, error: RuntimeError) -> NoReturn:
        """CUDA is unusable in this process from now on, so have it replaced."""
        flush_streams()
        self._link.send(m.Failed(self._order.cell, tracebacks.failure_of(error), "fatal"))
        self._link.drain()
        os._exit(70)

    def _report(self, order: m.Run, received: bool, failed: bool, stuck: bool = False) -> None:
        report = m.Report(order.cell, received, abandoned="stuck" if stuck else None)
        if not stuck:
            self._interrupts.restore()
        try:
            cuda.synchronize()
            with self._steering:  # an abort that is under way comes first
                cuda.synchronize()
                self._rescue.mend()
        except RuntimeError as error:
            with self._steering:
                if not self._rescue.salvage():
                    self._die_of(error)
            report.abandoned = "cuda"
        with self._steering:
            self._console.state, self._pause = "returning", None
            self._hooks.close()
        cell_boundary.end_cell()
        frameworks.end_cell()
        progress_bars.forget()
        self._heartbeat.send_last_metrics()
        report.ambient = self._process_state.end()
        report.groups = self._groups.changed_subgroups()
        if received:
            with cpp_log.silenced():  # on a full GPU, it warns of each fingerprint that falls back to the CPU
                report.changes = self._variables.report(order.roots, set(order.attributes), self._rescue.is_spoilt)
        report.broken, report.calls = self._groups.broken, self._groups.calls()
        report.condition = max(self._rescue.condition, m.Condition.TORN if self._torn else m.Condition.CLEAN)
        report.steps, self._torn = list(self._rescue.steps.queued.values()), False
        report.counts, report.wrappers = self._groups.counts(), bool(wrappers.live_wrappers())
        flush_streams()
        ctypes.CDLL(None).fflush(None)
        self._console.state = "failed" if failed else "done"
        self._link.send(report)

    def _interrupt_pickling(self) -> None:
        """A stop must end even a `__getstate__` that hangs. That object then stays here, and the rest go back."""
        scan, frame = self._variables.scan, sys._getframe()
        if scan and scan.current is not None and tracebacks.stack_of(frame):
            raise InterruptedError("pickling it was stopped")

    def _need(self, names: Sequence[str]) -> None:
        """Ask the kernel, in the middle of a cell, for variables that the cell did not seem to read."""
        wanted = [name for name in names if name not in PROVIDED and self._variables.is_untouched(name)]
        if not wanted or not self._console.connected or self._console.state not in ("running", "breakpoint"):
            return
        with self._interrupts.forbidden(), contextlib.suppress(PatchError):
            self._link.send(m.Need(self._console.cell, wanted))
            supply, files = self._supplies.get()
            self._variables.supply(supply.changes, files, wanted)

    def _missing_class(self, name: str) -> Any:
        """`torch.load` looks the notebook's classes up in `__main__`, though the cell need not mention them."""
        caller = sys._getframe(1).f_code
        asks = caller.co_name in ("find_class", "load", "_load", "loads") or not is_library_file(caller.co_filename)
        if asks and not name.startswith("__"):
            self._need([name])
        if name not in self._shell.user_ns:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._shell.user_ns[name]
