"""A notebook's, or a script's, whole dealings with its pool. The magics and `launch` are thin layers over this."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import nbddp
from nbddp import _host
from nbddp._errors import NbddpError, RankError
from nbddp._kernel.advice import failures, provided_names
from nbddp._kernel.pool import layout as layouts
from nbddp._kernel.pool.launchers import Launcher, LocalLauncher
from nbddp._kernel.pool.layout import Layout
from nbddp._kernel.pool.nodes import Nodes
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.pool.torch_import import EarlyImport
from nbddp._kernel.pool.wording import spans
from nbddp._kernel.run.progress import Row
from nbddp._kernel.run.run import Cell, Outcome, Plan, Screen
from nbddp._kernel.settings import Settings
from nbddp._kernel.variables.inbound import Inbound, unknown
from nbddp._kernel.variables.notebook_side import Shared
from nbddp._kernel.variables.outbound import Inputs, Outbound
from nbddp._kernel.variables.recovery import Aftermath
from nbddp._objects.names import Names
from nbddp._objects.table import PROVIDED, UNBOUND, Namespace
from nbddp._options import CellOptions, PoolOptions, parse_ranks
from nbddp._process_state.kernel_side import Surroundings
from nbddp._protocol import messages as m
from nbddp._protocol.records import Key
from nbddp._resources import allow_many_files


class Session:
    def __init__(self, namespace: Namespace, settings: Settings, shell: Any = None) -> None:
        self.settings, self.shell = settings, shell
        self.nodes = Nodes(self.say)
        self.pool = Pool(self.nodes, settings)
        self.shared = Shared(namespace, self.pool)
        self.outbound, self.inbound = Outbound(self.shared), Inbound(self.shared)
        self.aftermath = Aftermath(self.shared, self.inbound)
        self.surroundings = Surroundings()
        self.pool.on_rank_lost += [self.surroundings.lose, lambda rank: self.post_mortems.discard(rank)]
        self.cell_numbers = itertools.count(1)
        #: The latest failure, and the ranks that still hold its frames.
        self.last_error: RankError | None = None
        self.post_mortems: set[int] = set()
        self._at_failure: set[Key] = set()
        self._said: set[str] = set()
        self._working = False
        #: One thread at a time has the pool. Another's `launch` waits its turn.
        self.turn = threading.RLock()
        self._early = EarlyImport()

    @property
    def is_rich(self) -> bool:
        return hasattr(self.shell, "kernel")

    @property
    def can_ask(self) -> bool:
        return bool(getattr(self.shell.kernel, "_allow_stdin", True)) if self.is_rich else sys.stdin is not None

    @property
    def autoreloads(self) -> bool:
        magics = self.shell.magics_manager.registry.get("AutoreloadMagics") if self.shell else None
        return bool(magics and magics._reloader.enabled)

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            print("nbddp: " + " ".join(text.split("\n")), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around everything that touches the pool or the shared variables."""
        if sys.platform == "win32":
            raise NbddpError("nbddp does not run on Windows, which has neither fork nor NCCL. Use Jupyter in WSL2.")
        if _host.current.device is not None:
            raise NbddpError("This code is on a rank already. Call it from a plain cell.")
        self.turn.acquire()
        outermost, self._working = not self._working, True
        try:
            with self.nodes.button.held():
                if outermost:
                    self._said.clear()
                    self._early.finish(self.nodes.button)
                    self.shared.notice_rebinding()
                yield
        except KeyboardInterrupt as error:
            if hasattr(error, "_render_traceback_"):
                raise
            raise failures.stopped([], "stopped before or after the cell's own code; nothing is half-done") from None
        finally:
            self._working = not outermost
            self.turn.release()

    def showing_transfers(self) -> Screen:
        return Screen(self, self.settings.quiet)

    def warm_up(self) -> None:
        allow_many_files()
        self.pool.warm_up()

    def _layout(self, wanted: PoolOptions) -> Layout:
        settings, running = self.settings, self.pool.layout
        if running and wanted == PoolOptions() and not self.pool.outdated:
            return running
        if running is None and wanted.nprocs is None and wanted.devices is None:
            wanted = PoolOptions(settings.nprocs, settings.devices, wanted.backend)
        elif running is None and wanted.devices is None and settings.devices == "cpu":
            wanted = PoolOptions(wanted.nprocs, "cpu", wanted.backend)
        if running is None and wanted.backend is None:
            wanted = PoolOptions(wanted.nprocs, wanted.devices, settings.backend)
        return layouts.resolve(wanted, running, self.pool.inventories())

    def _make_way(self, wanted: PoolOptions) -> Layout | None:
        """If the running pool is to be replaced, first take from it all that only it has."""
        pool = self.pool
        pool.notice_deaths()
        if lost := self.shared.write_off():
            self.say(lost)
        if pool.layout is None:
            return None
        if changed := pool.outdated:
            self.say(f"the ranks were restarted, because {', '.join(changed)} changed. Their variables are kept.")
            devices_changed, before = any("VISIBLE_DEVICES" in name for name in changed), pool.layout
            self.retire()
            pool.layout = None if devices_changed else before
        layout = self._layout(wanted)
        if layout != pool.layout or (len(pool.alive) < layout.size and self.shared.has_shards()):
            self.shared.bring_home()
            self.shared.unshard()
            if layout == pool.layout:
                pool.end_ranks()
        return layout

    def retire(self) -> None:
        """End the ranks on purpose, and lose nothing by it."""
        self.shared.bring_home()
        self.shared.unshard()
        self.pool.end_ranks()

    def _ensure(self, layout: Layout) -> None:
        if layout != self.pool.layout:
            self.pool.stop_ranks()
        if layout.size != self.shared.ledger.size:
            self.shared.ledger.resize(layout.size)
            self.surroundings.resize()
        self.pool.ensure(layout)

    def start(self, wanted: PoolOptions, launcher: Launcher | None = None, afresh: bool = False) -> None:
        with self.working(), self.showing_transfers():
            if launcher is not None:
                self._switch_to(launcher, wanted)
            layout = self._make_way(wanted) or self._layout(wanted)
            if afresh:
                self.retire()
            self._ensure(layout)

    def _switch_to(self, launcher: Launcher, wanted: PoolOptions) -> None:
        self.stop()
        self.nodes.launcher = launcher
        try:
            self._layout(wanted)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        with self.working():
            with self.showing_transfers():
                self.retire()
            self.pool.stop_ranks()
            self.nodes.close()
            self.nodes.launcher = LocalLauncher()
            self.shared.drop_copies()

    @contextlib.contextmanager
    def ready(self, order: m.Run, names: Names, options: CellOptions) -> Iterator[tuple[Plan, Inputs, Screen]]:
        """Check everything that can be refused, and only then touch the pool and publish the inputs."""
        settings, namespace = self.settings, self.shared.namespace
        wanted = PoolOptions(options.nprocs, options.devices, options.backend)
        with self.working(), Screen(self, options.quiet or settings.quiet) as screen:
            if self.pool.layout is None:
                self.warm_up()
                self.pool.preload()
                if "torch" in names.imports:
                    self._early.begin()
                    self._early.finish(self.nodes.button)
            layout = self._make_way(wanted)
            if "nbddp" in names.reads:
                namespace.variables.setdefault("nbddp", nbddp)
            order.provided = provided_names.choose(namespace)
            self.shared.notice_rebinding()
            names.mentions |= {f"@{name}" for name in order.provided}
            inputs = self.outbound.find(names)
            layout = layout or self._layout(wanted)
            ranks = _among(options.on, layout, "--on")
            shown = options.show if options.show is None else _among(options.show, layout, "--show")
            shown = shown if options.show_given else parse_ranks(settings.show)
            order.guards, order.strict = settings.active_guards(), options.strict or settings.strict
            order.provided |= {"alone": ""} if len(ranks) == 1 < layout.size else {}
            order.attributes = sorted(names.attributes)
            plan = Plan(order, names, ranks, [rank for rank in ranks if shown is None or rank in shown])
            plan.timeout, plan.no_return = options.timeout or settings.timeout, options.no_return
            screen.board.backend = layout.backend
            screen.board.rows = {rank: Row(rank, "", layout.device_of(rank)) for rank in ranks}
            self.outbound.publish(inputs)
            self._ensure(layout)
            read = (names.reads | (inputs.scan.code.reads - names.binds)).intersection(PROVIDED)
            provided_names.point_out(namespace, read, layout, self.say)
            self._point_out(inputs, names, layout)
            self.post_mortems.difference_update(() if order.mode == "debug" else ranks)
            yield plan, inputs, screen

    def _point_out(self, inputs: Inputs, names: Names, layout: Layout) -> None:
        for module in self.outbound.modules.edited(inputs.scan.modules):
            if not self.autoreloads:
                self.say(
                    f"`{module}` has been edited since the notebook imported it, and a rank that imports it now runs "
                    "other code than the notebook. Reload it in a plain cell, or use %autoreload."
                )
        for name in sorted(self.shared.made_alone & inputs.needed) if layout.size > 1 else ():
            self.say(f"`{name}` was worked out for one rank, and all {layout.size} now have that. Make it again.")
        if layout.size > 1 and "prepare" not in names.attributes | inputs.scan.code.attributes | names.reads:
            for name in sorted(names.reads & self.shared.namespace.variables.keys()):
                own = getattr(type(value := self.shared.namespace.get(name)), "forward", None) and vars(value)
                unwrapped = own and own.get("no_sync") is contextlib.nullcontext
                if unwrapped and "backward" in names.attributes and not self.shared.is_wrapped(value):
                    self.say(
                        f"`{name}` was prepared in a plain cell, which is a world of one, so the ranks will not "
                        "average its gradients. Call nbddp.prepare inside the %%ddp cell."
                    )

    def run(self, order: m.Run, names: Names, options: CellOptions) -> Outcome:
        with self.ready(order, names, options) as (plan, inputs, screen):
            plan.frozen = self._at_failure if order.mode == "debug" else ()
            cell = Cell(self, plan, inputs, screen)
            try:
                return cell.run()
            except RankError as error:
                self.last_error, self.post_mortems = error, cell.failed & self.pool.alive
                self._at_failure = cell.reached
                raise

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, options: CellOptions) -> list[Any]:
        with self.working():
            self.shared.namespace.set("@call", (function, args, kwargs))
            try:
                self.run(m.Run(0, "call", roots=["@result"]), Names(reads={"@call"}), options)
                return self.inbound.per_rank("@result")
            finally:
                self.unbind("@call", "@result")

    def unbind(self, *names: str) -> None:
        for name in names:
            self.shared.namespace.set(name, UNBOUND)
        self.shared.forget([name for name in names if name in self.shared.ledger.names])

    def debug(self, rank: int | None) -> None:
        with self.working():
            if rank is None and self.last_error and self.post_mortems:
                rank = min(self.post_mortems.intersection(self.last_error.ranks) or self.post_mortems)
            if rank is None or rank not in self.post_mortems:
                held = f"only {spans(self.post_mortems)} can be debugged" if self.post_mortems else ""
                raise NbddpError(
                    f"There is no failure to debug{'' if rank is None else f' on rank {rank}'}: "
                    + (held or "the last %%ddp cell raised no exception, or its process is gone")
                    + "."
                )
            if not self.can_ask:
                self.say("the debugger was not opened, because this front end cannot take input.")
                return
            self.run(m.Run(0, "debug"), Names(), CellOptions(on=[rank], quiet=True))

    def per_rank(self, name: str) -> list[Any]:
        shared = self.shared
        with self.working(), self.showing_transfers():
            if name in PROVIDED:
                raise NbddpError(
                    f"`{name}` is each rank's own and never comes back. Copy it in the cell: mine = {name}"
                )
            if name not in shared.ledger.names:
                if shared.namespace.get(name) is UNBOUND:
                    raise unknown(name)
                return [shared.namespace.get(name)] * max(shared.ledger.size, 1)
            self.outbound.publish(self.outbound.find(Names(mentions={name})))  # it may have been changed in place
            shared.noticed.add(name)
            return self.inbound.per_rank(name)

    def pull(self, names: list[str]) -> None:
        shared = self.shared
        with self.working(), self.showing_transfers():
            for name in names:
                self.aftermath.release_quarantine(name)
                if name not in shared.ledger.names and shared.namespace.get(name) is UNBOUND:
                    raise unknown(name)
            shared.pull(names or list(shared.behind))

    def read_log(self, rank: int) -> m.LogText:
        with self.working():
            if rank not in self.pool.ranks or not self.nodes.healthy:
                have = (
                    f"the pool has ranks {spans(self.pool.ranks)}"
                    if self.nodes.healthy and self.pool.layout
                    else "no pool is running"
                )
                raise NbddpError(f"There is no log for rank {rank}: {have}.")
            node = self.pool.node_of(rank)
            node.link.send(m.ReadLog(rank))
            for event in self.nodes.until(lambda: not node.alive, 30, "Reading the log"):
                if isinstance(event.message, m.LogText):
                    return event.message
            raise NbddpError(f"The supervisor on {node.name} was lost, and its logs with it.")


def _among(ranks: list[int] | None, layout: Layout, option: str) -> list[int]:
    if ranks and ranks[-1] >= layout.size:
        raise NbddpError(f"{option} names rank {ranks[-1]}, but the pool has only ranks {spans(range(layout.size))}.")
    return ranks or list(range(layout.size))
