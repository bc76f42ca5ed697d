"""The kernel's copy of a widget that lives on a rank. ipywidgets hands its state to a page that is loaded again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets
from ipywidgets.widgets import widget as insides

from nbddp._compat.features import Feature

MIRRORS = Feature(
    "Showing a rank's widgets",
    "ipywidgets",
    "they are not shown",
    needs=[f"ipywidgets.widgets.widget:{name}" for name in ("_put_buffers", "_remove_buffers", "Widget._handle_msg")],
)
Data = dict[str, Any]


def state_in(data: Data, buffers: list[Any]) -> Data:
    insides._put_buffers(data["state"], data.get("buffer_paths", []), buffers)
    return dict(data["state"])


class Mirror(ipywidgets.Widget):  # type: ignore[misc,unused-ignore]
    def __init__(self, model: str, state: Data, to_rank: Callable[[Data, list[bytes]], None]) -> None:
        self.latest, self.to_rank = state, to_rank
        names = {name: state[name] for name in ("_model_name", "_model_module", "_model_module_version")}
        super().__init__(model_id=model)
        for name, value in names.items():
            self.set_trait(name, value)

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> Data:
        return dict(self.latest)

    def notify_change(self, change: Any) -> None:
        if change["name"] == "comm":
            super().notify_change(change)

    def show(self, changes: Data) -> None:
        self.latest.update(changes)
        state, paths, buffers = insides._remove_buffers(changes)
        self.comm.send({"method": "update", "state": state, "buffer_paths": paths}, buffers=buffers)

    def _handle_msg(self, message: Data) -> None:
        data, buffers = message["content"]["data"], [bytes(buffer) for buffer in message["buffers"]]
        if data["method"] == "request_state":
            self.show(self.latest)
            return
        self.to_rank(data, buffers)
        if data["method"] == "update":  # the front end takes no other change to these until it has had the echo
            self.comm.send(data | {"method": "echo_update"}, buffers=buffers)
            self.latest.update(state_in(data, buffers))
