"""Starts a supervisor on each of a cluster's hosts, and connects to it over TLS. Runs in the kernel.

The cluster is used only to start and end supervisors. Cells, data and output never pass through it.
"""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future

import msgspec

from nbddp import _debug_log
from nbddp._errors import NbddpError
from nbddp._kernel.pool.clusters import compatibility
from nbddp._kernel.pool.clusters.hosts import Cluster, Host, ask, survey_here, wait_until
from nbddp._kernel.pool.launchers import Connection
from nbddp._objects.buffers.mappings import new_file
from nbddp._protocol import log_forwarding, tls
from nbddp._protocol import messages as m
from nbddp._protocol.network import NetworkChannel

_log = logging.getLogger(__name__)

_ANSWER = 30
_LAUNCH = 75
_END = 5


class ClusterLauncher:
    def __init__(self, cluster: Cluster, interface: str = "") -> None:
        self.cluster, self._interface = cluster, interface
        self._pool = uuid.uuid4().hex
        self._hosts: dict[int, Host] = {}
        self._surveys: dict[int, compatibility.Survey] = {}
        self._channels: dict[int, NetworkChannel] = {}
        self._rehearsed: dict[int, Connection] = {}

    @property
    def surveys(self) -> dict[str, compatibility.Survey]:
        return {str(host): self._surveys[index] for index, host in self._hosts.items()}

    def rehearse(self, say: Callable[[str], None], config: m.Configure, seconds: float) -> dict[str, m.Inventory]:
        """Do all that can fail short of starting ranks. The next `start` takes over these very supervisors."""
        self._rehearsed = self.start(say)
        inventories = {}
        for connection in self._rehearsed.values():
            with contextlib.suppress(OSError):  # the wait below reports the loss
                connection.channel.send(m.DebugLog(_debug_log.is_on()))
                connection.channel.send(config)
        for index, connection in self._rehearsed.items():
            try:
                while isinstance(answer := self._channels[index].receive_within(seconds), m.DebugRecord):
                    log_forwarding.log_here(answer, connection.name)
            except (OSError, EOFError):
                answer = m.Trouble(f"its supervisor ended, or torch took more than {seconds:g} s to import.")
            if not isinstance(answer, m.Inventory):
                raise NbddpError(f"The pool could not start on {self._hosts[index]}: {getattr(answer, 'text', '')}")
            inventories[connection.name] = answer
        return inventories

    def start(self, say: Callable[[str], None], kept: Collection[int] = ()) -> dict[int, Connection]:
        if self._rehearsed:
            connections, self._rehearsed = self._rehearsed, {}
            return connections
        hosts = self.cluster.find(say, {index: host for index, host in self._hosts.items() if index not in kept})
        answers = ask(hosts, lambda index: hosts[index].call("survey"), _ANSWER)
        surveys = {index: msgspec.convert(answer, compatibility.Survey) for index, answer in answers.items()}
        for index, name in compatibility.names(surveys, [self._hosts[index].name for index in kept]).items():
            hosts[index].name = name
            _log.debug("%s has Python %s and %s", hosts[index], surveys[index].python, surveys[index].packages)
        here = msgspec.convert(survey_here(), compatibility.Survey)
        compatibility.check_software(here, {str(hosts[index]): survey for index, survey in surveys.items()})
        self._hosts.update(hosts)
        self._surveys.update(surveys)
        try:
            return self._connect(hosts, all(survey.network == here.network for survey in self._surveys.values()))
        except BaseException:
            self._end(hosts)
            raise

    def _connect(self, hosts: Mapping[int, Host], all_here: bool) -> dict[int, Connection]:
        """If all hosts are the kernel's own machine, their supervisors listen only on loopback."""
        identity = tls.Identity()
        known = {i: "127.0.0.1" if all_here else h.address or self._surveys[i].address for i, h in self._hosts.items()}
        toward = next(filter(None, known.values()), "")
        order = {"certificate": identity.certificate, "interface": self._interface, "toward": toward}

        def launch(index: int) -> Future[str]:
            host = hosts[index]
            return host.call("launch", pool=self._pool, order=order | {"address": known[index]}, env=host.env)

        listening = ask(hosts, launch, _LAUNCH)
        for index, answer in listening.items():
            if "error" in answer:
                raise NbddpError(f"nbddp could not start on {hosts[index]}: {answer['error']}.")
        places = {index: (answer["address"], answer["port"]) for index, answer in listening.items()}
        faults = ask(hosts, lambda index: hosts[index].call("unreachable", places=list(places.values())), _ANSWER)
        connections = {}
        for index, host in hosts.items():
            try:
                pair = tls.dial(identity.context(listening[index]["certificate"], server=False), *places[index])
            except OSError as error:
                raise _unreachable(host, places[index], "the notebook's machine", error) from None
            self._channels[index] = NetworkChannel(*pair, new_file, in_kernel=True)
            connections[index] = Connection(host.name, self._channels[index], places[index][0], False, self._interface)
            connections[index].certificate = listening[index]["certificate"]
            _log.debug("connected to %s at %s:%d", host, *places[index])
        for source, reasons in faults.items():
            for index, reason in zip(places, reasons, strict=True):
                if reason:
                    raise _unreachable(hosts[index], places[index], hosts[source], reason)
        return connections

    def stop(self) -> None:
        try:
            self._end(self._hosts)
        finally:
            self._hosts, self._surveys, self._rehearsed = {}, {}, {}
            self.cluster.release()

    def _end(self, hosts: Mapping[int, Host]) -> None:
        """A supervisor that this does not reach ends by itself, for want of its kernel."""
        awaited: list[Future[str]] = []
        for index, host in hosts.items():
            if channel := self._channels.pop(index, None):
                channel.close()
            try:
                ending = host.call("end", pool=self._pool)
            except Exception:  # the cluster may be gone already
                _log.debug("%s could not be told to end its supervisor", host, exc_info=True)
                continue
            if not (channel and channel.cut_off):
                awaited.append(ending)
        wait_until(lambda: all(ending.done() for ending in awaited), _END)


def _unreachable(host: Host, place: tuple[str, int], source: object, reason: object) -> NbddpError:
    return NbddpError(
        f"{host} cannot be reached at {place[0]}:{place[1]} from {source}: {reason}. The kernel and the nodes must be "
        "able to open TCP connections to every node. If another network allows that, name it with --interface."
    )
