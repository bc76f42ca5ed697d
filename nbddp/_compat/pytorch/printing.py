"""What `torch.set_printoptions` has set, which torch has no public way to read. Runs in any process."""

from __future__ import annotations

from typing import Any

from nbddp._compat.features import Feature

_OPTIONS = Feature(
    "Sharing torch's print options",
    "torch",
    "the ranks print tensors in the default way, whatever `torch.set_printoptions` has set in the notebook",
    needs=["torch._tensor_str:PRINT_OPTS.__dict__"],
)


def options(torch: Any) -> dict[str, Any]:
    return vars(torch._tensor_str.PRINT_OPTS) if _OPTIONS.holds else {}


def set_options(torch: Any, wanted: dict[str, Any]) -> None:
    options(torch).update(wanted)
