"""What torch does not tell of its backends, of `torch.distributed` or of operators. It never imports torch."""

from __future__ import annotations

import sys
from typing import Any

from nbddp._compat.features import Feature

REGISTERED = Feature(
    "Sending a registered backend to the ranks",
    "torch",
    "the ranks cannot use a backend that only the notebook has registered",
    needs=[
        f"torch.distributed:Backend.{name}"
        for name in ("_plugins", "_BackendPlugin.creator_fn", "_BackendPlugin.extended_api", "backend_capability")
    ],
)
_NNPACK = Feature(
    "Sharing whether NNPACK is on", "torch", "the ranks keep their own choice", needs=["torch._C:_get_nnpack_enabled"]
)


def nnpack_enabled(torch: Any) -> bool:
    return not _NNPACK.holds or bool(torch._C._get_nnpack_enabled())


def registration_of(backend: str) -> tuple[Any, ...] | None:
    """What followed the name in this process's call of `Backend.register_backend`, if it made one."""
    registry = getattr(sys.modules.get("torch.distributed"), "Backend", None)
    if registry is None or not REGISTERED.holds:
        return None
    plugin = registry._plugins.get(backend.upper())
    return plugin and (plugin.creator_fn, plugin.extended_api, registry.backend_capability.get(backend))
