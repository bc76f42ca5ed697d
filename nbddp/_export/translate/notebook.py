"""Reads the cells of a notebook, in the exporting process. Whatever is wrong with it raises `NbddpError`."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbddp._errors import NbddpError

_AS_TEXT = (".py", ".md", ".myst", ".qmd", ".rmd")


@dataclass
class Cell:
    #: Its position among all cells, from 1, as JupyterLab's status bar counts.
    number: int
    is_code: bool
    source: str
    execution_count: int | None = None
    #: It has the tag that makes nbclient and nbconvert pass it by.
    skipped: bool = False
    #: What the user must know about how it was exported.
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def error(self, text: str) -> NbddpError:
        return NbddpError(f"cell {self.number}: {text}")


def read(path: Path) -> list[Cell]:
    book = _load(path)
    if _part(book, "nbformat") in (1, 2, 3):
        book = _upgraded(book)
    entries = _part(book, "cells")
    if not isinstance(entries, list):
        raise NbddpError("it is JSON, but not a notebook: it has no list of cells.")
    language = _part(book, "metadata", "kernelspec", "language") or _part(book, "metadata", "language_info", "name")
    if isinstance(language, str) and "python" not in language.lower():
        raise NbddpError(f"its kernel's language is {language}, and only Python can be exported.")
    cells = [_cell(number, entry) for number, entry in enumerate(entries, 1)]
    if not any(cell.is_code and cell.source.strip() for cell in cells):
        raise NbddpError("it has no code to export.")
    _note_order(cells)
    return cells


def _load(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NbddpError(f"cannot read it: {error.strerror}.") from None
    if not data.strip():
        raise NbddpError("the file is empty.")
    if path.suffix.lower() in _AS_TEXT:
        return _from_text(data, path.suffix)
    try:
        return json.loads(data)  # given bytes, it recognises UTF-8, UTF-16 and byte order marks
    except UnicodeDecodeError as error:
        raise NbddpError(f"it is not a notebook: byte {error.start} is not UTF-8. Save it from Jupyter.") from None
    except RecursionError:
        raise NbddpError("it is not a notebook: its JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        if re.search(rb"^<{7} ", data, re.MULTILINE):
            raise NbddpError("it holds the markers of a merge conflict. Resolve the conflict first.") from None
        raise NbddpError(
            f"it is not a notebook, or is damaged: invalid JSON at line {error.lineno}, column {error.colno} "
            f"({error.msg}). Give an .ipynb file that Jupyter can open."
        ) from None


def _upgraded(book: Any) -> Any:
    import nbformat

    try:
        return nbformat.convert(nbformat.reader.reads(json.dumps(book)), 4)  # type: ignore[no-untyped-call]
    except (nbformat.ValidationError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise NbddpError(f"it is a damaged notebook of format {book['nbformat']}: {error}.") from None


def _from_text(data: bytes, suffix: str) -> Any:
    try:
        import jupytext
    except ImportError:
        raise NbddpError(f"a {suffix} notebook is read by jupytext. Install that, or give an .ipynb file.") from None
    try:
        return jupytext.reads(data.decode("utf-8-sig"), suffix[1:])
    except Exception as error:  # from the YAML and Markdown parsers that it uses, too
        raise NbddpError(f"jupytext cannot read it: {error}.") from None


def _part(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell(number: int, entry: Any) -> Cell:
    kind, source = _part(entry, "cell_type"), _part(entry, "source")
    if isinstance(source, list) and all(isinstance(line, str) for line in source):
        source = "".join(source)
    if kind not in ("code", "markdown", "raw") or not isinstance(source, str):
        raise NbddpError(f"cell {number} is damaged: it needs a known cell_type, and text as its source.")
    count, tags = _part(entry, "execution_count"), _part(entry, "metadata", "tags")
    cell = Cell(
        number,
        kind == "code",
        re.sub(r"\r\n?", "\n", source).removeprefix("\ufeff"),
        count if isinstance(count, int) else None,
        isinstance(tags, list) and "skip-execution" in tags,
    )
    outputs = _part(entry, "outputs")
    if isinstance(outputs, list) and not cell.skipped and any(_part(o, "output_type") == "error" for o in outputs):
        cell.note("its last run failed or was stopped. The script runs it to its end, and stops if it fails.")
    return cell


def _note_order(cells: list[Cell]) -> None:
    for earlier, later in itertools.pairwise(cell for cell in cells if cell.execution_count):
        if (later.execution_count or 0) < (earlier.execution_count or 0):
            later.note(
                f"it was last run before cell {earlier.number}, but the script runs the cells from top to bottom. "
                "Check that Restart and Run All gives the result that you want."
            )
            return
