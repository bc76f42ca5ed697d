"""Shows the ranks' lines, bars, warnings and displays in the cell.

What several ranks show alike is shown once. So a display waits a moment for the other ranks' own, and that rank's
later lines wait behind it, to keep their order.
"""

from __future__ import annotations

import json
import re
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbddp._kernel.pool.wording import spans
from nbddp._kernel.views.outlet import Outlet
from nbddp._protocol import messages as m
from nbddp._protocol.conventions import WIDGET_VIEW

_WAIT_FOR_OTHERS = 0.5
_UPDATE_EVERY = 0.1
#: How many displays may be published at once, and how many a second after that. More would freeze the browser.
_BURST, _A_SECOND = 300, 20
_INCIDENTAL = re.compile(r" at 0x[0-9a-f]+|(?<=[\\\"#])T_[0-9a-f]{5}")  # addresses, and the random ids of styled tables


@dataclass
class _Pending:
    display: m.Display
    identity: tuple[int, int]
    ranks: set[int]
    since: float
    shown: bool = False


@dataclass
class _Live:
    """An output that is updated in place. Only its latest form matters, so updates are thinned out."""

    owner: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    waiting: tuple[dict[str, Any], dict[str, Any]] | None = None


class OutputView:
    def __init__(
        self, outlet: Outlet, ranks: Collection[int], shown: Collection[int], on_clear: Callable[[], None]
    ) -> None:
        self._outlet, self._shell = outlet, outlet.shell
        self._ranks, self._shown, self._on_clear = ranks, set(shown), on_clear
        self._queues: dict[int, deque[_Pending | tuple[str, str]]] = {rank: deque() for rank in shown}
        #: A display is known by its content and by how often its rank has shown that: so the ranks' nth ones meet.
        self._displays: dict[tuple[int, int], _Pending] = {}
        self._seen: Counter[tuple[int, int]] = Counter()
        self._ended: set[int] = set()
        self._bars: Counter[int] = Counter()  # how many each rank has finished
        self._live: dict[object, _Live] = {}
        self._updated = 0.0
        self._budget, self._refilled = float(_BURST), time.monotonic()
        #: How many displays were over the budget, and the last of them, which is shown at the end.
        self._left_out: tuple[int, _Pending | None] = (0, None)
        self._written: set[str] = set()
        self.results: dict[int, m.Display] = {}

    def lines(self, parts: Iterable[tuple[int, str, str]]) -> None:
        for rank, kind, text in parts:
            self._queues[rank].append((kind, text))

    def display(self, rank: int, display: m.Display, now: float) -> None:
        if rank not in self._shown:
            return
        if display.kind == "result":
            self.results[rank] = display
            return
        content = hash((display.kind, _fingerprint(display)))
        self._seen[rank, content] += 1
        identity = (content, self._seen[rank, content])
        pending = self._displays.setdefault(identity, _Pending(display, identity, set(), now))
        if WIDGET_VIEW in display.data and pending.shown:
            pending = _Pending(display, identity, set(), now)
        elif WIDGET_VIEW in display.data:  # the other ranks' have only its text
            pending.display = display
        elif pending.shown and display.kind == "display":  # its label named only the ranks that were in time
            self._queues[rank].append(("stdout", f"(the same display as rank {min(pending.ranks)}'s above)\n"))
        pending.ranks.add(rank)
        if display.display_id and display.kind == "display":  # the ranks' own ids for it are random
            self._live[rank, display.display_id] = self._live.setdefault(identity, _Live(rank))
        self._queues[rank].append(pending if display.kind != "update" else _Pending(display, identity, {rank}, 0))
        for table in (self._displays, self._seen):
            while len(table) > 4096:
                table.pop(next(iter(table)))

    def debugger_text(self, ranks: Collection[int], text: str) -> None:
        if text.strip():
            self._write("stdout", f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}", text.rstrip("\n") + "\n")
            self._outlet.flush("stdout")

    def ended(self, rank: int) -> None:
        self._ended.add(rank)

    def flush(self, now: float | None) -> None:
        """Show what is ready; with no time given, everything."""
        while any([self._drain(rank, now) for rank in self._queues]):  # noqa: C419  # each rank gets its turn
            pass
        if now is None or now - self._updated >= _UPDATE_EVERY:
            self._updated = now or 0
            for live in self._live.values():
                if live.waiting:
                    self._publish(*live.waiting, live.id, update=True)
                    live.waiting = None
        if now is None or len(self._ended) < len(self._ranks):  # else the cell's end is about to, at less cost
            self._outlet.flush(*self._written)
        self._written.clear()

    def close(self) -> None:
        self.flush(None)
        count, last = self._left_out
        if last:
            if count > 1:
                self._write("stderr", "", f"nbddp: {count - 1:,} displays came too fast and were left out.\n")
            self._budget = 1
            self._show(last)

    def _drain(self, rank: int, now: float | None) -> bool:
        queue, progressed = self._queues[rank], False
        while queue:
            item = queue[0]
            if isinstance(item, tuple):
                self._text(rank, *item)
            elif not item.shown:
                waited = now is None or now - item.since >= _WAIT_FOR_OTHERS
                in_step = all(self._queues[other] and self._queues[other][0] is item for other in item.ranks)
                if not waited and not (in_step and item.ranks >= self._shown - self._ended):
                    break
                item.shown = True
                self._show(item)
            queue.popleft()
            progressed = True
        return progressed

    def _text(self, rank: int, kind: str, text: str) -> None:
        if not kind.startswith("bar"):
            self._write(kind, f"rank {rank}", text)
            return
        for form in text.splitlines() or [""]:  # an empty one has been closed, and is not to stay
            self._bar(rank, form, kind == "bar_done")

    def _bar(self, rank: int, text: str, done: bool) -> None:
        """The nth bar of every rank shares one output, which the lowest of them draws."""
        slot = ("bar", self._bars[rank])
        self._bars[rank] += done
        live, data = self._live.get(slot), {"text/plain": text and f"[rank {rank}] {text}"}
        if self._shell is None:
            if done and self._live.setdefault(slot, _Live(rank)).owner == rank:
                self._write("stderr", f"rank {rank}", text + "\n")
        elif live is None:
            if text and self._may_publish():
                self._live[slot] = live = _Live(rank)
                self._publish(data, {}, live.id)
        elif rank <= live.owner:
            live.owner, live.waiting = rank, (data, {})

    def _show(self, item: _Pending) -> None:
        display, first = item.display, min(item.ranks)
        label = f"rank {first}" if len(item.ranks) == 1 else f"ranks {spans(item.ranks)}"
        if display.kind == "update":
            live = self._live.setdefault((first, display.display_id), _Live(first, display.display_id))
            if self._shell and first <= live.owner:
                live.owner, live.waiting = first, (display.data, display.metadata)
        elif not self._may_publish():
            if display.kind != "clear":
                self._left_out = (self._left_out[0] + 1, item)
        elif display.kind == "warning":
            self._write("stderr", label, display.data["text/plain"] + "\n")
        elif display.kind == "clear":
            if self._shell:
                self._outlet.clear(**display.metadata)
                self._live = {slot: live for slot, live in self._live.items() if slot[0] != "bar"}  # type: ignore[index]
                self._on_clear()
        else:
            live_id = self._live[item.identity].id if display.display_id else ""
            self.labelled(display, "" if item.ranks == self._shown else label, live_id)

    def labelled(self, display: m.Display, label: str, display_id: str = "") -> None:
        text = str(display.data.get("text/plain", ""))
        if self._shell is None or (label and set(display.data) == {"text/plain"} and not display_id):
            self._write("stdout", label, text + "\n")
            return
        if label:
            self._write("stdout", "", f"[{label}] \n")
        self._publish(display.data, display.metadata, display_id)

    def distinct_results(self) -> list[tuple[str, m.Display]]:
        """The last expression's values, each with its label; one value with none if all ranks agree."""
        groups: dict[str, list[int]] = {}
        for rank, display in sorted(self.results.items()):
            groups.setdefault(_fingerprint(display), []).append(rank)
        labels = ((f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}", ranks) for ranks in groups.values())
        return [("" if set(ranks) == self._shown else label, self.results[ranks[0]]) for label, ranks in labels]

    def _may_publish(self) -> bool:
        now = time.monotonic()
        self._budget, self._refilled = min(self._budget + (now - self._refilled) * _A_SECOND, _BURST), now
        if self._budget < 1:
            return False
        self._budget -= 1
        return True

    def _publish(self, data: dict[str, Any], metadata: dict[str, Any], display_id: str, update: bool = False) -> None:
        self._outlet.publish(data, metadata, display_id, update)

    def _write(self, stream: str, label: str, lines: str) -> None:
        if lines:
            prefix = f"[{label}] " if label else ""
            self._outlet.write(stream, prefix + lines[:-1].replace("\n", "\n" + prefix) + "\n")
            self._written.add(stream)


def _fingerprint(display: m.Display) -> str:
    return _INCIDENTAL.sub("", json.dumps({**display.data, WIDGET_VIEW: None}, sort_keys=True))
