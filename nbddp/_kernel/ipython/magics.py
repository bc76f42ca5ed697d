"""`%%ddp` and `%ddp`, and the hooks by which nbddp follows the notebook's plain cells.

They only read options and call the session. What they raise shows none of nbddp's frames.
"""

from __future__ import annotations

import ast
import codeop
import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from IPython.core import magic
from IPython.core.magic import Magics, magics_class

from nbddp import _host
from nbddp._compat import kernel_shell
from nbddp._errors import NbddpError, RankError, take_report
from nbddp._integrations import in_kernel
from nbddp._integrations.trackers.delivery import Courier
from nbddp._kernel import api
from nbddp._kernel.advice import after_plain_cells
from nbddp._kernel.background import Background
from nbddp._kernel.ipython import cell_source, cluster_options, editor_help, plain_cells
from nbddp._kernel.run import places
from nbddp._kernel.session import Session
from nbddp._kernel.settings import Settings
from nbddp._kernel.views import status
from nbddp._kernel.views.output import OutputView
from nbddp._objects.stand_ins import Remote
from nbddp._objects.table import UNBOUND, Namespace
from nbddp._options import Parser, PoolOptions, cell_parser, hoist_magic, parse_cell_line, split_line
from nbddp._protocol import messages as m
from nbddp._training import metrics
from nbddp._usercode import rank_dependence

_decorators: Any = magic  # their annotations do not admit methods
#: So that `%reload_ext` loses none of the ranks' own values.
_unloaded: dict[Any, DDPMagics] = {}
_ONLY_FOR_PARSING = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | codeop.PyCF_DONT_IMPLY_DEDENT  # type: ignore[attr-defined]
_COMMANDS = ("status", "start", "stop", "restart", "pull", "log", "debug", "doctor", "wait", "cancel", "last", "undo")


