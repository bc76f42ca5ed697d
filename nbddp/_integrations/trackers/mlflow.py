"""MLflow. Runs in every process.

The ranks get the notebook's active runs as their own, so MLflow's code runs there as usual, down to the client's
methods that write to a run. For the notebook's runs those are passed on, and metrics are written many at a time.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbddp._compat.features import Feature
from nbddp._integrations.trackers import files, proxies
from nbddp._objects.origins import stock_names
from nbddp._process_state.setting_table import Setting

_FLUENT = "mlflow.tracking.fluent"
_METHODS = ("log_metric", "log_batch", "log_param", "set_tag", "delete_tag", "log_inputs", "set_terminated")
_FILE_METHODS = ("log_artifact", "log_artifacts")

#: On a rank: the notebook's active runs, from the outermost; the ids of all that it has had; and their store's URI.
_runs: list[Any] = []
_ids: set[str] = set()
_uri = ""
#: In the kernel: metrics that are yet to be written, by URI and run.
_unwritten: dict[tuple[str, str], list[Any]] = {}


class _Passed:
    """What `synchronous=False` returns. The cell does not end before its calls have been made."""

    def wait(self) -> None:
        pass


def _pass_on(name: str, original: Callable[..., Any], client: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_parameters(original), args, strict=False)) | kwargs
    if given.get("run_id") not in _ids:
        return original(client, *args, **kwargs)
    if name in _FILE_METHODS:
        if not files.on_another_machine():  # at once, since MLflow's own callers delete the file afterwards
            return original(client, *args, **kwargs) if proxies.counts() else None
        path = _parameters(original)[1]
        given[path] = files.Carried(given[path])
    if name == "log_metric":
        given["timestamp"] = given.get("timestamp") or int(time.time() * 1000)
    proxies.note_names([given.get("key"), *(metric.key for metric in given.get("metrics", ()))])
    synchronous = given.pop("synchronous", None)
    proxies.post(f"mlflow.{name}", _call, _uri, name, given)
    return _Passed() if synchronous is False else given.get("value") if name == "log_param" else None


@functools.cache
def _parameters(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


_RUNS = Feature(
    "Using the notebook's MLflow run",
    "mlflow",
    "a rank logs to a run of its own unless it is given `run_id=`",
    needs=[f"{_FLUENT}:_active_run_stack.get_all_thread_values"],
    patches={
        f"mlflow.tracking.client:MlflowClient.{name}": functools.partial(_pass_on, name)
        for name in (*_METHODS, *_FILE_METHODS)
    },
)


def _stack() -> list[Any]:
    """Each thread has its own. A background run is served by another thread than the one that runs the cells."""
    stacks = sys.modules[_FLUENT]._active_run_stack
    if threading.current_thread() is threading.main_thread():
        return stacks.get()  # type: ignore[no-any-return]
    return stacks.get_all_thread_values().get(threading.main_thread().ident, [])  # type: ignore[no-any-return]


def _get(mlflow: Any) -> Any:
    runs = _stack() if _RUNS.holds else []
    return (mlflow.get_tracking_uri(), [pickle.dumps(run) for run in runs]) if runs else ("", [])


def _set(mlflow: Any, state: Any) -> None:
    global _uri, _runs
    _uri, _runs = state[0] or _uri, list(map(pickle.loads, state[1]))
    _ids.update(run.info.run_id for run in _runs)
    activate()


Setting("active runs of MLflow", "mlflow", _get, _set, comes_back=False)


def activate() -> None:
    """Runs that this rank has started itself stay on top."""
    if _ids and _RUNS.holds:
        _RUNS.install()
        _stack()[:] = [*_runs, *(run for run in _stack() if run.info.run_id not in _ids)]


def _call(uri: str, name: str, given: dict[str, Any]) -> None:
    """In the kernel."""
    mlflow, run_id = sys.modules["mlflow"], given.pop("run_id")
    if name == "log_metric":
        given["step"] = given.get("step") or 0
        name, given = "log_batch", {"metrics": [mlflow.entities.Metric(**given)]}
    if name == "log_batch":
        _unwritten.setdefault((uri, run_id), []).extend(given.pop("metrics", ()))
        if not any(given.values()):
            return
    if name == "set_terminated":
        _stack()[:] = [run for run in _stack() if run.info.run_id != run_id]
    getattr(mlflow.MlflowClient(uri), name)(run_id, **given)


def flush() -> None:
    """One write for all that has come, since each takes a transaction or a request."""
    refusal = None
    while _unwritten:
        (uri, run_id), metrics = _unwritten.popitem()
        client = sys.modules["mlflow"].MlflowClient(uri)
        try:
            client.log_batch(run_id, metrics, synchronous=True)
        except Exception as error:  # one name that MLflow refuses must not cost the others their values
            refusal = error
            names = {metric.key for metric in metrics}
            for name in names if len(names) > 1 else ():
                try:
                    client.log_batch(run_id, [metric for metric in metrics if metric.key == name], synchronous=True)
                except Exception as its_error:
                    refusal = its_error
    if refusal:
        raise refusal


def owns(target: object) -> bool:
    return "mlflow.Run" in stock_names(type(target))


def current(variables: Mapping[str, Any]) -> Any:
    if not (_FLUENT in sys.modules and _RUNS.holds and _stack()):
        raise LookupError("no plain cell has called mlflow.start_run")
    return _stack()[-1]


def log(run: Any, points: Iterable[tuple[int, str, float]]) -> None:
    mlflow, now = importlib.import_module("mlflow"), int(time.time() * 1000)
    metrics = [mlflow.entities.Metric(name, value, now, step) for step, name, value in points]
    mlflow.MlflowClient().log_batch(run.info.run_id, metrics, synchronous=True)
