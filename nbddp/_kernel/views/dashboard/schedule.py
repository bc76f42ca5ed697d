"""When the dashboard of a cell appears, changes and becomes static. Runs in the kernel.

It takes one output slot, none for a cell that ends at once, and leaves few widget models behind. At any number of ranks
it sends at most five messages a second between opening and closing, and fewer when drawing is slow or large.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from IPython.display import display

from nbddp._kernel.run.progress import Board
from nbddp._kernel.views.dashboard import rank_table, summary
from nbddp._kernel.views.dashboard.metric_cards import Metrics
from nbddp._kernel.views.dashboard.stragglers import Pace

if TYPE_CHECKING:
    from nbddp._kernel.views.dashboard.widget import Widget

_DELAY = 0.4
#: No page is saved and loaded again in less time.
_TO_RELOAD = 3.0
_SHORTEST_GAP, _LONGEST_GAP = 0.5, 2.0
#: The ranks' recent output is the largest pane, and mostly hidden.
_OUTPUTS_GAP = 1.0
#: The share of one core, and the bytes a second, that drawing may take.
_CPU_SHARE, _BYTE_RATE = 0.005, 150_000
#: A rank that clears its output in a tight loop must not multiply our messages.
_RETURN_GAP = 0.2
#: A terminal cannot redraw above the ranks' output. It gets a few lines now and then, ever more rarely.
_FIRST_PLAIN_GAP, _LONGEST_PLAIN_GAP = 5.0, 60.0


class Dashboard:
    """`rich` is False in a terminal. `clock` must count as `board.started` does."""

    def __init__(self, board: Board, rich: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._board = board
        self._rich = rich
        self._clock = clock
        self._pace = Pace()
        self._metrics = Metrics(board)
        self._widget: Widget | None = None
        #: The display id of our output, while it is on the page.
        self._slot: str | None = None
        self._due = board.started + _DELAY
        self._plain_due = board.started + _FIRST_PLAIN_GAP
        self._may_return = self._outputs_due = board.started
        self._begun = self._closed = False
        self._publish: Callable[..., None] | None = None

    def refresh(self, force: bool = False) -> None:
        """Cheap to call often. `force` draws now, as before a prompt that will block the kernel."""
        if self._closed:
            return
        now = self._clock()
        if force or now >= self._due:
            self._begun = True
            self._due = now + _SHORTEST_GAP
            if not self._board.items:  # in a map, no rank holds another up
                self._pace.observe(self._board.rows.values(), now)
            if self._rich:
                self._draw(now, force)
            elif now >= self._plain_due and not force:
                self._plain_due = now + min(now - self._board.started, _LONGEST_PLAIN_GAP)
                print(summary.text(self._board, self._pace.now, self._metrics), flush=True)
        if self._widget and not self._slot and (force or now >= self._may_return):
            self._may_return = now + _RETURN_GAP
            stand_in = "Running…"  # for front ends without widgets
            self._show({**self._widget.bundle(), "text/plain": stand_in})

    def cleared(self) -> None:
        """The cell's output was cleared, and the dashboard with it."""
        self._slot = None

    def detach(self, stop: Callable[[], None], publish: Callable[..., None]) -> None:
        self.refresh(force=True)
        self._publish = publish
        if self._widget:
            self._widget.add_stop_button(stop)

    def show_again(self) -> None:
        parts = self._board, self._pace.overall(), self._metrics
        if self._widget and not self._closed:
            display({**self._widget.bundle(), "text/plain": summary.text(*parts)}, raw=True)
        elif self._rich:
            display({"text/html": summary.html(*parts), "text/plain": summary.text(*parts)}, raw=True)
        else:
            print(summary.text(*parts), flush=True)

    def close(self, last_lines: Sequence[str] = ()) -> None:
        """A reloaded page has lost this cell's outputs, but finds the widget again. So that has the end too."""
        if self._closed:
            return
        self._closed = True
        try:
            if self._begun or self._board.curves or (self._board.items and self._board.items.curves):
                parts = self._board, self._pace.overall(), self._metrics
                if self._rich:
                    self._show({"text/html": summary.html(*parts), "text/plain": summary.text(*parts)})
                else:
                    print(summary.text(*parts), flush=True)
        finally:
            if self._widget and (self._publish or self._clock() - self._board.started >= _TO_RELOAD):
                parts = self._board, self._pace.overall(), self._metrics
                self._widget.retire(summary.html(*parts) + summary.ending(last_lines))
            elif self._widget:
                self._widget.close()
            self._widget = None

    def _draw(self, now: float, force: bool) -> None:
        began = time.thread_time()
        board, slow = self._board, self._pace.now
        content = {
            "frame": rank_table.frame(board, slow, self._metrics.html()),
            "switches": rank_table.switches(board),
            "rows": rank_table.rows(board, slow),
        }
        if force or now >= self._outputs_due:
            self._outputs_due = now + _OUTPUTS_GAP
            content["outputs"] = rank_table.outputs(board)
        if self._widget is None:
            from nbddp._kernel.views.dashboard.widget import Widget  # importing ipywidgets takes a tenth of a second

            self._widget = Widget(content)
            return
        sent = sum(self._widget.update(name, value) for name, value in content.items())
        rest = min((time.thread_time() - began) / _CPU_SHARE, _LONGEST_GAP)
        self._due = now + max(_SHORTEST_GAP, rest, sent / _BYTE_RATE)

    def _show(self, bundle: dict[str, Any]) -> None:
        replace = self._slot is not None
        self._slot = self._slot or uuid.uuid4().hex
        if self._publish:
            self._publish(bundle, {}, self._slot, replace)
        else:
            display(bundle, raw=True, display_id=self._slot, update=replace)
