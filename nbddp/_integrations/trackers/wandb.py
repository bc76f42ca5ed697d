"""Weights & Biases. Runs in every process.

A run travels as a proxy. What changes as it goes on, and which run `wandb.log` means, travel as a setting, so that
a variable that holds a run does not change with each step that is logged.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import operator
import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes
from nbddp._integrations.trackers import files, proxies
from nbddp._objects.origins import stock_names
from nbddp._process_state.setting_table import Setting

_GLOBALS = Feature(
    "Using the notebook's wandb run",
    "wandb",
    "call wandb.init in the %%ddp cell that logs",
    needs=["wandb.sdk.lib.module:set_global", "wandb.sdk.lib.module:unset_globals"],
)
_PARTS = Feature(
    "Sending a wandb run's config or summary by itself",
    "wandb",
    "reach them as run.config and run.summary",
    probe=lambda: (
        uses_attributes("wandb.sdk.wandb_config:Config", "_callback")()
        and uses_attributes("wandb.sdk.wandb_summary:Summary", "_get_current_summary_callback")()
    ),
)
_WATCH = Feature(
    "wandb.watch on a rank",
    "wandb",
    "gradients cannot be logged",
    needs=["wandb.sdk:_watch", "wandb.sdk:_unwatch", "wandb.integration.torch.wandb_torch:TorchHistory"],
)
_MEDIA = Feature(
    "Logging wandb's media from another machine",
    "wandb",
    "they must be logged in a plain cell",
    probe=uses_attributes("wandb.sdk.data_types.base_types.media:Media", "_path"),
)

_FIXED = ("id", "dir", "project", "entity", "group", "job_type", "sweep_id", "path", "offline", "disabled", "resumed")
_CHANGING = ("name", "notes", "tags", "url", "project_url", "step", "settings")

#: On a rank: the notebook's active run.
_active: Run | None = None


class _Values(dict[str, Any], proxies.Handle):
    """A run's config or summary. Each rank reads a copy, which its own writes change too."""

    def __init__(self, run: Run, part: str) -> None:
        vars(self).update(_nbddp_run=run, _nbddp_part=part)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"wandb's {self._nbddp_part} has no {name!r}")
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._nbddp_post("__setitem__", name, value)
        super().__setitem__(name, value)

    __setattr__ = __setitem__

    def update(self, values: Any = (), **options: Any) -> None:  # type: ignore[override]
        values = dict(values if isinstance(values, Mapping | tuple) else vars(values))
        self._nbddp_post("update", values, **options)
        super().update(values)

    def setdefaults(self, values: Mapping[str, Any]) -> None:
        self.update({name: value for name, value in values.items() if name not in self})

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._nbddp_run, self._nbddp_part)

    def _nbddp_post(self, method: str, *args: Any, **kwargs: Any) -> None:
        proxies.post(f"wandb.{self._nbddp_part}", proxies.call_method, self, method, _carried(args), kwargs)


