"""A rank's side of ipywidgets. Only the lowest shown rank's widgets are in the front end.

The front end's changes are applied on a thread while a cell runs, and otherwise as the next one begins.
"""

from __future__ import annotations

import contextlib
import io
import queue
import threading
from collections.abc import Callable
from typing import Any

from nbddp._compat.import_hooks import when_imported
from nbddp._protocol import messages as m
from nbddp._rank.frontend.console import Console
from nbddp._rank.frontend.shell import live_models, plain


class LiveWidgets:
    def __init__(self, console: Console, publisher: Any) -> None:
        self._console, self._publisher = console, publisher
        self._is_shown = False
        self._heard: queue.SimpleQueue[m.WidgetMessage] = queue.SimpleQueue()
        self._applying = threading.Lock()
        when_imported("comm", self._adapt_comm)
        when_imported("ipywidgets", self._adapt_output)

    def begin(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._apply()

    def hear(self, message: m.WidgetMessage) -> None:
        """On the channel's thread, which must not run the user's observers."""
        self._heard.put(message)
        if self._console.state == "running":
            threading.Thread(target=self._apply, name="nbddp-widgets", daemon=True).start()

    def _apply(self) -> None:
        with self._applying:
            while not self._heard.empty():
                message = self._heard.get()
                if observe := live_models.get(message.model):
                    observe({"content": {"data": message.data}, "buffers": [memoryview(b) for b in message.buffers]})

    def _adapt_comm(self, comm: Any) -> None:
        widgets = self

        class Comm(comm.base_comm.BaseComm):  # type: ignore[misc]
            def publish_msg(self, kind: str, data: Any = None, buffers: Any = None, **keys: Any) -> None:
                if kind == "comm_open" and widgets._is_shown and keys["target_name"] == "jupyter.widget":
                    live_models[self.comm_id] = None
                if self.comm_id in live_models:
                    console, parts = widgets._console, [bytes(buffer) for buffer in buffers or ()]
                    console.send(m.WidgetMessage(console.cell, kind, self.comm_id, plain(data or {}), parts))
                if kind == "comm_close":
                    live_models.pop(self.comm_id, None)

            def on_msg(self, callback: Any) -> None:
                if self.comm_id in live_models:
                    live_models[self.comm_id] = callback

        comm.create_comm = Comm

    def _adapt_output(self, ipywidgets: Any) -> None:
        """In a kernel it is the front end that catches what is shown inside `with output:`."""
        entered: list[contextlib.ExitStack] = []
        emptied: set[int] = set()  # those that are to be cleared when more comes

        def add(output: Any, item: dict[str, Any]) -> None:
            kept = () if id(output) in emptied else output.outputs
            emptied.discard(id(output))
            if kept and "text" in item and kept[-1].get("name") == item["name"]:
                kept, item = kept[:-1], item | {"text": (kept[-1]["text"] + item["text"])[-100_000:]}
            output.outputs = (*kept, item)

        def enter(output: Any) -> None:
            def show(kind: str, data: dict[str, Any], metadata: dict[str, Any], _: str) -> None:
                if kind != "clear":
                    add(output, {"output_type": "display_data", "data": data, "metadata": metadata})
                elif metadata["wait"]:
                    emptied.add(id(output))
                else:
                    output.outputs = ()

            entered.append(stack := contextlib.ExitStack())
            stack.callback(setattr, self._publisher, "send", self._publisher.send)
            self._publisher.send = show
            for name, redirect in (("stdout", contextlib.redirect_stdout), ("stderr", contextlib.redirect_stderr)):
                stack.enter_context(redirect(_Stream(name, lambda item: add(output, item))))

        ipywidgets.Output.__enter__ = enter
        ipywidgets.Output.__exit__ = lambda *_: entered.pop().close()


class _Stream(io.StringIO):
    def __init__(self, name: str, add: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._name, self._add = name, add

    def write(self, text: str) -> int:
        self._add({"output_type": "stream", "name": self._name, "text": text})
        return len(text)
