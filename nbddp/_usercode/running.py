"""`%run`: runs a script as a launcher would, but in a given namespace. Runs on ranks and in exported scripts.

So what the script defines is the notebook's afterwards, and its functions read the notebook's variables.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from nbddp._errors import NbddpError

_USAGE = "Use `%run [-i] script.py [arguments]` or `%run -m module [arguments]`."


def run(line: str, namespace: dict[str, Any]) -> None:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise NbddpError(f"`%run {line}` cannot be read: {error}.") from None
    words = words[words[:1] == ["-i"] :]
    as_module = words[:1] == ["-m"]
    target, *arguments = words[as_module:] or ["-"]
    if target.startswith("-"):
        raise NbddpError(f"`%run {line}` cannot run on the ranks. {_USAGE}")
    spec = _module(target) if as_module else None
    file = str(spec.origin) if spec else _script(target)
    code = compile(Path(file).read_bytes(), os.path.abspath(file), "exec", dont_inherit=True)
    with _as_main(namespace, file, spec, arguments[arguments[:1] == ["--"] :]):
        try:
            exec(code, namespace)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise


def _script(name: str) -> str:
    name = os.path.expanduser(name)
    for file in (name, f"{name}.py"):
        if os.path.isfile(file) and not file.endswith((".ipy", ".ipynb")):
            return file
    raise NbddpError(f"%run finds no Python script {name!r} in {os.getcwd()}, on {os.uname().nodename}.")


def _module(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not (spec and spec.has_location):
        raise NbddpError(f"%run -m finds no module {name!r} to run.")
    return spec


@contextlib.contextmanager
def _as_main(namespace: dict[str, Any], file: str, spec: ModuleSpec | None, arguments: list[str]) -> Iterator[None]:
    of_module = {"__file__": os.path.abspath(file), "__spec__": spec, "__package__": spec.parent if spec else None}
    before = {name: namespace[name] for name in (*of_module, "__doc__") if name in namespace}
    argv, folder = sys.argv[:], os.getcwd() if spec else os.path.dirname(os.path.realpath(file))
    namespace.update(of_module)
    sys.argv[:] = [file, *arguments]
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv[:] = argv
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
        for name in of_module:
            namespace.pop(name, None)
        namespace.update(before)