@magics_class
class DDPMagics(Magics, Settings):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell=shell)
        self.session = Session(Namespace(shell.user_ns, shell.user_ns_hidden), self, shell)
        self.watch = plain_cells.Watch(self.session)
        self._depth = 0  # of the cells that are running
        self.undo = contextlib.ExitStack()

    @_decorators.no_var_expand
    @_decorators.cell_magic("ddp")
    def ddp_cell(self, line: str, cell: str) -> None:
        """Run this cell on every GPU, with one process (a rank) for each.

        The cell sees the notebook's variables, and what it does on rank 0 is there afterwards. It is given `rank`,
        `local_rank`, `world_size`, `device` and `nbddp`, and torch.distributed is ready to use::

            %%ddp
            net, batches = nbddp.prepare(model, loader)

        `%ddp?` lists the commands for the pool, and `%config DDPMagics` the defaults.
        """
        session = self.session
        options = parse_cell_line(self._expand(line))
        code = cell_source.read(session.shell, cell)
        session.variables.modules.note_assignments(code.tree)
        order = m.Run(0, "cell", code.text, code.file, roots=["@result"] if code.has_result else [], under=code.under)
        order.future_flags = session.shell.compile.flags & ~_ONLY_FOR_PARSING
        with session.working():
            if options.background:
                Background(session, order, code.names, options)
                return
            try:
                if options.compare:
                    importlib.import_module("nbddp._kernel.compare").compare(session, order, code.names, options)
                else:
                    self._show_result(session.run(order, code.names, options).output)
                    alone = len(session.pool.ranks) == 1
                    from_rank = rank_dependence.names(code.tree, session.shell.user_ns) if alone else set()
                    session.variables.notices.note_bound(code.names.binds, from_rank)
            except RankError as error:
                if (options.pdb or self.pdb) and session.post_mortems:
                    print(take_report(error), file=sys.stderr, flush=True)
                    session.debug(None)
                raise error.with_traceback(None) from None
            except (NbddpError, KeyboardInterrupt) as error:  # IPython keeps the frames, and so the cell's inputs
                raise error.with_traceback(None) from None
            finally:
                session.variables.unbind("@result")
                session.variables.libraries.may_have_changed = False

    ddp_cell.__doc__ = (
        re.sub(r"(?m)^ {8}", "", ddp_cell.__doc__ or "")
        + "\n"
        + cell_parser().format_help().replace("usage:", "Usage:")
    )

    @_decorators.no_var_expand
    @_decorators.line_magic("%ddp")
    def misplaced(self, line: str) -> None:
        """What IPython makes of a `%%ddp` below other code."""
        raise NbddpError("%%ddp must come before any code in its cell. Move the lines above it to a cell of their own.")

    def _expand(self, line: str) -> str:
        line = re.sub(r"(^|\s)#.*", "", line)
        if "{" not in line and "$" not in line:
            return line
        with self.session.working(beside=True):
            self.session.variables.pull(re.findall(r"\w+", " ".join(re.findall(r"\{.*?\}|\$\w+", line))))
        return str(self.session.shell.var_expand(line, depth=0))

    def _show_result(self, output: OutputView) -> None:
        shell, results = self.session.shell, output.distinct_results()
        value = self.session.namespace.get("@result")
        for label, display in results:
            if label or value is UNBOUND or isinstance(value, Remote):
                output.labelled(display, label)
                continue
            hook = shell.displayhook  # as the cell's own `Out[n]`, with `_` bound to it
            hook.check_for_underscore()
            hook.start_displayhook()
            hook.write_output_prompt()
            hook.update_user_ns(value)
            hook.fill_exec_result(value)
            hook.write_format_data(display.data, display.metadata)
            hook.finish_displayhook()

    @_decorators.no_var_expand
    @_decorators.line_magic("ddp")
    def ddp_line(self, line: str) -> None:
        """Manage the pool of ranks that `%%ddp` cells run on.

        %ddp [status]       the ranks, and what is held on them
        %ddp start          start now; takes -n, --devices, --backend, --ipyparallel CLIENT, --ray [--nodes N]
        %ddp restart        new processes, with the same variables; takes -n, --devices and --backend
        %ddp stop           end every process, after fetching what only they have
        %ddp pull [NAME...] fetch results that were left on the ranks
        %ddp log RANK       everything that a rank has printed
        %ddp debug [RANK]   a post-mortem in the frames of the last failure
        %ddp wait           block until the background run ends, and raise what its cell would have
        %ddp cancel         stop the background run, and keep its finished work
        %ddp last           show the last run's dashboard, output and error again
        %ddp undo           put the notebook and every rank back to before the last %%ddp cell
        %ddp doctor         check this machine, with a real pool
        """
        command, *words = split_line(self._expand(line)) or ["status"]
        if command not in _COMMANDS:
            cell = " To run a cell on the ranks, make `%%ddp` its first line." if command.startswith("-") else ""
            raise NbddpError(f"%ddp has no command {command!r}. It has: {', '.join(_COMMANDS)}.{cell}")
        run: Callable[[Parser, list[str]], None] = getattr(self, f"_{command}")
        run(Parser(f"%ddp {command}"), words)

    def _status(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        with self.session.working(beside=True):
            print(status.describe(self.session.pool, self.session.variables))

    def _start(self, parser: Parser, words: list[str], afresh: bool = False) -> None:
        parser.add_pool_options()
        cluster_options.add_options(parser)
        given = parser.read(words)
        launcher = cluster_options.launcher_from(given, self.session)
        if afresh:
            self.end_background()
        self.session.start(PoolOptions(given.nprocs, given.devices, given.backend), launcher, afresh)
        print(status.headline(self.session.pool))

    def _restart(self, parser: Parser, words: list[str]) -> None:
        self._start(parser, words, afresh=True)

    def _stop(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        self.end_background()
        self.session.stop()
        print(status.headline(self.session.pool))

    def _pull(self, parser: Parser, words: list[str]) -> None:
        parser.add_argument("names", nargs="*")
        names = [name for word in parser.read(words).names for name in word.split(",") if name]
        with self.session.showing():
            self.session.variables.pull_by_name(names)

    def _log(self, parser: Parser, words: list[str]) -> None:
        parser.add_argument("rank", type=int)
        print(status.log(self.session.read_log(parser.read(words).rank)), end="")

    def _debug(self, parser: Parser, words: list[str]) -> None:
        parser.add_argument("rank", type=int, nargs="?")
        self.session.debug(parser.read(words).rank)

    def _doctor(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        importlib.import_module("nbddp._kernel.doctor.report").run()

    @property
    def _background(self) -> Background | None:
        return cast("Background | None", self.session.background)

    def _wait(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        if background := self._background:
            background.wait()
            background.collect(is_awaited=True)
        error, self.session.unraised = self.session.unraised, None
        if error:
            raise error

    def _cancel(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        print("The background run has been stopped." if self.end_background() else "No background run is under way.")

    def end_background(self) -> bool:
        """Returns whether there was one to stop. A press of the stop button meanwhile is a second one for it."""
        background = self._background
        was_running = background is not None and not background.has_ended
        while background and not background.has_ended:
            background.stop()
            with contextlib.suppress(KeyboardInterrupt):
                background.wait(attend=False)
        if background:
            background.collect()
        if isinstance(self.session.unraised, KeyboardInterrupt):
            self.session.unraised = None
        return was_running

    def _last(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        if self.session.last_screen is None:
            raise NbddpError("No %%ddp cell has run yet.")
        with self.session.working(beside=True):
            self.session.last_screen.show_again()

    def _undo(self, parser: Parser, words: list[str]) -> None:
        parser.read(words)
        kept = ", ".join(f"`{name}`" for name in self.session.undo())
        print("The notebook and the ranks are as they were before the last %%ddp cell.")
        if kept:
            self.session.say(f"plain cells have changed {kept} since then, so that is kept as it is now.")

    def before_cell(self, info: Any = None) -> None:
        self._depth += 1
        self._take_background_results(re.search(r"(?m)^\s*%ddp +wait\b", getattr(info, "raw_cell", "")) is not None)

    def _take_background_results(self, is_awaited: bool) -> None:
        """Only between cells, and not between those that another one runs."""
        if self._depth <= 1 and (background := self._background) and background.has_ended:
            background.collect(is_awaited)

    def forward_log(self, curves: Mapping[str, Sequence[float]]) -> None:
        """What a plain cell logs."""
        if self.log_to:
            courier = Courier(_host.current.notice, self.log_to)
            courier.forward(curves)
            courier.finish()

    def after_plain_cell(self, result: Any = None) -> None:
        metrics.keep(wait=True)
        metrics.fresh = True
        session = self.session
        cell_source.note_number(session.shell, result)
        if explanation := after_plain_cells.explanation(getattr(result, "error_in_exec", None), session.variables):
            print(f"nbddp: {explanation}", file=sys.stderr, flush=True)
        self._depth = max(self._depth - 1, 0)
        binds, self.watch.binds = self.watch.binds, set()
        if self._background:
            self._background.note_plain_cell(binds if getattr(result, "success", False) else ())
        if not session.turn.acquire(blocking=bool(self._background)):  # a thread's `launch` must not hold up the cell
            return
        try:
            session.variables.modules.resolve()
            if session.variables.any_shared or session.variables.any_apart:
                with session.working(beside=True):  # entering it frees what the cell has deleted or rebound
                    session.variables.plain_watch.end()
            if session.pool.layout is None and session.nodes.healthy:
                session.pool.warm_up()
                session.pool.preload()
        finally:
            session.turn.release()


def load(shell: Any) -> None:
    magics = _unloaded.pop(shell, None) or DDPMagics(shell)
    shell.register_magics(magics)
    api.current = session = magics.session
    session.variables.libraries.start()
    magics.undo.callback(session.variables.libraries.stop)
    known = kernel_shell.cell_numbers(shell)
    if known is not None:
        places.cell_numbers.append(known)

    def debugger(plain: Callable[[bool], Any], force: bool) -> Any:
        """`%debug` and `%pdb` go to the rank that failed, not into nbddp."""
        if getattr(sys, "last_value", None) is not session.last_error or session.last_error is None:
            return plain(force)
        return session.debug(None) if force or shell.call_pdb else None

    magics.undo.callback(kernel_shell.redirect_debugger(shell, debugger))
    for hooks, hook in (
        (shell.input_transformers_cleanup, hoist_magic),
        (shell.ast_transformers, magics.watch),
    ):
        hooks.insert(0, hook)
        magics.undo.callback(hooks.remove, hook)
    for event, callback in (("pre_run_cell", magics.before_cell), ("post_run_cell", magics.after_plain_cell)):
        shell.events.register(event, callback)
        magics.undo.callback(shell.events.unregister, event, callback)
    magics.undo.callback(session.visual_debugger.install())
    editor_help.install(shell, magics.undo)
    in_kernel.install()
    metrics.listeners.append(magics.forward_log)
    magics.undo.callback(metrics.listeners.remove, magics.forward_log)
    try:
        with session.working():
            session.warm_up()
    except NbddpError as error:
        session.say(str(error))


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop("DDPMagics")
    with contextlib.suppress(NbddpError):
        magics.end_background()
        magics.session.stop()
    magics.session.surroundings.close()
    magics.undo.close()
    _unloaded[shell] = magics
    for kind, name in (("line", "ddp"), ("line", "%ddp"), ("cell", "ddp")):
        shell.magics_manager.magics[kind].pop(name, None)
    api.current = None
