"""A map's items as HTML and as text, in the kernel: how many are done, each rank's own, and a curve for each.

However many items and metrics there are, few curves are drawn: those of the running items, and then the latest.
"""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

from nbddp._kernel.run.progress import Items
from nbddp._kernel.views.chart import outlines_chart, sparkline
from nbddp._kernel.views.downsampling import Outline
from nbddp._kernel.views.formatting import counted, escaped, number, plain

_MOST_METRICS, _MOST_CURVES = 4, 10
_PLAIN = (bool, int, float, str, type(None))


def label(items: Items, place: int) -> str:
    """With the item itself if that is plain data, whose `repr` runs no code of the user's."""
    value: Any = items.values[place]
    members = (*value, *value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value]
    if (type(value) is int and value == place) or not all(type(member) in _PLAIN for member in members):
        return f"item {place}"
    return plain(f"item {place}: {reprlib.repr(value)}", 48)


class ItemCurves:
    def __init__(self) -> None:
        self._outlines: dict[tuple[str, int], Outline] = {}

    def html(self, items: Items) -> str:
        charts = "".join(
            f'<div style="flex:1 1 300px;min-width:0;max-width:560px"><strong>{escaped(name, 60)}</strong>'
            f"{outlines_chart({label(items, place): outline for place, outline in curves.items()}, list(curves))}</div>"
            for name, curves in self._drawn(items)
        )
        if not charts:
            return ""
        rest = "".join(f"<div>{line}</div>" for line in self._left_out(items))
        return f'<div style="display:flex;flex-wrap:wrap;gap:4px 24px;margin-top:8px">{charts}</div>{rest}'

    def lines(self, items: Items) -> list[str]:
        lines = [
            " ".join(filter(None, [f"{plain(name, 60)}, item {place}:", sparkline(outline), number(outline.last)]))
            for name, curves in self._drawn(items)
            for place, outline in curves.items()
        ]
        return [*lines, *self._left_out(items)]

    def _drawn(self, items: Items) -> Iterator[tuple[str, dict[int, Outline]]]:
        before, self._outlines = self._outlines, {}
        for name, by_place in itertools.islice(items.curves.items(), _MOST_METRICS):
            running = [place for place in items.running.values() if place in by_place]
            places = list(dict.fromkeys([*running, *itertools.islice(reversed(by_place), _MOST_CURVES)]))
            curves = {place: before.get((name, place)) or Outline() for place in sorted(places[:_MOST_CURVES])}
            for place, outline in curves.items():
                outline.follow(by_place[place])
                self._outlines[name, place] = outline
            yield name, curves

    def _left_out(self, items: Items) -> list[str]:
        more = sum(map(len, items.curves.values())) - len(self._outlines)
        return [f"and {counted(more, 'more curve')} in nbddp.history()"] if more else []
