"""Names a place in the user's code as the notebook does: by the number of its cell. Runs in the kernel."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from nbddp._protocol.messages import Frame

#: The number of the notebook cell that each source file stands for. The first mapping that has the file counts.
cell_numbers: list[Mapping[str, int]] = []


def cell_of(file: str) -> int | None:
    return next((numbers[file] for numbers in cell_numbers if file in numbers), None)


def name_of(file: str) -> str:
    cell = cell_of(file)
    return os.path.basename(file) if cell is None else f"In[{cell}]"


def place_of(stack: Sequence[Frame]) -> str:
    """Such as "In[3]:7  loss.backward()"."""
    if not stack:
        return ""
    return f"{name_of(stack[-1].file)}:{stack[-1].line}  {stack[-1].code}"
