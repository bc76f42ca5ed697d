"""Finds an exported script's world in its environment, and leaves it there under torchrun's names. No torch."""

from __future__ import annotations

import io
import json
import multiprocessing
import os
import re
import sys
import zlib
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
_OF_THE_WORLD = ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_NTASKS", *_MPI.values())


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
    """The variables that torchrun would set, from its own, Open MPI's, Slurm's or SageMaker's list of hosts."""
    hosts = _hosts(env)
    if "RANK" in env and "WORLD_SIZE" in env:
        world = {name: env[name] for name in _MPI if name in env}
    elif _MPI["RANK"] in env:
        world = {name: env[theirs] for name, theirs in _MPI.items() if theirs in env}
    elif _is_under_srun(env):
        world = _of_slurm(env)
        env = {name: world.pop(name) for name in ("MASTER_ADDR", "MASTER_PORT")} | dict(env)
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


def _is_under_srun(env: Mapping[str, str]) -> bool:
    """sbatch's own script and the prompt of `srun --pty` have a number of tasks too, but run alone."""
    in_a_step = any(name.startswith("SLURM_STEP") for name in env) or env.get("SLURM_PROCID", "0") != "0"
    return in_a_step and "SLURM_PTY_PORT" not in env


def _of_slurm(env: Mapping[str, str]) -> dict[str, str]:
    size = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1")
    # Such as "4(x2),3", and "gpu[08-10,12],big".
    spans = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", size))
    per_node = [count for count, nodes in spans for _ in range(int(nodes or 1))]
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env.get("SLURM_STEP_NODELIST", ""))
    job_and_step = env.get("SLURM_JOB_ID", "") + "." + env.get("SLURM_STEP_ID", "")
    return {
        "RANK": env.get("SLURM_PROCID", "0"),
        "WORLD_SIZE": size,
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "LOCAL_WORLD_SIZE": per_node[int(env.get("SLURM_NODEID", 0)) % len(per_node)],
        "MASTER_ADDR": hosts.partition(",")[0] if len(per_node) > 1 else "",
        "MASTER_PORT": str(20000 + zlib.crc32(job_and_step.encode()) % 10000),  # jobs may share a node
    }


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
