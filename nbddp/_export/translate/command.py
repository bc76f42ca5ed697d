"""`python -m nbddp export`. The output file is either complete or untouched, and the notebook is never written to."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import uuid
import warnings
from pathlib import Path

from nbddp._errors import NbddpError
from nbddp._export.translate import plan, writer
from nbddp._export.translate.notebook import Cell, read


def run(notebook: Path, output: Path | None, force: bool) -> int:
    """Export, say what the user must know on stderr, and return the exit status."""
    try:
        cells = read(notebook)
        target = output or notebook.with_suffix(".py")
        text = _translate(cells, notebook, target)
        if str(target) == "-":
            sys.stdout.buffer.write(text.encode())  # Python source is UTF-8, whatever the locale
        else:
            _write(text, target, notebook, force)
    except NbddpError as error:
        print(f"nbddp: cannot export {notebook}: {error}", file=sys.stderr)
        return 1
    for cell in cells:
        for note in cell.notes:
            print(f"nbddp: cell {cell.number}: {note}", file=sys.stderr)
    if str(target) != "-":
        print(f"nbddp: wrote {target}", file=sys.stderr)
    return 0


def _translate(cells: list[Cell], notebook: Path, target: Path) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script gives the compiler's warnings itself, with the right lines
        try:
            name = "script.py" if str(target) == "-" else target.name
            return writer.script(cells, plan.plan(cells), notebook.name, shlex.quote(name))
        except RecursionError:
            raise NbddpError("one of its expressions is nested too deeply.") from None


def _write(text: str, target: Path, notebook: Path, force: bool) -> None:
    try:
        if target.is_dir():
            raise NbddpError(f"{target} is a folder. Give -o the name of a file.")
        if target.suffix == ".ipynb" or (target.exists() and target.samefile(notebook)):
            raise NbddpError(f"{target} is a notebook. Give -o the name of a .py file.")
        if target.exists() and not target.is_file():
            raise NbddpError(f"{target} is not a regular file. Use `-o -` for standard output.")
        if target.exists() and not force:
            if target.read_bytes() == text.encode():
                return
            raise NbddpError(f"{target} exists. Pass --force to replace it, or choose another name with -o.")
        real = Path(os.path.realpath(target))
        draft = real.with_name(f".nbddp-{uuid.uuid4().hex}")
        try:
            draft.write_bytes(text.encode())
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise NbddpError(f"cannot write {target}: {error.strerror}.") from None
