"""Decides where each cell of a notebook runs in the script, and notes what may not behave as it did.

Pure; used by the exporting process. A plain cell that a later `%%ddp` cell may need is never left to rank 0 alone.
"""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nbddp._export.translate import magic_lines, written_paths
from nbddp._export.translate.effects import FAMILIAR, executed, loaded
from nbddp._export.translate.magic_lines import Code
from nbddp._export.translate.notebook import Cell
from nbddp._export.translate.source_edits import commented
from nbddp._export.translate.usage import Tracker, Usage, closure
from nbddp._objects.table import PROVIDED


@dataclass
class Step:
    code: Code
    usage: Usage
    place: Literal["ddp", "shared", "node", "rank_0"]
    #: Why a plain cell runs on more than rank 0.
    reason: str = ""
    #: The variables from before the latest `%%ddp` cell that it may read or change.
    uses: set[str] = field(default_factory=set)
    #: What it is sure to write for all ranks, and what each of its other statements writes if it runs.
    sets: set[str] = field(default_factory=set)
    wrote: dict[ast.stmt, list[str]] = field(default_factory=dict)
    #: The variables that `nbddp.per_rank` is asked for before the next `%%ddp` cell.
    per_rank: set[str] = field(default_factory=set)
    #: It is a plain cell, and a `%%ddp` cell comes later.
    before_training: bool = False

    @property
    def on(self) -> list[int] | None:
        return self.code.options.on if self.code.options else None


def plan(cells: Sequence[Cell]) -> list[Step]:
    """A step for each code cell that is not blank."""
    tracker, steps = Tracker(), []
    _leave_out_undone(cells)
    for cell in cells:
        if cell.is_code and cell.source.strip():
            code = magic_lines.translate(cell, tracker.bound)
            steps.append(Step(code, tracker.add(code.tree, code.modules), "ddp" if code.options else "rank_0"))
    _place(steps, tracker)
    _list_variables(steps, tracker.variables)
    _note_options(steps)
    for step in steps:
        _note_effects(step)
        _note_interaction(step, tracker.bound)
    return steps


def _leave_out_undone(cells: Sequence[Cell]) -> None:
    latest = None
    for cell in (cell for cell in cells if cell.is_code and not cell.skipped):
        if re.search(r"(?m)^\s*%%ddp\b", cell.source):
            latest = cell
        elif latest and re.search(r"(?m)^%ddp +undo\b", cell.source):
            latest.source = commented(latest.source)
            latest.note(f"cell {cell.number} undoes it, so it is left out.")
            latest = None


def _place(steps: list[Step], tracker: Tracker) -> None:
    """Walk backwards, keeping the names that a later cell needs on every rank, and which cell that is."""
    needed: dict[str, int] = {}
    words: set[str] = set()
    everything = 0  # the next cell that computes the names that it reads
    training_follows = False
    mentioned = {name for step in steps for name in loaded(step.code.tree)}
    unused = {name for name, origin in tracker.imports.items() if origin.partition(".")[0] not in FAMILIAR} - mentioned
    for step in reversed(steps):
        usage, number = step.usage, step.code.cell.number
        step.before_training = training_follows and step.place != "ddp"
        if step.place == "ddp":
            training_follows = True
        elif not training_follows:
            continue
        elif reason := _why_shared(usage, needed, everything, unused):
            step.place, step.reason = "shared", reason
        elif usage.effects.downloads or closure(usage.effects.paths, usage.holds) & (words | set(needed)):
            step.place, step.reason = "node", "later cells may need its files"
        else:
            continue
        if step.place == "shared" or (step.place == "ddp" and step.on is None):
            for name in usage.binds.difference(PROVIDED if step.place == "ddp" else ()):
                needed.pop(name, None)
        needed.update(dict.fromkeys(usage.reads, number))
        words |= usage.words
        if usage.dynamic:
            everything = number


def _why_shared(usage: Usage, needed: dict[str, int], everything: int, unused_imports: set[str]) -> str:
    writes = usage.writes - usage.repeats
    if bound := sorted(writes & set(needed)):
        return f"cell {needed[bound[0]]} needs `{bound[0]}`"
    for name in sorted(needed):
        if changed := sorted(usage.effects.mutated & closure([name], usage.holds)):
            return f"it changes `{changed[0]}`, which cell {needed[name]} needs"
    if usage.effects.settings:
        return f"`{min(usage.effects.settings)}` changes the process"
    if imported := sorted(writes & unused_imports):
        return f"importing `{imported[0]}` may change the process"
    if everything and (writes or usage.effects.mutated):
        return f"cell {everything} computes the names that it reads"
    return "it computes the names that it binds" if usage.dynamic else ""


