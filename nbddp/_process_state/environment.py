"""Which parts of the kernel's environment matter to the ranks, and when."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Collection

from nbddp._process_state import setting_table

#: torch, CUDA and the collectives read these once, so a change calls for new ranks.
_READ_ONCE = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS)|(HIP|ROCR)_VISIBLE_DEVICES"
    r"|(OMP|MKL|OPENBLAS)_NUM_THREADS|(NCCL|GLOO|TORCH_NCCL|TORCH_FR|TORCHDYNAMO|TORCH_COMPILE)_\w+|PYTORCH_\w*ALLOC_CONF"
    r"|TORCH_(LOGS|DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|SHOW_CPP_STACKTRACES)|CUBLAS_WORKSPACE_CONFIG|PYTHONHASHSEED"
    r"|TORCHINDUCTOR_(?!CACHE_DIR)\w+"  # that one is read at each use, and torch sets it itself
)
#: What training needs on another machine. Nothing that is a path, a choice of devices or a secret.
_FOR_TRAINING = re.compile(
    r"(NCCL|GLOO|TORCH_NCCL|TORCH_FR|TORCHDYNAMO|TORCH_COMPILE)_\w+|PYTORCH_\w*ALLOC_CONF|CUDA_LAUNCH_BLOCKING"
    r"|TORCH_(LOGS|DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|SHOW_CPP_STACKTRACES)|CUBLAS_WORKSPACE_CONFIG|PYTHONHASHSEED"
    r"|TOKENIZERS_PARALLELISM|MPLBACKEND|PL_(GLOBAL_SEED|SEED_WORKERS)|FI_(PROVIDER|EFA_\w+)"
    r"|TORCHINDUCTOR_(?!\w*DIR$)\w+"
)
#: These describe a machine, whoever set them.
_OF_A_MACHINE = re.compile(r"\w*PATH|LD_\w+|HOSTNAME|USER|DISPLAY|\w*_VISIBLE_DEVICES|NBDDP_\w+")
#: Slow to import, and known to start neither CUDA nor a thread, nor to read their rank, when imported.
_PRELOADED = (
    *("pandas", "scipy.stats", "sklearn", "datasets", "torchvision", "torchmetrics", "accelerate", "transformers"),
    *("transformers.modeling_utils", "transformers.trainer", "peft"),
)


def read_at_start() -> dict[str, str]:
    return {name: os.environ[name] for name in _read_once(setting_table.variable_names())}


@functools.lru_cache(maxsize=1)
def _read_once(names: tuple[bytes, ...]) -> list[str]:
    return [name for name in map(os.fsdecode, names) if _READ_ONCE.fullmatch(name)]


def goes_to_other_machines(name: str, named: Collection[str]) -> bool:
    return name in named or _FOR_TRAINING.fullmatch(name) is not None


def holds_anywhere(name: str, value: bytes) -> bool:
    """Whether a variable that a cell set on another machine means the same on the notebook's."""
    return not _OF_A_MACHINE.fullmatch(name) and not value.startswith(b"/")


def for_other_machines(named: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if goes_to_other_machines(name, named)}


def worth_preloading() -> list[str]:
    return [name for name in _PRELOADED if name in sys.modules]
