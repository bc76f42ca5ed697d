"""Files that a tracker's call names, from a rank on another machine. They travel with the call, as bytes."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from nbddp._protocol.shipping import MODULES_FOLDER


def on_another_machine() -> bool:
    return MODULES_FOLDER in os.environ


class Carried:
    """A file or a folder, which is unpickled as the path of a copy with the same name."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        path = self._path
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        return _unpack, (path.name, {str(file.relative_to(path.parent)): file.read_bytes() for file in files})


def _unpack(name: str, files: dict[str, bytes]) -> str:
    folder = Path(tempfile.mkdtemp(dir=_copies()))
    for relative, content in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(content)
    return str(folder / name)


@functools.cache
def _copies() -> str:
    """They last as long as the kernel, since wandb reads a file some time after the call that names it."""
    folder = tempfile.mkdtemp(prefix="nbddp-tracked-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
