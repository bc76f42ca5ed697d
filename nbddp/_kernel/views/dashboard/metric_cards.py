"""The logged metrics of one cell as HTML and as text, in the kernel. However many there are, few are drawn."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from nbddp._kernel.run.progress import Board
from nbddp._kernel.views.chart import card, sparkline
from nbddp._kernel.views.dashboard.map_items import ItemCurves
from nbddp._kernel.views.downsampling import Outline
from nbddp._kernel.views.formatting import counted, escaped, number, plain
from nbddp._training.metrics import STEP

_MOST_DRAWN, _MOST_NAMED = 6, 24


class Metrics:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._outlines: dict[str, Outline] = {}
        self._cards: dict[str, tuple[int, str]] = {}
        self._of_items = ItemCurves()

    def html(self) -> str:
        if self._board.items:
            return self._of_items.html(self._board.items)
        cards = []
        for name, outline in self._drawn():
            if name not in self._cards or self._cards[name][0] != outline.length:
                self._cards[name] = outline.length, card(name, outline, self._board.axes.get(name, ()))
            cards.append(self._cards[name][1])
        if not cards:
            return ""
        rest = [f"{escaped(name, 40)} <strong>{number(values[-1])}</strong>" for name, values in self._named()]
        others = " · ".join([*rest, *self._left_out()])
        drawn = f'<div style="display:flex;flex-wrap:wrap;gap:4px 24px;margin-top:8px">{"".join(cards)}</div>'
        return f"{drawn}<div>{others}</div>" if others else drawn

    def lines(self) -> list[str]:
        if self._board.items:
            return self._of_items.lines(self._board.items)
        lines = []
        for name, outline in self._drawn():
            course = number(outline.last)
            if outline.length > 1:
                course = f"{number(outline.first)} {sparkline(outline)} {course} ({counted(outline.length, 'step')})"
            flaws = f", {outline.not_finite:,} not finite" if outline.not_finite else ""
            lines.append(f"{plain(name, 60)}: {course}{flaws}")
        return [
            *lines,
            *(f"{plain(name, 60)}: {number(values[-1])}" for name, values in self._named()),
            *self._left_out(),
        ]

    def _logged(self, start: int, stop: int) -> Iterator[tuple[str, Sequence[float]]]:
        axis = STEP if self._board.axes else None
        curves = ((name, values) for name, values in self._board.curves.items() if len(values) and name != axis)
        return itertools.islice(curves, start, stop)

    def _drawn(self) -> Iterator[tuple[str, Outline]]:
        for name, values in self._logged(0, _MOST_DRAWN):
            if name not in self._outlines:
                self._outlines[name] = Outline()
            self._outlines[name].follow(values)
            yield name, self._outlines[name]

    def _named(self) -> Iterator[tuple[str, Sequence[float]]]:
        return self._logged(_MOST_DRAWN, _MOST_NAMED)

    def _left_out(self) -> list[str]:
        more = len(self._board.curves) - _MOST_NAMED
        return [f"and {more:,} more in nbddp.history()"] if more > 0 else []
