"""Starts a supervisor on each of a cluster's hosts, and connects to it over TLS. Runs in the kernel.

The cluster is used only to start and end supervisors. Cells, data and output never pass through it.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future

import msgspec

from nbddp._errors import NbddpError
from nbddp._kernel.pool.clusters import compatibility
from nbddp._kernel.pool.clusters.hosts import Cluster, Host, ask, survey_here, wait_until
from nbddp._kernel.pool.launchers import Connection
from nbddp._objects.buffers.mappings import new_file
from nbddp._protocol import messages as m
from nbddp._protocol import tls
from nbddp._protocol.network import NetworkChannel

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
        self._addresses: dict[int, str] = {}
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
                connection.channel.send(config)
        for index, connection in self._rehearsed.items():
            try:
                answer = self._channels[index].receive_within(seconds)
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
        here = msgspec.convert(survey_here(), compatibility.Survey)
        compatibility.check_software(here, {str(hosts[index]): survey for index, survey in surveys.items()})
        self._hosts.update(hosts)
        self._surveys.update(surveys)
        try:
            self._connect(hosts, all(survey.network == here.network for survey in self._surveys.values()))
        except BaseException:
            self._end(hosts)
            raise
        return {
            i: Connection(host.name, self._channels[i], self._addresses[i], False, self._interface)
            for i, host in hosts.items()
        }

    def _connect(self, hosts: Mapping[int, Host], all_here: bool) -> None:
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
        for index, host in hosts.items():
            try:
                pair = tls.dial(identity.context(listening[index]["certificate"], server=False), *places[index])
            except OSError as error:
                raise _unreachable(host, places[index], "the notebook's machine", error) from None
            self._channels[index] = NetworkChannel(*pair, new_file, in_kernel=True)
            self._addresses[index] = places[index][0]
        for source, reasons in faults.items():
            for index, reason in zip(places, reasons, strict=True):
                if reason:
                    raise _unreachable(hosts[index], places[index], hosts[source], reason)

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
            with contextlib.suppress(Exception):  # the cluster may be gone already
                ending = host.call("end", pool=self._pool)
                awaited += [] if channel and channel.cut_off else [ending]
        wait_until(lambda: all(ending.done() for ending in awaited), _END)


def _unreachable(host: Host, place: tuple[str, int], source: object, reason: object) -> NbddpError:
    return NbddpError(
        f"{host} cannot be reached at {place[0]}:{place[1]} from {source}: {reason}. The kernel and the nodes must be "
        "able to open TCP connections to every node. If another network allows that, name it with --interface."
    )