def _list_variables(steps: list[Step], variables: set[str]) -> None:
    bound: set[str] = set()
    old: set[str] = set()  # bound when the latest %%ddp cell ended
    private: set[str] = set()  # bound on rank 0 alone, so that only what they hold can be watched on other ranks
    latest: Step | None = None
    for step in steps:
        usage = step.usage
        reads = bound if usage.dynamic else usage.reads | (usage.writes - usage.binds)
        reads = closure(reads, {name: usage.holds.get(name, ()) for name in private}) & variables
        if step.place == "ddp":
            if step.on is not None:
                step.uses = (reads & bound).difference(PROVIDED)
                step.sets = (usage.binds | (usage.writes - step.uses)).difference(PROVIDED, usage.repeats)
            bound = old = bound | usage.writes.difference(PROVIDED)
            latest = step
        else:
            step.uses = reads & old
            if step.before_training:
                step.sets, step.wrote = written_paths.find(step.code.tree, usage, step.uses)
            if step.place == "shared":
                step.sets |= usage.binds & old & variables
            bound = bound | usage.writes
            _find_per_rank(step, latest)
        if step.place in ("ddp", "shared"):
            private -= usage.binds
        else:
            private |= usage.writes


def _find_per_rank(step: Step, latest: Step | None) -> None:
    for node, _ in executed(step.code.tree):
        if isinstance(node, ast.Call) and re.fullmatch(r"(nbddp\.)?(per_rank|peek)", ast.unparse(node.func)):
            name = node.args[0].value if node.args and isinstance(node.args[0], ast.Constant) else None
            if latest and isinstance(name, str) and name.isidentifier():
                latest.per_rank.add(name)
            else:
                step.code.cell.note(
                    "`per_rank` and `peek` work in a script only with a name in quotes, after a %%ddp cell."
                )


def _note_options(steps: list[Step]) -> None:
    first: dict[str, tuple[object, int]] = {}  # by option: the value that it is first given, and in which cell
    for step in steps:
        cell, options = step.code.cell, step.code.options
        if options is None:
            continue
        given = {option: value for option, value in (("-n", options.nprocs), ("--backend", options.backend)) if value}
        for option, value in given.items():
            earlier, number = first.setdefault(option, (value, cell.number))
            if value != earlier:
                cell.note(
                    f"it has `{option} {value}`, and cell {number} has `{option} {earlier}`. "
                    "A script has one set of ranks throughout, so the results may differ."
                )
        if options.devices:
            cell.note("`--devices` is left out: choose GPUs with CUDA_VISIBLE_DEVICES.")
    if steps and not any(step.place == "ddp" for step in steps):
        steps[0].code.cell.note("the notebook has no %%ddp cell, so all of it runs on rank 0.")


def _note_effects(step: Step) -> None:
    note, effects = step.code.cell.note, step.usage.effects
    if step.place == "shared":
        for call in sorted(effects.once_only):
            note(f"it runs on every rank because {step.reason}, so `{call}` is repeated. Move that to its own cell.")
        if gpu := re.search(r"""\.to\(\s*["']cuda:\d+["']|\.cuda\(\d""", step.code.source):
            note(f"it runs on every rank, and `{gpu[0]})` puts all their copies on one GPU. Name no GPU's number.")
    elif step.before_training:
        for call in sorted(effects.unknown):
            note(
                f"`{call}` does not run on every rank. They all get what it does to variables and to the random "
                "state; if it also sets something inside a module, move it to a cell that they need."
            )


def _note_interaction(step: Step, bound: set[str]) -> None:
    names = loaded(step.code.tree) - bound
    for name in sorted(names & {"input", "breakpoint"}):
        step.code.cell.note(f"`{name}()` waits for a keyboard, which a script under torchrun may not have.")
    history = {name for name in names if re.fullmatch(r"In|Out|_{1,3}|_i?\d+", name) and not hasattr(builtins, name)}
    for name in sorted(history | (names & {"get_ipython"})):
        step.code.cell.note(f"`{name}` exists only in IPython, so the script fails if it gets there.")
