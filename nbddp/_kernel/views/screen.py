"""All that a cell shows of nbddp's work: the dashboard from start-up on, and each run's output as its events come."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from nbddp._kernel.run import events
from nbddp._kernel.run.progress import Board
from nbddp._kernel.run.run import Run
from nbddp._kernel.variables import Transfer
from nbddp._kernel.views import profile
from nbddp._kernel.views.dashboard.schedule import Dashboard
from nbddp._kernel.views.outlet import Outlet, lines_of
from nbddp._kernel.views.output import OutputView
from nbddp._kernel.views.stopping import Stopping
from nbddp._protocol import messages as m

_LAST_LINES = 12


class Screen:
    """It owns the board, since there is something to show before there is a run."""

    #: Of the latest run that it has followed.
    output: OutputView

    def __init__(self, shell: Any, quiet: bool) -> None:
        self.board = Board()
        #: None in a terminal and in a script, which show only text.
        self.rich_shell = shell if hasattr(shell, "kernel") else None
        self.outlet = Outlet(self.rich_shell)
        self._dashboard = None if quiet or shell is None else Dashboard(self.board, self.rich_shell is not None)
        self._error: list[str] = []

    def __enter__(self) -> Screen:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        board = self.board
        board.outcome = "done" if error is None else "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        board.ended, board.remark = time.monotonic(), ""
        self._error = lines_of(error) if error else []
        if self._dashboard:
            self._dashboard.close([*self.outlet.last_lines(_LAST_LINES), *self._error])

    def detach(self, stop: Callable[[], None]) -> None:
        """From here on it shows in this cell, whichever is running. Its dashboard has a stop button."""
        if self._dashboard and self.rich_shell:
            self._dashboard.detach(stop, functools.partial(self.outlet.publish, keep=False))
        self.outlet.detach()

    def show_again(self) -> None:
        """In the cell that is running."""
        (self._dashboard or Dashboard(self.board, self.rich_shell is not None)).show_again()
        self.outlet.replay()
        if self._error:
            print("\n".join(self._error), file=sys.stderr, flush=True)

    def redraw(self, force: bool = False) -> None:
        if self._dashboard:
            self._dashboard.refresh(force=force)

    def show_transfer(self, transfer: Transfer | None) -> None:
        self.board.transfer = transfer
        self.redraw()

    def follow(self, run: Run, say: Callable[[str], None]) -> None:
        on_clear = self._dashboard.cleared if self._dashboard else lambda: None
        self.output = output = OutputView(self.outlet, run.plan.ranks, run.plan.shown, on_clear)
        stopping, profiles = Stopping(self.outlet, say), dict[int, m.Profiled]()

        def show(event: events.Event) -> None:
            match event:
                case events.Tick(now, reported):
                    output.flush(now)
                    if not reported:  # a dashboard would only flash up, and delay the cell's end
                        self.redraw()
                case events.Printed(parts):
                    output.lines(parts)
                case events.Displayed(rank, display, now):
                    output.display(rank, display, now)
                case events.DebuggerSaid(ranks, text):
                    output.debugger_text(ranks, text)
                case events.Relayed(rank, m.Profiled() as report):
                    profiles[rank] = report
                case events.Prompting():
                    output.flush(None)
                    self.redraw(force=True)
                case events.RankEnded(rank):
                    output.ended(rank)
                case events.Stopping(pressed, working, seconds):
                    stopping.update(pressed, working, seconds)
                case events.Ended():
                    output.close()
                    stopping.close()
                    if profiles:
                        profile.show(self.outlet, profiles, {rank: row.node for rank, row in self.board.rows.items()})
                        profiles.clear()

        run.listeners.append(show)
