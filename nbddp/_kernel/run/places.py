"""Names a place in the user's code as the notebook does: by the number of its cell. Runs in the kernel."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from nbddp._protocol.messages import Frame

#: The number of the notebook cell that each source file stands for. The first mapping that has the file counts.
cell_numbers: list[Mapping[str, int]] = []
#: By the file name that the ranks have for a `%%ddp` cell: the one that the front end's debugger has.
as_typed: dict[str, str] = {}


def cell_of(file: str) -> int | None:
    return next((numbers[file] for numbers in cell_numbers if file in numbers), None)


def name_of(file: str) -> str:
    cell = cell_of(file)
    return os.path.basename(file) if cell is None else f"In[{cell}]"


def with_cell_names(text: str) -> str:
    return re.sub(r"/[^\s(]+?\.py\b|<ipython-input-[^>]+>", lambda f: name_of(f[0]) if cell_of(f[0]) else f[0], text)


def place_of(stack: Sequence[Frame]) -> str:
    """Such as "In[3]:7  loss.backward()"."""
    if not stack:
        return ""
    return f"{name_of(stack[-1].file)}:{stack[-1].line}  {stack[-1].code}"
