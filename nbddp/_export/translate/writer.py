"""Writes the planned cells as a script, in the exporting process. Each keeps its text, under a line that places it."""

from __future__ import annotations

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Sequence

from nbddp._export.translate.effects import loaded
from nbddp._export.translate.magic_lines import RUNTIME
from nbddp._export.translate.notebook import Cell
from nbddp._export.translate.plan import Step
from nbddp._export.translate.source_edits import beside, commented, indented, replace_spans

_PLACES = {
    "ddp": "%%ddp, on every rank",
    "shared": "on every rank, rank 0 first",
    "node": "once on each node",
    "rank_0": "on rank 0 only",
}
_GUIDE = """\
Each `{runtime}.*_cell()` line ends one cell and begins the next. A %%ddp cell is given `rank`, `local_rank`,
`world_size` and `device`. The other cells see a world of one and, in the variables that `uses` names, rank 0's values
and unwrapped models."""


def script(cells: Sequence[Cell], steps: Sequence[Step], notebook_name: str, script_name: str) -> str:
    taken = {word for step in steps for word in re.findall(r"\w+", step.code.source)}
    runtime = "script"
    while runtime in taken:
        runtime += "_"
    by_number = {step.code.cell.number: step for step in steps}
    last = max((number for number, step in by_number.items() if step.place == "ddp"), default=0)
    parts = [_head(steps, runtime, notebook_name, script_name)]
    for cell in cells:
        if cell.number in by_number:
            parts.append(_cell(by_number[cell.number], cell.number == last).replace(RUNTIME, runtime))
        elif cell.source.strip():
            parts.append(commented(re.sub(r"data:[\w/+.-]+;base64,[\w+/=]+", "...", cell.source)))
    return "\n\n\n".join([*parts, f"{runtime}.finish()\n"])


def _head(steps: Sequence[Step], runtime: str, notebook_name: str, script_name: str) -> str:
    options = [step.code.options for step in steps if step.code.options]
    ranks = next((option.nprocs for option in options if option.nprocs), "gpu")
    backend = next((option.backend for option in options if option.backend), None)
    about = f"Exported from {notebook_name} by nbddp.\n\n    torchrun --nproc-per-node={ranks} {script_name}\n\n"
    # Comments rather than a docstring, since a file's name may hold anything. Only the first two lines can declare
    # an encoding, so the names stay out of them.
    lines = ["#!/usr/bin/env python\n#", commented(about + _GUIDE.format(runtime=runtime)), ""]
    if futures := sorted({alias.name for step in steps for node in _futures(step) for alias in node.names}):
        lines += [f"from __future__ import {', '.join(futures)}", ""]
    modules = {module for step in steps for module in step.code.modules}
    modules |= {"asyncio"} if any(map(_awaits, steps)) else set()
    lines += [*(f"import {module}" for module in sorted(modules)), *([""] if modules else []), "import nbddp"]
    lines.append("from nbddp import script" + ("" if runtime == "script" else f" as {runtime}"))
    if any("display" in loaded(step.code.tree) for step in steps):
        lines.append("from IPython.display import display")
    return "\n".join([*lines, "", f"{runtime}.start(globals(){f', backend={backend!r}' if backend else ''})"])


def _cell(step: Step, last: bool) -> str:
    cell = step.code.cell
    place = _PLACES[step.place] if step.on is None else f"%%ddp --on {','.join(map(str, step.on))}"
    notes = [commented(textwrap.fill(f"NOTE: {note}", 118)) for note in cell.notes]
    source = step.code.source
    calls = [beside(source, node, f"{RUNTIME}.wrote({_listed(paths)})") for node, paths in step.wrote.items()]
    body = replace_spans(source, [*((node, "pass") for node in _futures(step)), *calls])
    if not step.code.tree.body and step.place != "ddp":
        return "\n".join([f"# Cell {cell.number}", *notes, body])
    because = f", because {step.reason}" if step.reason else ""
    title = commented(f"Cell {cell.number}: {place}{because}")
    if _awaits(step):
        names = f"    global {', '.join(sorted(step.usage.writes))}\n" if step.usage.writes else ""
        body = f"async def _cell():\n{names}{indented(body)}\nasyncio.run(_cell())"
    call = f"{RUNTIME}.{step.place}_cell({_arguments(step, last)})"
    if step.place in ("node", "rank_0") or step.on is not None:
        call, body = f"if {call}:", indented(body if step.code.tree.body else f"{body}\npass")
    try:
        compile(f"{call}\n{body}", "<cell>", "exec", dont_inherit=True)
    except SyntaxError as error:
        raise cell.error(f"it cannot be written as part of a script: {error.msg}.") from None
    return "\n".join([title, *notes, call, body])


def _arguments(step: Step, last: bool) -> str:
    lists = {"uses": step.uses, "sets": step.sets, "per_rank": step.per_rank}
    flags = {"in_turn": step.place == "shared" and step.usage.effects.overwrites, "last": last}
    return ", ".join(
        [
            *([] if step.on is None else [f"on={step.on}"]),
            *(f"{name}={_listed(names)}" for name, names in lists.items() if names),
            *(f"{name}=True" for name, wanted in flags.items() if wanted),
        ]
    )


def _listed(names: Iterable[str]) -> str:
    """A string literal."""
    return json.dumps(" ".join(sorted(names)), ensure_ascii=False)


def _futures(step: Step) -> list[ast.ImportFrom]:
    return [node for node in step.code.tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]


def _awaits(step: Step) -> bool:
    code = compile(step.code.tree, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return bool(code.co_flags & inspect.CO_COROUTINE)
