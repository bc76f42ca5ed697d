"""A notebook's, or a script's, dealings with its pool. The magics and `launch` are thin layers over this.

One thread at a time has the pool, inside `working`. All that can be refused is checked before the pool is touched.
Only the magics, `api` and the doctor know the session: the parts that it joins do not.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Set
from typing import Any, Protocol

import nbddp
from nbddp import _host
from nbddp._compat import kernel_shell
from nbddp._errors import NbddpError, RankError
from nbddp._kernel.advice import before_cells, failures
from nbddp._kernel.lifecycle import Lifecycle
from nbddp._kernel.pool.launchers import Launcher
from nbddp._kernel.pool.layout import Layout
from nbddp._kernel.pool.nodes import Nodes
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.pool.torch_import import EarlyImport
from nbddp._kernel.pool.wording import spans
from nbddp._kernel.relays.rank_widgets import RankWidgets
from nbddp._kernel.relays.visual_debugger import VisualDebugger
from nbddp._kernel.run.progress import Row
from nbddp._kernel.run.run import Plan, Result, Run
from nbddp._kernel.settings import Settings
from nbddp._kernel.turns import Turn
from nbddp._kernel.variables import Inputs, Variables
from nbddp._kernel.views.outlet import Outlet
from nbddp._kernel.views.screen import Screen
from nbddp._objects.names import Names
from nbddp._objects.table import UNBOUND, Namespace
from nbddp._options import CellOptions, PoolOptions, parse_ranks
from nbddp._process_state.kernel_side import Surroundings
from nbddp._protocol import messages as m
from nbddp._protocol.records import Key
from nbddp._resources import allow_many_files
from nbddp._rules import provided

_log = logging.getLogger(__name__)


class Ongoing(Protocol):
    run: Run

    def make_way(self) -> None:
        """Wait for it to end, and take its results."""


class Session:
    def __init__(self, namespace: Namespace, settings: Settings, shell: Any = None) -> None:
        self.namespace, self.settings, self.shell = namespace, settings, shell
        self.nodes = Nodes(self.say)
        self.pool = Pool(self.nodes, settings)
        self.variables = Variables(namespace, self.pool)
        self.surroundings = Surroundings()
        self._ranks = Lifecycle(self.pool, self.variables, self.surroundings)
        self.visual_debugger, self._widgets = VisualDebugger(shell, self.pool.tell), RankWidgets(self.pool.tell)
        #: Another thread's `launch` waits its turn.
        self.turn = Turn(self.nodes.wake)
        #: The run that goes on beside the notebook, until its results are in; and then what it would have raised.
        self.background: Ongoing | None = None
        self.unraised: BaseException | None = None
        #: What has shown the latest run.
        self.last_screen: Screen | None = None
        self._thread = threading.local()
        #: The latest failure, the ranks that still hold its frames, and what its cell reached.
        self.last_error: RankError | None = None
        self.post_mortems: set[int] = set()
        self._at_failure: Set[Key] = frozenset()
        self.pool.on_rank_lost.append(lambda rank: self.post_mortems.discard(rank))
        self._run_numbers = itertools.count(1)
        self._said: set[str] = set()
        self._working = False
        self._torch_import = EarlyImport()

    def say(self, text: str) -> None:
        """Give a notice, once in a cell."""
        said, outlet = getattr(self._thread, "voice", None) or (self._said, Outlet(None))
        if text not in said:
            said.add(text)
            outlet.write("stderr", "nbddp: " + " ".join(text.split("\n")) + "\n")
            outlet.flush("stderr")

    @contextlib.contextmanager
    def speaking_through(self, outlet: Outlet, said: set[str] | None = None) -> Iterator[None]:
        """For this thread's notices."""
        before, self._thread.voice = getattr(self._thread, "voice", None), (set() if said is None else said, outlet)
        try:
            yield
        finally:
            self._thread.voice = before

    def can_ask(self) -> bool:
        return kernel_shell.can_ask(self.shell)

    @contextlib.contextmanager
    def working(self, beside: bool = False) -> Iterator[None]:
        """Around everything that touches the pool or the shared variables. The stop button raises only where safe.

        It waits for a background run to end, unless the work can be done `beside` one.
        """
        if sys.platform == "win32":
            raise NbddpError("nbddp does not run on Windows, which has neither fork nor NCCL. Use Jupyter in WSL2.")
        if _host.current.device is not None:
            raise NbddpError("This code is on a rank already. Call it from a plain cell.")
        if self.background and not beside and not self.turn.is_mine:
            self._said.clear()
            self.background.make_way()
        self.turn.acquire()
        outermost, self._working = not self._working, True
        try:
            with self.nodes.button.held(), contextlib.ExitStack() as stack:
                if outermost:
                    self._said.clear()
                    self._torch_import.finish(self.nodes.button)
                    stack.enter_context(self.variables.plain_watch.paused())
                    if not self.background:
                        self.variables.notice_rebinding()
                yield
        except KeyboardInterrupt as error:
            if hasattr(error, "_render_traceback_"):
                raise
            raise failures.stopped([], "stopped before or after the cell's own code; nothing is half-done") from None
        finally:
            self._working = not outermost
            self.turn.release()

    @contextlib.contextmanager
    def showing(self, quiet: bool = False, beside: bool = False) -> Iterator[Screen]:
        """`working`, with start-up and transfers on a dashboard."""
        with self.working(beside), Screen(self.shell, quiet or self.settings.quiet) as screen, self.shown_on(screen):
            yield screen

    @contextlib.contextmanager
    def shown_on(self, screen: Screen) -> Iterator[None]:
        with self.speaking_through(screen.outlet, self._said):
            self.nodes.while_waiting = screen.redraw
            self.variables.on_transfer(screen.show_transfer)
            try:
                yield
            finally:
                self.nodes.while_waiting = lambda: None
                self.variables.on_transfer(lambda transfer: None)

    # The pool.

    def warm_up(self) -> None:
        allow_many_files()
        self.pool.warm_up()

    def start(self, wanted: PoolOptions, launcher: Launcher | None = None, afresh: bool = False) -> None:
        with self.showing():
            self._ranks.start(wanted, launcher, afresh)

    def stop(self) -> None:
        with self.showing():
            self._ranks.stop()

    def undo(self) -> list[str]:
        """Returns the variables that stay as plain cells have left them."""
        with self.showing():
            return self._ranks.undo()

    def read_log(self, rank: int) -> m.LogText:
        with self.working(beside=True):
            running = self.nodes.healthy and self.pool.layout
            if not running or rank not in self.pool.ranks:
                have = f"the pool has ranks {spans(self.pool.ranks)}" if running else "no pool is running"
                raise NbddpError(f"There is no log for rank {rank}: {have}.")
            node = self.pool.node_of(rank)
            node.link.send(m.ReadLog(rank))
            for event in self.nodes.aside(lambda: not node.alive):
                if isinstance(event.message, m.LogText):
                    return event.message
            raise NbddpError(f"The supervisor on {node.name} was lost, and its logs with it.")

    # Runs.

    def prepare(self, order: m.Run, names: Names, options: CellOptions, screen: Screen) -> Plan:
        """Check everything that can be refused, and only then publish the inputs and make the pool whole."""
        wanted = PoolOptions(options.nprocs, options.devices, options.backend)
        if self.pool.layout is None:
            self.warm_up()
            self.pool.preload()
            if "torch" in names.imports:  # the results will need it here, and the fork server is busy with it too
                self._torch_import.begin()
                self._torch_import.finish(self.nodes.button)
        layout = self._ranks.make_way(wanted)
        self._provide(order, names)
        inputs = self.variables.find(names)
        layout = layout or self._ranks.layout_for(wanted)
        plan = self._plan(order, inputs, options, layout)
        screen.board.backend = layout.backend
        screen.board.rows = {rank: Row(rank, "", layout.device_of(rank)) for rank in plan.ranks}
        self.variables.publish(inputs)
        self._ranks.ensure(layout)
        for notice in before_cells.notices(self.variables, inputs, layout, plan.autoreload):
            self.say(notice)
        self.variables.point_out_doubts(inputs)
        if order.mode != "debug":
            self.post_mortems.difference_update(plan.ranks)
        return plan

    def _provide(self, order: m.Run, names: Names) -> None:
        """A `rank` or a `device` of the notebook's that wins over the pool's travels as "@rank" or "@device"."""
        if "nbddp" in names.reads:
            self.namespace.variables.setdefault("nbddp", nbddp)
        order.provided = {}
        for name in provided.OVERRIDABLE:
            value = self.namespace.variables.get(name, UNBOUND)
            whose = provided.whose(name, value)
            self.namespace.set(f"@{name}", value if whose == "notebook" else UNBOUND)
            if whose != "pool":
                order.provided[name] = whose
                names.mentions.add(f"@{name}")
        self.variables.notice_rebinding()

    def _plan(self, order: m.Run, inputs: Inputs, options: CellOptions, layout: Layout) -> Plan:
        settings = self.settings
        ranks = _among(options.on, layout, "--on")
        shown = options.show if options.show is None else _among(options.show, layout, "--show")
        if not options.show_given:
            shown = parse_ranks(settings.show)
        order.guards, order.strict = settings.active_guards(), options.strict or settings.strict
        order.profile, order.detect_nan = options.profile, options.detect_nan
        order.attributes = sorted(inputs.names.attributes)
        if len(ranks) == 1 < layout.size:
            order.provided["alone"] = ""
        return Plan(
            order,
            inputs,
            ranks,
            shown=[rank for rank in ranks if shown is None or rank in shown],
            timeout=options.timeout or settings.timeout,
            no_return=options.no_return,
            frozen=self._at_failure if order.mode == "debug" else frozenset(),
            can_ask=self.can_ask(),
            autoreload=kernel_shell.autoreloads(self.shell),
        )

    def begin(self, plan: Plan, screen: Screen) -> Run:
        """The ranks are running when this returns. Somebody must `drive` the run, and then `finish` it."""
        run = Run(next(self._run_numbers), plan, self._ranks, screen.board)
        if screen.rich_shell:
            plan.order.widgets = min(plan.shown, default=None)
            run.listeners.append(self._widgets.hear)
            self.visual_debugger.follow(run)
        screen.follow(run, self.say)
        if plan.order.mode != "debug":
            self.last_screen, self.unraised = screen, None
        run.start()
        return run

    def finish(self, run: Run) -> Result:
        """Raises if the run did not end well, but only once its results are safe."""
        result = run.collect()
        error = failures.error_of(result, run.plan.timeout, self.variables.ranks_that_bind)
        if error is None:
            return result
        _log.debug("cell %d raises %s", result.machine.cell, getattr(error, "type_name", "KeyboardInterrupt"))
        if isinstance(error, RankError) and not run.plan.discard:
            self.last_error, self._at_failure = error, result.reached
            self.post_mortems = {rank for rank, _ in result.machine.faults} & self.pool.alive
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and a cycle would keep the run's inputs in memory

    def wait_for(self, plan: Plan, screen: Screen) -> Result:
        """A run in the foreground, which the stop button stops."""
        run = self.begin(plan, screen)
        run.drive(self.nodes.button.take)
        return self.finish(run)

    def run(self, order: m.Run, names: Names, options: CellOptions) -> Screen:
        """Returns what has shown the run, which has the value of its last expression too."""
        with self.showing(options.quiet) as screen:
            self.wait_for(self.prepare(order, names, options, screen), screen)
        return screen

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, options: CellOptions) -> list[Any]:
        with self.working():
            self.namespace.set("@call", (function, args, kwargs))
            self.variables.libraries.may_have_changed = True
            try:
                self.run(m.Run(0, "call", roots=["@result"]), Names(reads={"@call"}), options)
                return self.variables.results("@result")
            finally:
                self.variables.unbind("@call", "@result")

    def debug(self, rank: int | None) -> None:
        with self.working():
            if rank is None and self.last_error and self.post_mortems:
                rank = min(self.post_mortems.intersection(self.last_error.ranks) or self.post_mortems)
            if rank is None or rank not in self.post_mortems:
                where = "" if rank is None else f" on rank {rank}"
                why = "the last %%ddp cell raised no exception, or its process is gone"
                if self.post_mortems:
                    why = f"only {spans(self.post_mortems)} can be debugged"
                raise NbddpError(f"There is no failure to debug{where}: {why}.")
            if self.can_ask():
                with self.showing(quiet=True) as screen:
                    plan = self.prepare(m.Run(0, "debug"), Names(), CellOptions(on=sorted(self.post_mortems)), screen)
                    plan.post_mortem_on = rank
                    self.wait_for(plan, screen)
            else:
                self.say("the debugger was not opened, because this front end cannot take input.")


def _among(ranks: list[int] | None, layout: Layout, option: str) -> list[int]:
    if ranks and ranks[-1] >= layout.size:
        raise NbddpError(f"{option} names rank {ranks[-1]}, but the pool has only ranks {spans(range(layout.size))}.")
    return ranks or list(range(layout.size))
