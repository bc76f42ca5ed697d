"""A Ray cluster as hosts: one placement group, with a bundle and an actor on each node. Runs in the kernel.

The actors only start supervisors, as subprocesses: Ray's workers must not be forked.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nbddp._errors import NbddpError
from nbddp._kernel.pool.clusters.hosts import Host, wait_until
from nbddp._kernel.pool.layout import gpus_named
from nbddp._options import PoolOptions

_log = logging.getLogger(__name__)

_SAY_AFTER = 2
_ACTOR_START = 120
#: Ray itself takes up to a minute to give up on a node, and places nothing in its stead until then.
_COME_BACK = 75


class Actors:
    def __init__(self, nodes: int | None, wanted: PoolOptions) -> None:
        self._job = _job()
        offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = gpus_named(wanted)
        with_gpus = sorted((offer for offer in offers if offer.get("GPU", 0) >= 1), key=lambda offer: -offer["GPU"])
        with_cpus = sorted((offer for offer in offers if offer.get("CPU", 0) >= 1), key=lambda offer: -offer["CPU"])
        usable = with_gpus if with_gpus and gpus != 0 else with_cpus
        self._nodes = nodes or max(len(usable), 1)
        usable = usable[: self._nodes]
        if gpus is None:
            gpus = (wanted.nprocs or int(usable[-1]["GPU"])) if with_gpus else 0
        # A CPU for each rank, as far as the nodes have them: ranks can share a core, and so need not wait for one.
        cpus = min([wanted.nprocs or gpus or 2, *(int(offer.get("CPU", 0)) for offer in usable)])
        self._bundle: dict[str, float] = {name: count for name, count in (("CPU", cpus), ("GPU", gpus)) if count}
        self._group: Any = None
        self._actors: dict[int, Any] = {}

    def find(self, say: Callable[[str], None], lost: Mapping[int, Host]) -> dict[int, Host]:
        if (job := _job()) != self._job:  # after `ray.shutdown()`, all that was reserved is gone
            self._job, self._group, self._actors = job, None, {}
        if self._group is None:
            _log.debug("asking Ray for %s", self._request())
            self._group = ray.util.placement_group([self._bundle] * self._nodes, strategy="STRICT_SPREAD")
            placed = self._group.ready().future()
            if not wait_until(placed.done, _SAY_AFTER):
                say(f"waiting for Ray to place {self._request()}. {_offers()} The stop button ends the wait.")
                wait_until(placed.done, math.inf)
            if error := placed.exception():
                raise NbddpError(f"Ray could not place {self._request()}: {error}")
        indices = list(lost or range(self._nodes))
        addresses = {index: self._start_actor(index).address.remote().future() for index in indices}

        def missing() -> str:
            for index in lost:  # Ray sends actors to a dead node until it has noticed the death
                if addresses[index].done() and isinstance(addresses[index].exception(), RayActorError):
                    addresses[index] = self._start_actor(index).address.remote().future()
            return ", ".join(str(lost.get(i, f"node {i}")) for i, address in addresses.items() if not address.done())

        if lost and not wait_until(lambda: not missing(), _SAY_AFTER * 4):
            say(f"waiting for Ray to replace {missing()}. {_offers()} The stop button ends the wait.")
        if not wait_until(lambda: not missing(), _COME_BACK if lost else _ACTOR_START):
            raise NbddpError(
                f"Ray has started nothing on {missing()}. {_offers()} Run `%ddp restart` when the node is back, or "
                "leave the cluster with `%ddp stop`. Your variables are kept."
            )
        hosts = {}
        for index, address in addresses.items():
            if error := address.exception():
                raise NbddpError(f"Ray could not start an actor on {lost.get(index, f'node {index}')}: {error}")
            hosts[index] = self._host(self._actors[index], address.result())
        return hosts

    def _request(self) -> str:
        return f"{self._nodes} separate node{'s' * (self._nodes > 1)} with {_in_words(self._bundle)} free on each"

    def _start_actor(self, index: int) -> Any:
        class NbddpNode:  # local, so that it is sent by value and runs where nbddp is missing
            def address(self) -> str:
                return str(ray.util.get_node_ip_address())

            def evaluate(self, expression: str, scope: dict[str, str]) -> Any:
                return eval(expression, scope)

        if index in self._actors:
            ray.kill(self._actors.pop(index))
        actor: Any = ray.remote(NbddpNode)
        self._actors[index] = actor.options(
            num_cpus=self._bundle.get("CPU", 0),
            num_gpus=self._bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=index),
        ).remote()
        return self._actors[index]

    def _host(self, actor: Any, address: str) -> Host:
        # Ray sets the actor's thread count, which is not each rank's; and GPUs that were not reserved are not ours.
        env: dict[str, str | None] = {"OMP_NUM_THREADS": None}
        env.update({} if "GPU" in self._bundle else {"CUDA_VISIBLE_DEVICES": ""})

        def evaluate(expression: str, scope: dict[str, str]) -> Any:
            _job()
            return actor.evaluate.remote(expression, scope).future()

        return Host(f"Ray node {address}", evaluate, address, env)

    def release(self) -> None:
        group, self._group, self._actors = self._group, None, {}
        try:
            if group is not None and _job() == self._job:
                ray.util.remove_placement_group(group)
        except Exception:  # the cluster may be gone already
            _log.debug("the placement group could not be released", exc_info=True)


def _job() -> tuple[str, str]:
    """Which connection to Ray this is. Without one, any other call would start a new cluster just to be asked."""
    if not ray.is_initialized():
        raise NbddpError('This notebook has not joined a Ray cluster. Run ray.init(address="auto") first.')
    context = ray.get_runtime_context()
    return context.gcs_address, context.get_job_id()


def _in_words(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in ("CPU", "GPU"))


def _offers() -> str:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    each = (
        f"{n['NodeManagerHostname']} ({n['NodeManagerAddress']}) with {_in_words(n['Resources'])}" for n in nodes[:8]
    )
    listed = "; ".join(each) + ("; ..." if len(nodes) > 8 else "")
    free = _in_words(ray.available_resources())
    return f"The cluster has {len(nodes)} node{'s' * (len(nodes) != 1)}: {listed}. In all, {free} are free."
