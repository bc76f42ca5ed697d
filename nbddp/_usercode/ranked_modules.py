"""Keeps a rank that a user's module read as it was imported, as in `RANK = int(os.environ["RANK"])`, to its own world.

Runs on a rank. In a map every rank is rank 0 of one, so an import from before is wrong there, and one from there is
wrong afterwards. Other modules may have copied the value, so all the user's modules are imported again together.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from nbddp._usercode.module_variables import reads_its_rank
from nbddp._usercode.tracking import OwnModules


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """It does nothing unless there is such a module."""
    before = _own_modules()
    if was_ranked := any(map(reads_its_rank, before)):
        for name in before:
            del sys.modules[name]
    try:
        yield
    finally:
        after = _own_modules()
        if was_ranked or any(map(reads_its_rank, after)):
            for name in after:
                del sys.modules[name]
            sys.modules.update(before)


def _own_modules() -> dict[str, ModuleType]:
    return {name: sys.modules[name] for name in OwnModules().new()}
