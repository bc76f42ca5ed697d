"""The dashboard's widget models, in the kernel: a fixed few, at any number of ranks. Works on ipywidgets 7 and 8."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from nbddp._compat.kernel_shell import css_classes
from nbddp._kernel.views.dashboard.summary import stylesheet

_MOST_RETIRED = 8
_retired: list[Widget] = []


class Widget:
    """Named panes of HTML. Only a pane whose content has changed is sent again."""

    def __init__(self, content: Mapping[str, str]) -> None:
        # Left to itself every widget makes a layout and a style model of its own, and does not close them.
        layout = ipywidgets.Layout()
        style = ipywidgets.HTML.style.klass()
        self._panes = {
            name: ipywidgets.HTML(self._dressed(name, value), layout=layout, style=style)
            for name, value in content.items()
        }
        layers = [self._panes[name] for name in ("switches", "rows", "outputs")]
        ranks = ipywidgets.Box(layers, layout=layout, **css_classes("nbddp-ranks"))
        self._root = ipywidgets.Box([self._panes["frame"], ranks], layout=layout, **css_classes("nbddp", "nbddp-live"))
        self._models = [self._root, ranks, *self._panes.values(), layout, style]

    def bundle(self) -> dict[str, Any]:
        """What to display. ipywidgets 7 would display itself without an id, and so could not be replaced."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def update(self, name: str, value: str) -> int:
        """Set a pane's content, and return the number of bytes that this sent."""
        pane, value = self._panes[name], self._dressed(name, value)
        if pane.value == value:
            return 0
        pane.value = value
        return len(value.encode())

    def add_stop_button(self, stop: Callable[[], None]) -> None:
        button = ipywidgets.Button(description="Stop", layout=self._root.layout, **css_classes("nbddp-stop"))
        button.on_click(lambda _: stop())
        self._models += [button, button.style]
        self._root.children = [button, *self._root.children]

    def retire(self, html: str) -> None:
        """It shows only this from now on, for as long as it is among the latest few."""
        root, pane = self._root, self._panes["frame"]
        with root.hold_sync():
            root.remove_class("nbddp-live")
            root.children = [pane]
        pane.value = html
        kept = [root, pane, root.layout, pane.style]
        for model in self._models:
            if model not in kept:
                model.close()
        self._models = kept
        _retired.append(self)
        if len(_retired) > _MOST_RETIRED:
            _retired.pop(0).close()

    def close(self) -> None:
        for model in self._models:
            model.close()

    @staticmethod
    def _dressed(name: str, value: str) -> str:
        """The styles ride in the one pane that does not change."""
        return stylesheet("summary.css") + stylesheet("live.css") + value if name == "switches" else value
