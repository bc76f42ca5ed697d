"""Environment variables: how they travel as items, and which of them matter where. Runs in any process.

A rank's own variables never travel. Another machine gets only those that training needs and those that the user named.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

from nbddp._compat import environ
from nbddp._compat.import_hooks import is_fully_imported
from nbddp._objects import dispatch

#: The name of the environment's row in the setting table.
ROW = "env"
#: The value of a variable's item once it is gone. One that is there begins with "=", so that it can be empty.
REMOVED = b""

#: Each rank has its own, whatever the notebook says.
_OF_A_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME|MASTER_(ADDR|PORT)|CUDA_VISIBLE_DEVICES"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE)|OMP_NUM_THREADS|PYTHONHASHSEED"
)
#: Read once, and meaning the same on every machine.
_OF_TORCH = (
    r"(NCCL|GLOO|TORCH_NCCL|TORCH_FR|TORCHDYNAMO|TORCH_COMPILE)_\w+|PYTORCH_\w*ALLOC_CONF|CUDA_LAUNCH_BLOCKING"
    r"|TORCH_(LOGS|DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|SHOW_CPP_STACKTRACES)|CUBLAS_WORKSPACE_CONFIG|PYTHONHASHSEED"
)
#: torch, CUDA and the collectives read these once, so a change calls for new ranks.
_READ_ONCE = re.compile(
    rf"{_OF_TORCH}|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_(ORDER|MAX_CONNECTIONS)|(OMP|MKL|OPENBLAS)_NUM_THREADS"
    r"|TORCHINDUCTOR_(?!CACHE_DIR)\w+"  # that one is read at each use, and torch sets it itself
)
#: What training needs on another machine. Nothing that is a path, a choice of devices or a secret.
#: Frameworks' variables are here and not in their files, since a notebook that never imports torch may set them.
_FOR_TRAINING = re.compile(
    rf"{_OF_TORCH}|MPLBACKEND|FI_(PROVIDER|EFA_\w+)|TORCHINDUCTOR_(?!\w*DIR$)\w+"
    r"|TOKENIZERS_PARALLELISM|PL_(GLOBAL_SEED|SEED_WORKERS)"
)
#: These describe a machine, whoever set them.
_OF_A_MACHINE = re.compile(r"\w*PATH|LD_\w+|HOSTNAME|USER|DISPLAY|\w*_VISIBLE_DEVICES|NBDDP_\w+")

#: Modules that are slow to import, and known to start neither CUDA nor a thread, nor to read their rank, when
#: imported. The fork server imports those that the notebook has. Each `Framework` adds its own once the process has
#: torch. These have no file of their own, or matter before that: Transformers can be imported without torch.
PRELOADED = ["pandas", "scipy.stats", "sklearn", "datasets", "torchvision", "transformers", "peft"]


def load_frameworks() -> None:
    """Have their files add what they add, here and to the setting table. A rank has done that as it started."""
    if is_fully_imported("torch"):  # after a stop, another thread may still be at it, and this would wait for that
        dispatch.load_extensions()


def items(_: Any) -> Mapping[str, bytes]:
    return _as_items(environ.entries())


@functools.lru_cache(maxsize=1)
def _as_items(entries: tuple[tuple[bytes, bytes], ...]) -> Mapping[str, bytes]:
    """Names are escaped, since one that is not UTF-8 could not be sent as text."""
    decoded = {os.fsdecode(name): value for name, value in entries}
    return {f"{ROW}:{name!a}": b"=" + value for name, value in decoded.items() if not _OF_A_RANK.fullmatch(name)}


def variable_of(item: str) -> str | None:
    """The environment variable that an item stands for, if it stands for one."""
    row, _, quoted = item.partition(":")
    return quoted[1:-1].encode().decode("unicode_escape") if row == ROW else None


def set_items(_: Any, changes: Mapping[str, bytes]) -> None:
    for item, value in changes.items():
        name = os.fsencode(variable_of(item) or "")
        if value == REMOVED:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value[1:]


def read_at_start() -> dict[str, str]:
    return dict(_read_once(environ.entries()))


@functools.lru_cache(maxsize=1)
def _read_once(entries: tuple[tuple[bytes, bytes], ...]) -> Mapping[str, str]:
    decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in entries}
    return {name: value for name, value in decoded.items() if _READ_ONCE.fullmatch(name)}


def goes_to_other_machines(name: str, named: Collection[str]) -> bool:
    return name in named or _FOR_TRAINING.fullmatch(name) is not None


def for_other_machines(named: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if goes_to_other_machines(name, named)}


def holds_anywhere(name: str, item_value: bytes) -> bool:
    """Whether a variable that a cell set on another machine means the same on the notebook's."""
    return not _OF_A_MACHINE.fullmatch(name) and not item_value.startswith(b"=/")


def worth_preloading() -> list[str]:
    load_frameworks()
    return [name for name in PRELOADED if name in sys.modules]
