"""Process-group backends that a package registers when it is imported. Runs on ranks and in exported scripts."""

from __future__ import annotations

import importlib

_MODULES = {"smddp": "smdistributed.dataparallel.torch.torch_smddp"}


def load(name: str) -> None:
    """Import whatever registers the backend `name`, if it is installed. One that is installed but broken raises."""
    for backend, module in _MODULES.items():
        # "cpu:gloo,cuda:smddp" names a backend for each kind of device.
        if backend in (part.rpartition(":")[2].strip() for part in name.lower().split(",")):
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise
