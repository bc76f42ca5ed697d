"""An ipyparallel cluster as hosts: each engine is one node. Runs in the kernel."""

from __future__ import annotations

import importlib
import json
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from nbddp._compat.ipyparallel_client import is_closed
from nbddp._errors import NbddpError
from nbddp._kernel.pool.clusters.hosts import Host, wait_until

_log = logging.getLogger(__name__)

_COME_BACK = 20
#: How long a lost node's own machine is waited for when another engine is free to stand in.
_PREFER_OWN = 3


class Engines:
    def __init__(self, name: str, look_up: Callable[[], object], nodes: int | None) -> None:
        self._name, self._look_up, self._nodes = name, look_up, nodes
        self._client: Any = None
        self._targets: list[int] | None = None
        #: The engine of each node.
        self._used: dict[int, int] = {}
        if not self._follow_variable():
            kind = type(look_up()).__name__
            raise NbddpError(
                f"`{name}` is a {kind}, and --ipyparallel takes an ipyparallel Client or a view of one: "
                "client = ipyparallel.Cluster(...).start_and_connect_sync()"
            )

    def _follow_variable(self) -> bool:
        """A cluster that was started again has a new client, under the same name."""
        ipyparallel = importlib.import_module("ipyparallel")
        value: Any = self._look_up()
        is_view = isinstance(value, ipyparallel.DirectView)
        client = value.client if is_view else value
        if not isinstance(client, ipyparallel.Client):
            return False
        if client is not self._client:
            self._client, self._used = client, {}
        targets = value.targets if is_view else None
        targets = [targets] if isinstance(targets, int) else targets
        self._targets = None if targets in (None, "all") else list(targets)
        return True

    def _engines(self) -> list[int]:
        if is_closed(self._client):
            raise NbddpError(f"`{self._name}` has been closed. Connect it to a cluster again, or use `%ddp stop`.")
        return [engine for engine in self._client.ids if self._targets is None or engine in self._targets]

    def _host(self, engine: int) -> Host:
        client = self._client

        def evaluate(expression: str, scope: dict[str, str]) -> Future[str]:
            try:
                return client[engine].apply_async(eval, expression, scope)  # type: ignore[no-any-return]
            except Exception as error:  # it has left, or the client is closed
                failed: Future[str] = Future()
                failed.set_exception(error)
                return failed

        return Host(f"engine {engine}", evaluate)

    def find(self, say: Callable[[str], None], lost: Mapping[int, Host]) -> dict[int, Host]:
        self._follow_variable()
        if lost:
            found = self._replacements(say, lost)
        else:
            engines = self._engines()
            if len(engines) < (self._nodes or 1):
                raise NbddpError(
                    f"`{self._name}` has {len(engines)} engine{'s' * (len(engines) != 1)}, and each of the "
                    f"{self._nodes or 1} nodes needs one. Wait for them: {self._name}.wait_for_engines(n)"
                )
            found, self._nodes = dict(enumerate(engines[: self._nodes])), self._nodes or len(engines)
        _log.debug("engines by node: %s", found)
        self._used.update(found)
        return {index: self._host(engine) for index, engine in found.items()}

    def _replacements(self, say: Callable[[str], None], lost: Mapping[int, Host]) -> dict[int, int]:
        """The controller goes on listing a dead engine for a while, so only one that answers counts."""
        taken = {engine for index, engine in self._used.items() if index not in lost}
        asked: dict[int, Future[str]] = {}
        found: dict[int, int] = {}
        began = time.monotonic()

        def all_found() -> bool:
            for engine in self._engines():
                if engine not in asked and engine not in taken:
                    asked[engine] = self._host(engine).call("survey")
            free = {e: json.loads(f.result())["hostname"] for e, f in asked.items() if f.done() and not f.exception()}
            patient = time.monotonic() - began < _PREFER_OWN and not all(future.done() for future in asked.values())
            found.clear()
            # Best first: the node's own engine, then another on its machine, then any.
            fits: list[Callable[[int, int], bool]] = [
                lambda index, engine: engine == self._used.get(index),
                lambda index, engine: free[engine] == lost[index].name.split("/")[0] and not patient,
                lambda index, engine: not patient,
            ]
            for fit in fits:
                for index in sorted(lost.keys() - found.keys()):
                    if engines := [e for e in free if e not in found.values() and fit(index, e)]:
                        found[index] = engines[0]
            return len(found) == len(lost)

        if not wait_until(all_found, _PREFER_OWN + 1):
            say(f"waiting for an engine to take the place of {_listed(lost, found)}. The stop button ends the wait.")
            if not wait_until(all_found, _COME_BACK - _PREFER_OWN - 1):
                raise NbddpError(
                    f"{_listed(lost, found)} is still lost, and `{self._name}` has no free engine that answers. Start "
                    "one there and run `%ddp restart`, or leave the cluster with `%ddp stop`. Your variables are kept."
                )
        return found

    def release(self) -> None:
        """The engines are the user's, and stay."""
        self._used = {}


def _listed(lost: Mapping[int, Host], found: Mapping[int, int]) -> str:
    return ", ".join(str(host) for index, host in lost.items() if index not in found)
