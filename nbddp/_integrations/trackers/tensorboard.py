"""TensorBoard's `SummaryWriter`, torch's or tensorboardX's. Runs in every process."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nbddp._integrations.trackers import proxies
from nbddp._objects.origins import stock_names

_CLASSES = ("torch.SummaryWriter", "tensorboardX.SummaryWriter")


class Writer(proxies.Proxy):
    def get_logdir(self) -> Any:
        return vars(self).get("log_dir") or self.logdir

    def add_figure(self, tag: str, figure: Any, global_step: Any = None, close: bool = True, **options: Any) -> None:
        """The notebook would close only its copy."""
        for one in (figure if isinstance(figure, list) else [figure]) if close else ():
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(one)
        self._nbddp_call("add_figure", tag, figure, global_step, **options)

    def _nbddp_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        proxies.note_names(args[:1] or [kwargs.get("tag")])
        return super()._nbddp_call(name, *args, **kwargs)


def _reduce(writer: Any) -> tuple[Any, ...]:
    simple = (str, int, float, os.PathLike)
    attributes = {name: value for name, value in vars(writer).items() if value is None or isinstance(value, simple)}
    # These come and go as the writer is closed and used again, which is no change to the variable that holds it.
    for name in ("file_writer", "all_writers"):
        attributes.pop(name, None)
    return proxies.reduced(writer, Writer, attributes)


proxies.REDUCERS.update(dict.fromkeys(_CLASSES, _reduce))


def owns(target: object) -> bool:
    return any(name in _CLASSES for name in stock_names(type(target)))


def current(variables: Mapping[str, Any]) -> Any:
    """The notebook's one open writer."""
    writers = {id(value): value for value in list(variables.values()) if owns(value) and value.all_writers}
    if len(writers) != 1:
        raise LookupError(f"the notebook's variables hold {len(writers)} open SummaryWriters, so give one's name")
    return writers.popitem()[1]


def log(writer: Any, points: Iterable[tuple[int, str, float]]) -> None:
    for step, name, value in points:
        writer.add_scalar(name, value, step)
