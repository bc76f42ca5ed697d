"""Packs the user's own modules for ranks on other machines. Runs in the kernel, and imports none of them.

The ranks get the files as they are on disk at each cell, so imports, edits and reloads do there just what they do on
the kernel's machine. Installed packages are never sent.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbddp._objects.origins import is_library_file
from nbddp._protocol import shipping
from nbddp._resources import in_words

_log = logging.getLogger(__name__)

_MOST_BYTES = 8 << 20
_MOST_ENTRIES = 3000
#: A package's small text files go with it. A folder without `__init__.py` may be anything, so only its code does.
_DATA = (".json", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".txt", ".csv", ".tsv", ".jinja", ".j2")
_MOST_DATA_EACH = 256 << 10
_MOST_DATA = 2 << 20
_COMPILED = (".so", ".pyd")


class _File(NamedTuple):
    path: str
    modified: int
    size: int


#: By path within the package.
_Listing = dict[str, _File]


class _Unfit(Exception):
    """Why a package is not sent."""


class _Packed(NamedTuple):
    listing: _Listing
    item: bytes
    imports: set[str]


class Shipper:
    def __init__(self) -> None:
        self._packed: dict[str, _Packed] = {}
        #: Names that need not be looked up again.
        self._libraries = {"", "__main__", "__mp_main__", "nbddp", "sitecustomize", "usercustomize"}

    def items(self, names: Iterable[str]) -> dict[str, bytes]:
        """The ambient items for these top-level modules, for those that they import, and for all sent before."""
        pending, seen = {*names, *self._packed}, set[str]()
        while pending := pending - seen - self._libraries:
            name = pending.pop()
            seen.add(name)
            if packed := self._pack(name):
                pending |= packed.imports
        return {shipping.MODULE + name: packed.item for name, packed in self._packed.items()}

    def _pack(self, name: str) -> _Packed | None:
        places = _places(name)
        if _is_installed(places) or name in sys.builtin_module_names:
            if name in sys.modules:  # until then, a module of the user's may yet come before it on the path
                self._libraries.add(name)
            places = []
        try:
            listing = _list(name, places)
        except _Unfit as reason:  # `why_absent` tells the user, if a rank misses it
            _log.debug("%s is not shipped, because %s", name, reason)
            listing = {}
        if not listing and name not in self._packed:
            return None
        if name not in self._packed or self._packed[name].listing != listing:
            _log.debug("packing %s: %d files", name, len(listing))
            files: shipping.Files = {}
            for inner, (path, modified, _) in listing.items():
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    files[inner] = modified, file.read()
            imports = {found for inner, (_, data) in files.items() if inner.endswith(".py") for found in _imports(data)}
            self._packed[name] = _Packed(listing, shipping.encode_files(files), imports)
        return self._packed[name]


def folders() -> dict[str, bytes]:
    """The items for the notebook's directory and its own part of `sys.path`, which a node uses if it has them too."""
    own_path = [entry for entry in map(str, sys.path) if not _is_installed([entry])]
    items = {shipping.SEARCH_PATH: json.dumps(own_path).encode()}
    with contextlib.suppress(OSError):  # the directory has been deleted
        items[shipping.FOLDER] = json.dumps(os.getcwd()).encode()
    return items


def why_absent(name: str) -> str:
    """The end of a sentence about a module that a node lacks. Empty if the notebook lacks it too."""
    if not (places := _places(name)):
        return ""
    if _is_installed(places):
        return "is an installed package on the notebook's machine. Those are not sent: install it on every node."
    try:
        _list(name, places)
    except _Unfit as reason:
        return f"is not sent, because {reason}. Install it on every node."
    if name in sys.modules:
        return ""
    return f"was not sent, because nothing showed that the cell needs it. Run `import {name}` in a plain cell first."


def _places(name: str) -> list[str]:
    """A module's file, or a package's folders."""
    if (module := sys.modules.get(name)) is not None:
        own = getattr(module, "__dict__", {})  # a lazy module would run code for a missing attribute
        folders, file = own.get("__path__"), own.get("__file__")
    else:
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return []
        if spec is None:
            return []
        folders, file = spec.submodule_search_locations, spec.origin if spec.has_location else None
    return [place for place in (list(folders or ()) or [file]) if isinstance(place, str)]


def _is_installed(places: list[str]) -> bool:
    return any(is_library_file(os.path.join(place, "")) for place in places)


def _list(name: str, places: list[str]) -> _Listing:
    code: _Listing = {}
    data: _Listing = {}
    for place in places:
        is_package = os.path.exists(os.path.join(place, "__init__.py"))
        if not os.path.exists(place) and ".zip" in place:
            raise _Unfit("it is inside an archive")
        for inner, path in _walk(name, place, is_package):
            if path.endswith(_COMPILED):
                raise _Unfit("it has compiled code")
            is_code = inner.endswith(".py")
            if is_code or (is_package and inner.endswith(_DATA)):
                with contextlib.suppress(OSError):
                    stat = os.stat(path)
                    (code if is_code else data).setdefault(inner, _File(path, stat.st_mtime_ns, stat.st_size))
    if sum(file.size for file in code.values()) > _MOST_BYTES:
        raise _Unfit(f"it has more than {in_words(_MOST_BYTES)} of code")
    room = _MOST_DATA
    for inner, file in sorted(data.items(), key=lambda item: item[1].size):
        if file.size <= min(room, _MOST_DATA_EACH):
            code[inner] = file
            room -= file.size
    return code


def _walk(name: str, place: str, is_package: bool) -> Iterator[tuple[str, str]]:
    """The files that an import could reach. A subfolder with a data set in it is left at its first thousands."""
    if not os.path.isdir(place):
        yield f"{name}.py", place
        return
    folders, left = [(name, place, is_package)], _MOST_ENTRIES
    for inner, folder, whole in folders:  # it grows as they are found; one with `__init__.py` is walked whole
        if not whole and left <= 0:
            continue
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                left -= 1
                if not whole and left <= 0 and folder != place:
                    break
                if not entry.is_dir():
                    if not entry.name.startswith("."):
                        yield f"{inner}/{entry.name}", entry.path
                elif entry.name.isidentifier() and entry.name != "__pycache__":
                    has_init = os.path.exists(os.path.join(entry.path, "__init__.py"))
                    folders.append((f"{inner}/{entry.name}", entry.path, has_init))


def _imports(source: bytes) -> Iterator[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the rank that imports it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
