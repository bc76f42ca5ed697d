"""Finds an exported script's world in its environment, and leaves it there under torchrun's names. No torch."""

from __future__ import annotations

import io
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nbddp._errors import NbddpError

_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}
#: What tells a framework to look for other ranks. `RANK` alone does not, and it names the process in logs.
_OF_THE_WORLD = ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", *_MPI.values())


def settle(namespace: Mapping[str, Any]) -> None:
    if namespace.get("__name__") == "__mp_main__":
        raise NbddpError(
            "A worker process is importing this script, which would run it again. "
            "Let workers fork: remove the 'spawn' or 'forkserver' start method."
        )
    os.environ.update(world_in(os.environ))
    if int(os.environ["WORLD_SIZE"]) > 1:
        _agree_on_hashes(namespace)
    os.environ.setdefault("MPLBACKEND", "agg")  # `plt.show()` must not wait for a window to be closed
    if isinstance(sys.stdout, io.TextIOWrapper):  # torchrun turns buffering off, and ranks' half lines would mix
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    if "fork" in multiprocessing.get_all_start_methods() and multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")


def world_in(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would set, from its own, from Open MPI's or from SageMaker's list of hosts."""
    hosts = _hosts(env)
    if "RANK" in env and "WORLD_SIZE" in env:
        world = {name: env[name] for name in _MPI if name in env}
    elif _MPI["RANK"] in env:
        world = {name: env[theirs] for name, theirs in _MPI.items() if theirs in env}
    elif env.get("SM_CURRENT_HOST") in hosts:  # without a `distribution`, SageMaker starts one process on each host
        world = {"RANK": str(hosts.index(env["SM_CURRENT_HOST"])), "WORLD_SIZE": str(len(hosts))}
        world |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    else:
        world = {"RANK": "0", "WORLD_SIZE": "1"}
    if not all(map(str.isdecimal, world.values())) or int(world["RANK"]) >= int(world.get("WORLD_SIZE", 0)):
        raise NbddpError(f"The environment does not describe a rank: {world}. Start the script with torchrun.")
    per_node = world.setdefault("LOCAL_WORLD_SIZE", str(max(int(world["WORLD_SIZE"]) // max(len(hosts), 1), 1)))
    world.setdefault("LOCAL_RANK", str(int(world["RANK"]) % int(per_node)))
    if world["WORLD_SIZE"] != "1":
        address = env.get("MASTER_ADDR") or env.get("SM_MASTER_ADDR") or next(iter(hosts), "")
        if not address and per_node != world["WORLD_SIZE"]:
            raise NbddpError("The ranks are on several nodes, and MASTER_ADDR is not set. Set it to rank 0's host.")
        world["MASTER_ADDR"] = address or "127.0.0.1"
        world["MASTER_PORT"] = env.get("MASTER_PORT") or env.get("SM_MASTER_PORT") or "29500"
    return world


@contextmanager
def hidden() -> Iterator[None]:
    """As in a notebook's plain cell, nothing in the environment speaks of other ranks."""
    kept = {name: os.environ.pop(name) for name in _OF_THE_WORLD if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(kept)


def _hosts(env: Mapping[str, str]) -> list[str]:
    try:
        return [str(host) for host in json.loads(env.get("SM_HOSTS") or "[]")]
    except (ValueError, TypeError):
        raise NbddpError(f"SM_HOSTS should be a JSON list of hosts, not {env['SM_HOSTS']!r}.") from None


def _agree_on_hashes(namespace: Mapping[str, Any]) -> None:
    """Start again with a fixed hash seed, or `enumerate(set(words))` would give each rank its own vocabulary."""
    own_command = namespace is vars(sys.modules["__main__"]) and sys.argv[0] in sys.orig_argv[1:]
    if os.environ.get("PYTHONHASHSEED", "random") == "random" and own_command and os.name == "posix":
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "PYTHONHASHSEED": "0"})
