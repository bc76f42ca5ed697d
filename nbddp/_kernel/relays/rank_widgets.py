"""Gives the front end the widgets that a rank makes. They outlast the cell, and the rank."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.run import events
from nbddp._protocol import messages as m

#: Jupyter's server drops output beyond a thousand messages a second, so only the latest values are sent, this often.
_UPDATE_EVERY = 0.1


class RankWidgets:
    def __init__(self, tell: Callable[[list[int], m.Message], None]) -> None:
        self._tell = tell
        self._mirrors: dict[str, Any] = {}
        self._changes: dict[str, dict[str, Any]] = {}
        self._updated = 0.0

    def hear(self, event: events.Event) -> None:
        match event:
            case events.Relayed(rank, m.WidgetMessage() as message):
                self._take(rank, message)
            case events.Tick(now) if self._changes and now - self._updated >= _UPDATE_EVERY:
                self._updated = now
                self._flush()
            case events.Prompting() | events.Ended():
                self._flush()

    def _take(self, rank: int, message: m.WidgetMessage) -> None:
        from nbddp._compat import widget_models  # importing ipywidgets takes a tenth of a second

        model, data, method = message.model, message.data, message.data.get("method")
        if message.kind == "comm_open" and widget_models.MIRRORS.holds:
            state = widget_models.state_in(data, message.buffers)
            self._mirrors[model] = widget_models.Mirror(model, state, functools.partial(self._to_rank, rank, model))
        elif model not in self._mirrors or method == "echo_update":
            return
        elif method == "update":
            self._changes.setdefault(model, {}).update(widget_models.state_in(data, message.buffers))
        elif message.kind == "comm_close":
            self._flush()
            self._mirrors.pop(model).close()
        elif comm := self._mirrors[model].comm:
            self._flush()
            comm.send(data, buffers=message.buffers)

    def _flush(self) -> None:
        changes, self._changes = self._changes, {}
        for model, state in changes.items():
            if self._mirrors[model].comm:
                self._mirrors[model].show(state)

    def _to_rank(self, rank: int, model: str, data: dict[str, Any], buffers: list[bytes]) -> None:
        with contextlib.suppress(NbddpError, LookupError, AssertionError):  # the pool has ended
            self._tell([rank], m.WidgetMessage(0, "comm_msg", model, data, buffers))