class Run(proxies.Proxy):
    def __init__(self, token: str) -> None:
        super().__init__(token)
        vars(self).update(config=_Values(self, "config"), summary=_Values(self, "summary"), step=0)

    def log(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log must be passed a dictionary")
        proxies.note_names(data)
        self._nbddp_call("log", _carried(data), step, commit)
        vars(self)["step"] = max(self.step, step or 0) + (step is None if commit is None else commit)

    def finish(self, *args: Any, **kwargs: Any) -> None:
        self._nbddp_call("finish", *args, **kwargs)
        _deactivate()

    def save(self, glob_str: Any, *args: Any, **kwargs: Any) -> None:
        self._nbddp_call("save", files.Carried(glob_str) if files.on_another_machine() else glob_str, *args, **kwargs)

    def watch(self, *args: Any, **kwargs: Any) -> None:
        """The hooks must be on the rank's model. What they log is passed on like any other call."""
        _WATCH.require()
        importlib.import_module("wandb.sdk")._watch(self, *args, **kwargs)

    def unwatch(self, *args: Any, **kwargs: Any) -> None:
        _WATCH.require()
        importlib.import_module("wandb.sdk")._unwatch(self, *args, **kwargs)

    @functools.cached_property
    def _torch(self) -> Any:
        return importlib.import_module("wandb.integration.torch.wandb_torch").TorchHistory()

    def __exit__(self, *error: object) -> None:
        self.finish(exit_code=int(error[0] is not None))


def _carried(value: Any) -> Any:
    """An image and its like are files on the machine that made them."""
    if not (files.on_another_machine() and proxies.counts()):
        return value
    if type(value) is dict:
        return {key: _carried(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_carried, value))
    if "wandb.Media" in stock_names(type(value)) and _MEDIA.holds and value._path:
        value = copy.copy(value)
        value._path = files.Carried(value._path)
    return value


def _attributes(run: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(Exception):  # releases differ in what a finished or a disabled run refuses
            found[name] = getattr(run, name)
    return found


def _reduce_run(run: Any) -> tuple[Any, ...]:
    return proxies.reduced(run, Run, _attributes(run, _FIXED))


def _reduce_part(part: str, callback: str, values: Any) -> tuple[Any, ...]:
    _PARTS.require()
    run = getattr(vars(values).get(callback), "__self__", None)
    if run is None:
        raise TypeError(f"this wandb {part} belongs to no run")
    return getattr, (run, part)


proxies.REDUCERS["wandb.Run"] = _reduce_run
proxies.REDUCERS["wandb.Config"] = functools.partial(_reduce_part, "config", "_callback")
proxies.REDUCERS["wandb.Summary"] = functools.partial(_reduce_part, "summary", "_get_current_summary_callback")


def _get(wandb: Any) -> Any:
    active = getattr(wandb, "run", None)
    active = proxies.token_of(active) if owns(active) else None
    runs = {token: run for token, run in proxies.objects.items() if owns(run)}
    return active, {token: _state_of(run) for token, run in runs.items()}


def _state_of(run: Any) -> bytes:
    parts = {"config": dict(run.config), "summary": {}}
    with contextlib.suppress(Exception):  # it is fetched from wandb's service, which has none for a finished run
        parts["summary"] = {key: value for key, value in run.summary.items() if isinstance(value, str | int | float)}
    attributes = _attributes(run, _CHANGING) if run is sys.modules["wandb"].run else _attributes(run, ["name"])
    return pickle.dumps((_reduce_run(run), attributes, parts))


def _set(wandb: Any, state: Any) -> None:
    global _active
    active, runs = state
    for data in runs.values():
        (find, handle), attributes, parts = pickle.loads(data)
        run = find(*handle)
        vars(run).update(attributes)
        for part, values in parts.items():
            dict.clear(vars(run)[part])
            dict.update(vars(run)[part], values)
    _deactivate()
    _active = proxies.objects.get(active)
    activate()


Setting("runs of wandb", "wandb", _get, _set, comes_back=False)


def activate() -> None:
    """Do what `wandb.init` does to wandb's globals, unless this rank has a run of its own."""
    if _active is not None and sys.modules["wandb"].run is None and _GLOBALS.holds:
        set_global = importlib.import_module("wandb.sdk.lib.module").set_global
        names = inspect.signature(set_global).parameters
        set_global(**{name: _active if name == "run" else getattr(_active, name, None) for name in names})


def _deactivate() -> None:
    if _active is not None and sys.modules["wandb"].run is _active:
        importlib.import_module("wandb.sdk.lib.module").unset_globals()


def owns(target: object) -> bool:
    return "wandb.Run" in stock_names(type(target))


def current(variables: Mapping[str, Any]) -> Any:
    if (run := getattr(sys.modules.get("wandb"), "run", None)) is None:
        raise LookupError("no plain cell has called wandb.init")
    return run


def log(run: Any, points: Iterable[tuple[int, str, float]]) -> None:
    """Against a metric and not wandb's own step, which must never go back, and which the user's calls move too."""
    for step, row in itertools.groupby(points, operator.itemgetter(0)):
        values = {name: value for _, name, value in row}
        for name in values:
            _plot_against_step(proxies.token_of(run), name)
        run.log({**values, "step": step})


@functools.cache
def _plot_against_step(token: str, name: str) -> None:
    proxies.objects[token].define_metric(name, step_metric="step")
