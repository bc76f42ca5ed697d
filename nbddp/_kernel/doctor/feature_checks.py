"""Tries every row of `_compat`'s table of features against the libraries that are installed.

The probes run in a child process that sees no GPU, so the kernel imports no framework and starts no CUDA, and a library
that crashes as it is imported costs only this check.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import pkgutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nbddp._compat import features
from nbddp._compat.debug_protocol import undebugged
from nbddp._kernel.doctor.machine_checks import Finding
from nbddp._protocol.conventions import python_command

_PACKAGES = ("nbddp._compat", "nbddp._integrations")
_PATIENCE = 300


def findings() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "features.json")  # libraries print as they please, so not standard output
        if trouble := _run_child(answer):
            fix = "Check that torch and the frameworks that are installed can be imported in this Python."
            yield Finding("FAIL", "features", f"they could not be tried: {trouble}", fix)
            return
        rows = json.loads(answer.read_text())
    failed = [(library, notice) for library, notice in rows if notice]
    summary = f"{len(rows) - len(failed)} of {len(rows)} features that depend on other libraries' insides work"
    yield Finding("note" if failed else "ok", "features", summary)
    for library, notice in failed:
        yield Finding("note", "features", notice, f"Upgrade nbddp, or install an earlier release of {library}.")


@undebugged()
def _run_child(answer: Path) -> str:
    """Why it gave no answer. Empty if it did."""
    try:
        child = subprocess.run(
            python_command(__name__, answer),
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return f"importing the libraries took more than {_PATIENCE} s"
    if answer.exists():
        return ""
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"the process that tries them ended with status {child.returncode}. {last_line}".strip()


def main(answer: str) -> None:
    """In the child. Writes each row's library, and its notice if it fails."""
    for package in _PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    installed = [row for row in features.TABLE if importlib.util.find_spec(row.library)]
    Path(answer).write_text(json.dumps([(row.library, row.notice if row.fault else "") for row in installed]))
