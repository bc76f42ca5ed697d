"""Explains a plain cell's error, where it comes of a difference between the notebook and the ranks."""

from __future__ import annotations

import re

from nbddp._errors import RankError
from nbddp._kernel.variables import Variables
from nbddp._objects.table import PROVIDED

_MIXED_DEVICES = re.compile(r"on the same device|different from other tensors|torch\.cuda\.\w+Tensor|CUDA\w+Type")


def explanation(error: BaseException | None, variables: Variables) -> str:
    if isinstance(error, NameError) and error.name in PROVIDED:
        return (
            f"`{error.name}` is each rank's own, and exists only in %%ddp cells, even if one assigned it. Add "
            f"%%ddp to this cell, or use nbddp.{error.name}(), which works everywhere."
        )
    mixed = isinstance(error, RuntimeError) and not isinstance(error, RankError) and _MIXED_DEVICES.search(str(error))
    if mixed and (models := variables.only_on_ranks_gpus()):
        return (
            f"the notebook's `{models[0]}` is on the CPU: a %%ddp cell moves only the ranks' copies. Call "
            f"{models[0]}.to(device) in a plain cell too, or leave this cell's inputs on the CPU."
        )
    return ""
