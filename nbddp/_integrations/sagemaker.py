"""SageMaker's process-group backend, which registers when it is imported. Runs on ranks and in exported scripts."""

from __future__ import annotations

import importlib

_MODULE = "smdistributed.dataparallel.torch.torch_smddp"


def load(backend: str) -> None:
    """Register smddp, if `backend` names it and it is installed. If it is installed but broken, this raises."""
    # "cpu:gloo,cuda:smddp" names a backend for each kind of device.
    if "smddp" in (part.rpartition(":")[2].strip() for part in backend.lower().split(",")):
        try:
            importlib.import_module(_MODULE)
        except ModuleNotFoundError as error:
            if not f"{_MODULE}.".startswith(f"{error.name}."):
                raise
