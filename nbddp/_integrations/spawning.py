"""Other launchers, in code that is on a rank already. Its function runs on the pool's ranks, one call on each."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from nbddp._compat.features import Feature
from nbddp._compat.patching import around, for_this_cell
from nbddp._errors import NbddpError
from nbddp._integrations.framework import Framework, everywhere_on_import
from nbddp._objects.origins import is_importable
from nbddp._training import world
from nbddp._training.collectives.saving import barrier

_NOTEBOOK_LAUNCHER = Feature(
    "Running notebook_launcher's function on the ranks",
    "accelerate",
    "call the function itself in the %%ddp cell",
    needs=["accelerate.launchers:notebook_launcher"],
)


def _refusal(launcher: str, wanted: int, call: str) -> NbddpError:
    return NbddpError(
        f"{launcher} was asked for {wanted} processes, but this %%ddp cell is the launcher, and has "
        f"{_ranks_here()} already. Ask for that many, use `%%ddp -n {wanted}`, or call `{call}` yourself."
    )


def _ranks_here() -> int:
    return 1 if world.is_alone() else int(os.environ["LOCAL_WORLD_SIZE"])


def _start_processes(
    original: Callable[..., Any],
    fn: Any,
    args: Any = (),
    nprocs: int = 1,
    join: bool = True,
    *rest: Any,
    **options: Any,
) -> Any:
    if nprocs == _ranks_here() and join and (nprocs > 1 or not is_importable(fn, getattr(fn, "__qualname__", "?"))):
        fn(0 if world.is_alone() else world.local_rank(), *args)
        return barrier()
    method = options.get("start_method") or [*rest[1:2], "spawn"][0]
    if method != "fork" and getattr(fn, "__module__", None) == "__main__":  # a new interpreter could not find it
        raise _refusal("torch.multiprocessing.spawn" + " with join=False" * (not join), nprocs, "fn(rank, *args)")
    return original(fn, args, nprocs, join, *rest, **options)


def _notebook_launcher(
    original: Any,
    function: Any,
    args: Any = (),
    num_processes: Any = None,
    mixed_precision: str = "no",
    *_: Any,
    **__: Any,
) -> None:
    if num_processes not in (None, _ranks_here()):
        raise _refusal("notebook_launcher", num_processes, "function(*args)")
    variable = "ACCELERATE_MIXED_PRECISION"
    for_this_cell(variable)(os.environ.__setitem__, variable, mixed_precision.lower())
    function(*args)
    barrier()


def _install() -> None:
    package: Any = importlib.import_module("torch.multiprocessing")
    home = sys.modules[package.start_processes.__module__]
    around(home, "start_processes", _start_processes)
    package.start_processes = home.start_processes
    everywhere_on_import(_NOTEBOOK_LAUNCHER, _notebook_launcher)


FRAMEWORK = Framework(install=_install)
