"""Keeps a fork server on every node, started in the environment that the notebook has now. Runs in the kernel.

Some variables are read only when torch is imported. A change to one of those replaces the fork servers; the ranks
that exist are left alone, and `outdated` tells whoever would replace them.
"""

from __future__ import annotations

import logging
import os
import random
import sys
from collections.abc import Iterable
from typing import NamedTuple

from nbddp._errors import NbddpError
from nbddp._kernel.pool.launchers import LocalLauncher
from nbddp._kernel.pool.nodes import Node, Nodes
from nbddp._kernel.settings import Settings
from nbddp._process_state import environment
from nbddp._protocol import messages as m

_log = logging.getLogger(__name__)


class StartError(NbddpError):
    pass


class _Conditions(NamedTuple):
    read_once: dict[str, str]
    fork: bool


class ForkServers:
    def __init__(self, nodes: Nodes, settings: Settings) -> None:
        self.nodes, self.settings = nodes, settings
        #: Equal on all ranks, so that they walk a set of strings in the same order.
        self._hash_seed = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(1, 2**32))}
        self._started_with: _Conditions | None = None
        self._preloaded: set[str] = set()

    def _wanted(self) -> _Conditions:
        method = self.settings.start_method
        variables = environment.read_at_start()
        if not isinstance(self.nodes.launcher, LocalLauncher):  # the rest describe the kernel's machine alone
            variables = {n: v for n, v in variables.items() if environment.goes_to_other_machines(n, self.settings.env)}
        return _Conditions(variables, method == "fork" or (method == "auto" and sys.platform == "linux"))

    @property
    def outdated(self) -> list[str]:
        """The variables that torch reads only once, and that the notebook has changed since."""
        before, now = self._started_with, self._wanted()
        if before is None or before == now:
            return []
        return sorted({name for name, _ in now.read_once.items() ^ before.read_once.items()}) or ["start_method"]

    def accept_environment(self) -> None:
        """The ranks changed the variables themselves, so they are as the user wants them there."""
        if self._started_with:
            self._started_with = self._started_with._replace(read_once=self._wanted().read_once)

    def warm_up(self) -> None:
        """Have a fork server on its way for today's environment. It does not wait."""
        before = list(self.nodes.all)
        if not self.nodes.healthy:
            self.nodes.connect()
        if self._started_with != self._wanted():
            self._configure(self.nodes.all)
        elif new := [node for node in self.nodes.all if node not in before]:
            self._configure(new)

    def configuration(self, local: bool) -> m.Configure:
        variables = dict(os.environ) if local else environment.for_other_machines(self.settings.env)
        return m.Configure(self._hash_seed | variables, self._wanted().fork, extend=not local)

    def _configure(self, nodes: Iterable[Node]) -> None:
        _log.debug("configuring the fork servers; changed: %s", self.outdated)
        self._started_with, self._preloaded = self._wanted(), set()
        for node in nodes:
            node.inventory = None
            node.link.send(self.configuration(node.local))

    def preload(self) -> None:
        wanted = environment.worth_preloading() if self.settings.preload else []
        if modules := [name for name in wanted if name not in self._preloaded]:
            _log.debug("preloading %s", modules)
            self._preloaded.update(modules)
            for node in self.nodes.all:
                node.link.send(m.Preload(modules, dict(os.environ) if node.local else {}))

    def inventories(self) -> dict[str, m.Inventory]:
        """Wait until every node's fork server is ready, and return what each found, by the node's name."""
        self.warm_up()
        nodes = self.nodes
        done = lambda: not nodes.healthy or all(node.inventory for node in nodes.all)  # noqa: E731
        nodes.wait(done, self.settings.start_timeout, "Importing torch for the ranks")
        for node in nodes.all:
            if not node.healthy:
                raise StartError(f"The pool could not start on {node.name}: {node.trouble or 'its supervisor ended.'}")
        return {node.name: node.inventory for node in nodes.all if node.inventory}
