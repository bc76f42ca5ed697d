"""Tells, on a rank, where a training step has got to: `backward`, or an optimizer's update.

Signal handlers call `is_updating`, so it only looks at frames. It changes nothing, takes no lock and asks no `Feature`.
"""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from nbddp._compat.features import Feature

_FOLDER = os.path.dirname(torch.optim.__file__)


def _step_is_wrapped() -> bool:
    code = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
    takes_all = {"args", "kwargs"} <= {*code.co_varnames, *code.co_cellvars}
    return code.co_name == "wrapper" and code.co_filename.startswith(_FOLDER) and takes_all


WHOLE_UPDATES = Feature(
    "Stopping between optimizer steps",
    "torch",
    "a stop may land inside a step, and leave some of the parameters a step ahead",
    probe=_step_is_wrapped,
)
BACKWARD_HOOK = Feature(
    "Watching backward",
    "torch",
    "`--compare` sees neither losses nor samples",
    needs=["torch:Tensor.backward"],
)


def is_optimizer_code(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_FOLDER)


def is_updating(frame: FrameType | None) -> bool:
    """Raising here would leave half of the parameters a step ahead. That is not so in a step's closure."""
    for caller, _ in traceback.walk_stack(frame) if frame else ():
        if caller.f_code.co_name == "wrapper" and is_optimizer_code(caller):
            given = (*caller.f_locals.get("args", ())[1:], *caller.f_locals.get("kwargs", {}).values())
            in_closure = torch.is_grad_enabled() and any(map(callable, given))
            return not in_closure
    return False


def before_backward(hook: Callable[[torch.Tensor], None]) -> contextlib.ExitStack:
    def backward(original: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        hook(loss)
        return original(loss, *args, **kwargs)

    return BACKWARD_HOOK.patched({"torch:Tensor.backward": backward})
