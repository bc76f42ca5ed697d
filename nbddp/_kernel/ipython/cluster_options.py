"""The options of `%ddp start` that choose a cluster. Runs in the kernel.

ipyparallel, Ray and cryptography are optional, so the modules that need them are imported only when asked for.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
from typing import TYPE_CHECKING

from nbddp._errors import NbddpError
from nbddp._kernel.pool import layout
from nbddp._kernel.pool.launchers import Launcher
from nbddp._options import PoolOptions

if TYPE_CHECKING:
    from nbddp._kernel.pool.clusters.hosts import Cluster
    from nbddp._kernel.session import Session

_MOST_NODES = 1024


def add_options(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--ipyparallel", metavar="CLIENT", help="the name of a Client, with one engine for each node")
    which.add_argument("--ray", action="store_true", help="the cluster that ray.init() joined")
    parser.add_argument("--nodes", type=_checked_nodes, metavar="N", help="how many nodes; default: all")
    parser.add_argument("--interface", metavar="NAME", help="the nodes' network interface, such as ib0")


def _checked_nodes(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_NODES:
        raise NbddpError(f"--nodes takes a whole number from 1 to {_MOST_NODES}, not {text!r}.")
    return int(text)


def launcher_from(given: argparse.Namespace, session: Session) -> Launcher | None:
    """The launcher that the options name, with its nodes checked. A refusal leaves the running pool as it was."""
    if given.ipyparallel is None and not given.ray:
        if given.nodes is not None or given.interface is not None:
            raise NbddpError("--nodes and --interface go with --ray or --ipyparallel CLIENT. -n sets ranks per node.")
        return None
    extra = "ray" if given.ray else "ipyparallel"
    if missing := [name for name in (extra, "cryptography") if importlib.util.find_spec(name) is None]:
        raise NbddpError(
            f"--{extra} needs {' and '.join(missing)}, which come with the extra nbddp[{extra}]. Here and on each "
            f"node: pip install {' '.join(missing)}"
        )
    from nbddp._kernel.pool.clusters import compatibility
    from nbddp._kernel.pool.clusters.cluster_launcher import ClusterLauncher

    wanted, settings = _with_defaults(given, session), session.settings
    layout.gpus_named(wanted)
    launcher = ClusterLauncher(_cluster(given, wanted, session), given.interface or "")
    with session.working():
        running = session.nodes.launcher
        if given.ray and isinstance(running, ClusterLauncher) and type(running.cluster) is type(launcher.cluster):
            session.stop()  # it may hold the very GPUs that are asked for
        try:
            with session.nodes.button.armed():
                nodes = launcher.rehearse(session.say, session.pool.configuration(local=False), settings.start_timeout)
            if layout.resolve(wanted, None, nodes).backend == "nccl":
                compatibility.check_own_gpus(launcher.surveys)
            session.stop()
            session.nodes.button.check()
        except BaseException:
            launcher.stop()
            raise
    return launcher


def _with_defaults(given: argparse.Namespace, session: Session) -> PoolOptions:
    settings, backend = session.settings, given.backend or session.settings.backend
    if given.nprocs is None and given.devices is None:
        return PoolOptions(settings.nprocs, settings.devices, backend)
    return PoolOptions(given.nprocs, given.devices or ("cpu" if settings.devices == "cpu" else None), backend)


def _cluster(given: argparse.Namespace, wanted: PoolOptions, session: Session) -> Cluster:
    if given.ray:
        from nbddp._kernel.pool.clusters.ray_actors import Actors

        return Actors(given.nodes, wanted)
    from nbddp._kernel.pool.clusters.ipyparallel_engines import Engines

    variables = session.namespace.variables
    name, *attributes = given.ipyparallel.split(".")
    if name not in variables:
        raise NbddpError(f"--ipyparallel takes the name of a variable that holds a Client, and there is no `{name}`.")

    def look_up() -> object:
        return functools.reduce(lambda owner, part: getattr(owner, part, None), attributes, variables.get(name))

    return Engines(given.ipyparallel, look_up, given.nodes)
