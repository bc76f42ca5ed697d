"""The user's own modules, on a machine that does not share the notebook's files. Runs on a rank.

They are written to a folder that the node's ranks share and that comes first on the path, so a node's own, perhaps
older, copy never stands in for them. Each file keeps its time of modification, which is what reloading goes by.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from nbddp._protocol import shipping

_log = logging.getLogger(__name__)


def install(items: Mapping[str, bytes]) -> None:
    folder = os.environ.get(shipping.MODULES_FOLDER)
    if not folder:  # this is the notebook's machine
        return
    changed = [name for name in items if name.startswith(shipping.MODULE)]
    os.makedirs(folder, exist_ok=True)
    for name in changed:
        _log.debug("installing %s", name)
        _mirror(Path(folder), name.removeprefix(shipping.MODULE), shipping.decode_files(items[name]))
    if shipping.FOLDER in items:
        with contextlib.suppress(OSError):  # without a shared file system, the rank stays where its node started it
            os.chdir(json.loads(items[shipping.FOLDER]))
    if shipping.SEARCH_PATH in items:
        sys.path.extend(entry for entry in json.loads(items[shipping.SEARCH_PATH]) if entry not in sys.path)
    if sys.path[:1] != [folder]:
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    if changed or shipping.FOLDER in items:
        importlib.invalidate_caches()


def _mirror(folder: Path, name: str, files: shipping.Files) -> None:
    """Every rank of the node does this at once, with the same files, so each step is atomic and can be repeated."""
    for path in (folder / f"{name}.py", *(folder / name).rglob("*.py")):
        if path.relative_to(folder).as_posix() not in files:
            path.unlink(missing_ok=True)
    for inner, (modified, data) in files.items():
        path = folder / inner
        with contextlib.suppress(OSError):
            if path.read_bytes() == data:
                os.utime(path, ns=(modified, modified))
                continue
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = folder / f".draft-{os.getpid()}"
        draft.write_bytes(data)
        os.utime(draft, ns=(modified, modified))
        # Bytecode is checked only by size and whole seconds, which a quick edit leaves as they were.
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        draft.replace(path)
