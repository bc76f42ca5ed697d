"""What nbddp needs of a cluster: machines on which a piece of Python text can be run. Runs in the kernel."""

from __future__ import annotations

import functools
import importlib.resources
import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from nbddp._errors import NbddpError

#: Text rather than a function: pickled code runs only on the Python that made it, and a function by name needs nbddp.
_CALL = "exec(source, globals()) or call(request)"
_POLL = 0.01


@dataclass
class Host:
    #: What its cluster calls it: "engine 3".
    label: str
    #: Starts `eval(expression, scope)` there.
    evaluate: Callable[[str, dict[str, str]], Future[str]]
    #: Its address, if the cluster knows it.
    address: str = ""
    #: Changes to the supervisor's environment; None removes a variable.
    env: dict[str, str | None] = field(default_factory=dict)
    #: The node's name, unique in the pool, once it has been surveyed.
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.label})" if self.name else self.label

    def call(self, function: str, **arguments: object) -> Future[str]:
        """Start one of the functions in `nbddp._node.bootstrap` there."""
        return self.evaluate(_CALL, _scope(function, arguments))


class Cluster(Protocol):
    def find(self, say: Callable[[str], None], lost: Mapping[int, Host]) -> dict[int, Host]:
        """A host for every node, by index; or, if some are `lost`, for those alone. It may be interrupted."""

    def release(self) -> None:
        """Give back whatever `find` reserved."""


@functools.cache
def _source() -> str:
    return (importlib.resources.files("nbddp") / "_node" / "bootstrap.py").read_text(encoding="utf-8")


def _scope(function: str, arguments: Mapping[str, object]) -> dict[str, str]:
    return {"source": _source(), "request": json.dumps([function, arguments])}


def survey_here() -> Any:
    return json.loads(eval(_CALL, _scope("survey", {})))


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """By polling, which the stop button can interrupt whatever the cluster's library does with signals."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL)
    return True


def ask(hosts: Mapping[int, Host], call: Callable[[int], Future[str]], seconds: float) -> dict[int, Any]:
    """Every host's answer to a call. All work at once."""
    futures = {index: call(index) for index in hosts}
    wait_until(lambda: all(future.done() for future in futures.values()), seconds)
    answers = {}
    for index, future in futures.items():
        if not future.done():
            raise NbddpError(f"{hosts[index]} did not answer in {seconds:g} s. It may be busy, or cut off.")
        try:
            answers[index] = json.loads(future.result())
        except Exception as error:
            raise NbddpError(f"{hosts[index]} failed while the pool was starting: {error}") from None
    return answers
