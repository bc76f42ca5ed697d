"""The guard against several ranks writing one file. A rank lists what it wrote, and the kernel compares the lists.

Only a file that is written from its start counts, and only if the user's code named it or its folder: ranks may well
append to one file, and libraries look after their own caches and locks. Importing this does not import torch.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import inspect
import io
import json
import os
import pkgutil
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from nbddp import _host
from nbddp._compat.import_hooks import when_imported
from nbddp._compat.patching import around
from nbddp._objects.origins import is_library_file
from nbddp._training import world
from nbddp._training.guards import naming

_EVIDENCE = "@files"
_MOST_FILES, _MOST_NAMED = 5000, 3
#: Writers that do not go through Python's `open`, each with the place and the name of its path among the arguments.
_NATIVE_WRITERS = {
    "torch:save": (1, "f"),
    "safetensors.torch:save_file": (1, "filename"),
    "pyarrow.parquet:write_table": (1, "where"),
    "polars:DataFrame.write_csv": (1, "file"),
    "polars:DataFrame.write_parquet": (1, "file"),
    "cv2:imwrite": (0, "filename"),
}
#: On these, an inode's number means the same on every machine.
_NETWORKED = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs")

#: The files that this cell wrote: by absolute path, what the user called each.
_written: dict[str, str] = {}
_excused = 0


class _Open:
    """In place of `open`, and like it never a method. An audit hook would make every `id()` six times slower."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = self._original(file, mode, *args, **kwargs)
        if "w" in mode:
            _note(file)
        return opened

    def __reduce__(self) -> str:
        return "open"


def install() -> None:
    watched = _Open(open)
    for home in (builtins, io, sys.modules[open.__module__]):
        vars(home)["open"] = watched
    if sys.version_info < (3, 11):  # its pathlib holds on to the original
        around(Path, "open", lambda _, /, *args, **kwargs: watched(*args, **kwargs))
    for target, (place, keyword) in _NATIVE_WRITERS.items():
        when_imported(target.partition(":")[0], functools.partial(_watch, target, place, keyword))


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """Inside the block the ranks take turns, so whatever one writes it means to write."""
    global _excused
    _excused += 1
    try:
        yield
    finally:
        _excused -= 1


def end_cell() -> None:
    if _written:
        identities = functools.cache(_identity)
        files = {identities(os.path.dirname(path)) + os.path.basename(path): name for path, name in _written.items()}
        _written.clear()
        _host.current.compare(_EVIDENCE, json.dumps(files))


def notice(evidence: Mapping[str, Mapping[int, str]]) -> str:
    """In the kernel, from what the ranks offered for comparison. Empty if all is well."""
    ranks, files = _clashes(evidence)
    return files and (
        f"ranks {', '.join(map(str, ranks))} each wrote {files}, so the file has one rank's data at most, and may be "
        "torn. Combine the ranks' parts with nbddp.gather and write under `if rank == 0:`, use nbddp.save, or put "
        "`rank` in the name."
    )


def notice_of_calls(evidence: Mapping[str, Mapping[int, str]]) -> str:
    """The same for a map, with items in place of ranks."""
    items, files = _clashes(evidence)
    return files and (
        f"{len(items)} calls of the map each wrote {files}, so the file has one call's data at most, and a call that "
        "read it back may have got another's. Put the item in the file's name."
    )


def _clashes(evidence: Mapping[str, Mapping[int, str]]) -> tuple[list[int], str]:
    """Who wrote a file that another wrote too, and the names of those files."""
    writers: dict[str, list[int]] = defaultdict(list)
    names: dict[str, str] = {}
    for rank, files in sorted(evidence.get(_EVIDENCE, {}).items()):
        for file, name in json.loads(files).items():
            writers[file].append(rank)
            names.setdefault(file, name)
    shared = [file for file, ranks in writers.items() if len(ranks) > 1]
    listed = ", ".join(repr(names[file]) for file in shared[:_MOST_NAMED])
    more = f" and {len(shared) - _MOST_NAMED} more" if len(shared) > _MOST_NAMED else ""
    return sorted({rank for file in shared for rank in writers[file]}), listed + more


def _watch(target: str, place: int, keyword: str, module: Any) -> None:
    def write(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _note(args[place] if len(args) > place else kwargs.get(keyword))
        return result

    path, _, name = target.partition(":")[2].rpartition(".")
    owner = pkgutil.resolve_name(f"{module.__name__}:{path}")
    original = getattr(owner, name)
    around(owner, name, write)
    if inspect.isfunction(original) and not path:  # it is pickled by the name of its home
        setattr(importlib.import_module(original.__module__), name, getattr(owner, name))


def _note(file: Any) -> None:
    if _excused or len(_written) >= _MOST_FILES or not isinstance(file, str | os.PathLike):
        return
    name = os.fsdecode(file)
    is_active = naming.active("same_file", 1 if world.is_alone() else 2)  # the calls of a map share the disk too
    if is_active and not name.endswith(".lock") and _is_named_by_user(name) and os.path.isfile(name):
        _written.setdefault(os.path.realpath(name), name)


def _is_named_by_user(name: str) -> bool:
    """Whether the user's code opened it, or gave a library the start of its path: `np.save("a")` writes "a.npy"."""
    called: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        if not str(frame.f_globals.get("__name__")).startswith("nbddp."):
            called = frame
        frame = frame.f_back
    if frame is None or called is None:
        return frame is not None
    path = os.path.abspath(name)
    return any(path == start or path.startswith((f"{start}.", start + os.sep)) for start in _paths_given(called))


def _paths_given(frame: FrameType) -> Iterator[str]:
    named, listed, keyed, values = inspect.getargvalues(frame)
    given = {name: values.get(name) for name in named}
    with contextlib.suppress(TypeError, ValueError):  # the function may have bound these two to anything since
        given.update((str(index), value) for index, value in enumerate(values.get(listed or "", ())))
        given.update(values.get(keyed or "", {}))
    for name, value in given.items():
        if issubclass(type(value), str | PurePath) and value and "cache" not in name:
            yield os.path.abspath(value)


def _identity(folder: str) -> str:
    """The same text in every process that sees this very folder, and not one of the same name on another disk."""
    try:
        status = os.stat(folder)
    except OSError:  # the cell has removed it
        return f"{socket.gethostname()} {folder}/"
    disk = "" if status.st_dev in _networked_disks() else f"{socket.gethostname()} {status.st_dev}"
    return f"{disk} {status.st_ino}/"


@functools.cache
def _networked_disks() -> set[int]:
    """From the table of mounts, since asking a mount whose server is gone would block."""
    disks = set()
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for mount in mounts:
            if mount.partition(" - ")[2].startswith(_NETWORKED):
                disks.add(os.makedev(*map(int, mount.split()[2].split(":"))))
    return disks
