"""Words for how a cell went wrong: one root cause, on the user's own lines, and what to do about it."""

from __future__ import annotations

import linecache
import os
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from nbddp._errors import RankError
from nbddp._kernel.advice import known_errors
from nbddp._kernel.pool.wording import how_it_ended, name_ranks, signal_name
from nbddp._kernel.run.deadlocks import Deadlock, Mismatch, missing
from nbddp._objects.origins import is_library_file
from nbddp._protocol import messages as m

if TYPE_CHECKING:
    from nbddp._kernel.run.state_machine import Machine

#: The number of the notebook cell that each source file stands for.
cell_numbers: list[Mapping[str, int]] = [{}]

_RED, _GREEN, _CYAN, _PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[36m", "\x1b[0m"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PURPOSES = {
    "gradients": " (DDP averaging gradients)",
    "forward": " (DDP's forward pass)",
    "wrapping": " (wrapping the model in DDP)",
}
_ABANDONED = {
    "stuck": "The code on {} would not stop.",
    "cuda": "Aborting the collective broke CUDA on {}, so it could not finish any saving in `except` or `finally`.",
}


def _cell_of(file: str) -> int | None:
    return next((numbers[file] for numbers in cell_numbers if file in numbers), None)


def place_of(stack: Sequence[m.Frame]) -> str:
    if not stack:
        return ""
    frame, cell = stack[-1], _cell_of(stack[-1].file)
    return f"{os.path.basename(frame.file) if cell is None else f'In[{cell}]'}:{frame.line}  {frame.code}"


def _heading(frame: m.Frame) -> str:
    cell = _cell_of(frame.file)
    where = f"File {_GREEN}{frame.file}:{frame.line}" if cell is None else f"Cell {_GREEN}In[{cell}], line {frame.line}"
    return where + _PLAIN + ("" if frame.function == "<module>" else f", in {_CYAN}{frame.function}{_PLAIN}")


def _frames(frames: Sequence[m.Frame]) -> list[str]:
    lines = []
    for frame in frames:
        lines.append(_heading(frame))
        for number, text in frame.context:
            if number == frame.line:
                lines.append(f"{_GREEN}{f'> {number}':->7}{_PLAIN} {text}")
            elif text.strip() and not text.startswith("# %%ddp"):
                lines.append(f"{number:7} {text}")
        lines.append("")
    return lines


def _brief(stack: Sequence[m.Frame], depth: int = 3) -> list[str]:
    return [f"    {_heading(frame)}: {frame.code}".removesuffix(": ") for frame in stack[-depth:]]


def stack_in(dump: str) -> list[m.Frame]:
    """The user's frames in what faulthandler wrote: the crashing thread's, or else the main one's."""
    threads = re.split(r"^(?=Current thread|Thread 0x)", dump, flags=re.MULTILINE)
    for thread in sorted(threads, key=lambda text: not text.startswith("Current")):
        places = re.findall(r'File "(.*)", line (\d+) in (.*)', thread)[::-1]
        found = [(file, int(line), function) for file, line, function in places if not is_library_file(file)][-12:]
        if found:
            return [m.Frame(*place, ((place[1], linecache.getline(*place[:2]).rstrip()),)) for place in found]
    return []


def _traceback(failure: m.Failure) -> list[str]:
    lines = []
    if failure.cause:
        link = (
            "That was the direct cause of this:" if failure.explicit_cause else "While that was handled, this happened:"
        )
        lines = [*_traceback(failure.cause), "", link, ""]
    return [*lines, *_frames(failure.frames), f"{_RED}{failure.type_name}{_PLAIN}: {failure.text}".removesuffix(": ")]


def _likeness(fault: m.Failure | m.Exited) -> object:
    if isinstance(fault, m.Exited):
        return fault.code
    return fault.type_name, fault.frames[-1:], re.sub(r"\d+", "", fault.text)


def _error(kind: str, ranks: Sequence[int], summary: str, body: Iterable[str]) -> RankError:
    shown = "\n".join([f"{_RED}{'-' * 75}{_PLAIN}", *body])
    return RankError(summary, ranks, kind, _COLOUR.sub("", shown), shown)


def of_failure(machine: Machine) -> RankError:
    faults = machine.faults or list(machine.victims.items())
    groups: dict[object, list[tuple[int, m.Failure | m.Exited]]] = {}
    for rank, fault in faults:
        groups.setdefault(repr(_likeness(fault)), []).append((rank, fault))
    first, *others = (sorted(group, key=lambda item: item[0]) for group in groups.values())
    ranks, root = [rank for rank, _ in first], first[0][1]
    who = name_ranks(ranks)
    if isinstance(root, m.Exited):
        kind = signal_name(-root.code) if root.code < 0 else "Exit"
        summary = f"{who} {how_it_ended(root)}".replace(" was ", " were " if len(ranks) > 1 else " was ", 1)
        last = machine.statuses.get(ranks[0])
        stack = stack_in(root.stack) or (last.stack if last else [])
        body = [f"{_RED}{kind}{_PLAIN} on {who}", *_frames(stack), f"{_RED}{summary}{_PLAIN}."]
        cure = known_errors.for_error("Bus error" if root.code == -signal.SIGBUS else root.last_output)
        cure = "Use less host memory: fewer ranks or loader workers, or nbddp.share." if root.out_of_memory else cure
    else:
        kind, summary = root.type_name, f"{root.type_name} on {who}: {root.text}"
        body = [f"{_RED}{kind}{_PLAIN} on {who}".ljust(50) + " Traceback (most recent call last)", *_traceback(root)]
        cure = known_errors.for_error(root.text, root.hint)
    notes = [cure] if cure else []
    texts = {fault.text: rank for rank, fault in first[::-1] if isinstance(fault, m.Failure)}
    if len(texts) > 1 and not cure and all(len(text) < 80 for text in texts):
        notes += [f"On rank {rank}: {text}" for text, rank in sorted(texts.items(), key=lambda item: item[1])[1:4]]
    for alike in others:
        fault = alike[0][1]
        what = (
            how_it_ended(fault) if isinstance(fault, m.Exited) else f"failed with {fault.type_name}: {fault.text[:200]}"
        )
        notes.append(f"Also, {name_ranks(rank for rank, _ in alike)} {what}")
    if victims := machine.victims.keys() - set(ranks):
        notes.append(f"As a result, {name_ranks(victims)} lost the connection.")
    return _error(kind, ranks, summary, [*body, *([""] if notes else []), *notes, *_replaced(machine)])


def _replaced(machine: Machine) -> list[str]:
    lines = []
    if gone := machine.gone:
        killed = [rank for rank in machine.killed if rank in gone]
        had_to = f"{name_ranks(killed).capitalize()} did not stop, and had to be killed. " if killed else ""
        lines.append(f"{had_to}The next cell gets a new process for {name_ranks(gone)}, with the values from before.")
    for reason, words in _ABANDONED.items():
        if ranks := [rank for rank, report in machine.reports.items() if report.abandoned == reason]:
            lines.append(f"{words.format(name_ranks(ranks))} The next cell gets a new process, with its values.")
    return lines


def _waits_in(wait: m.Wait, everyone: int) -> str:
    peer = f" {'to' if wait.operation == 'send' else 'from'} {name_ranks(wait.peers)}" if wait.peers else ""
    group = f" in the group of {name_ranks(wait.members)}" if len(wait.members) < everyone and not peer else ""
    return f"{wait.call or wait.operation}{_PURPOSES.get(wait.detail, '')}{peer}{group}"


def of_deadlock(deadlock: Deadlock, machine: Machine) -> RankError:
    everyone = len(machine.ranks) + len(machine.left_out)
    blocked = [rank for rank, _, _ in deadlock.waits]
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, wait, awaited in deadlock.waits:
        whom = f" for {name_ranks(awaited)}" if awaited and not wait.peers and deadlock.cause != "mismatch" else ""
        groups.setdefault((_waits_in(wait, everyone) + whom, *_brief(machine.places.get(rank, []))), []).append(rank)
    headline = {
        "mismatch": "the ranks made mismatched collectives",
        "stalled": "every rank has made its call, but nothing flows: their arguments probably mismatch",
    }.get(deadlock.cause, "no rank can ever proceed")
    body = [f"{_RED}Deadlock{_PLAIN}: {headline}.", ""]
    for (what, *where), ranks in groups.items():
        body += [f"{name_ranks(ranks)} wait{'s' * (len(ranks) == 1)} in {what}", *where]
    awaited_ranks = {other for _, _, others in deadlock.waits for other in others}.difference(blocked)
    for ranks_, fate in (
        (awaited_ranks - set(machine.left_out), "finished the cell"),
        (awaited_ranks & set(machine.left_out), "did not run the cell"),
    ):
        body += [f"{name_ranks(ranks_)} {fate}"] if ranks_ else []
    cure = known_errors.for_deadlock(deadlock.cause, [wait for _, wait, _ in deadlock.waits])
    for rank, failure in sorted(machine.handling.items())[:1]:
        body += ["", f"rank {rank} got there while handling this:", *_traceback(failure)]
        cure = "That exception is the likely cause. Leave collectives out of `except` and `finally`."
    summary = f"Deadlock: {headline}; {name_ranks(blocked)} waited in {deadlock.waits[0][1].operation}"
    return _error("Deadlock", blocked, summary, [*body, "", cure, *_replaced(machine)])


def of_mismatch(mismatch: Mismatch) -> RankError:
    headline = "the ranks made mismatched collectives, and NCCL let them through"
    by_call: dict[str, list[int]] = {}
    for rank, call in mismatch.calls.items():
        by_call.setdefault(f"called {call}" if call else "made no such call", []).append(rank)
    body = [f"{_RED}CollectiveMismatch{_PLAIN}: {headline}.", ""]
    body += [f"{name_ranks(ranks)} {call}" for call, ranks in by_call.items()]
    body += ["", "All that was computed from there on may be garbage. " + known_errors.SAME_COLLECTIVES]
    return _error("CollectiveMismatch", sorted(mismatch.calls), f"CollectiveMismatch: {headline}", body)


def where_they_were(machine: Machine) -> list[str]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank in machine.ranks:
        exited = machine.killed.get(rank)
        stack = (stack_in(exited.stack) if exited else []) or machine.places.get(rank, [])
        finished = rank in machine.reports and rank not in machine.unwound
        gpu_work = machine.statuses[rank].gpu_work if rank in machine.statuses else ""
        unplaced = f"stopped while it waited for {gpu_work}" if gpu_work else "stopped outside the cell's code"
        state = "stopped at" if stack else "had finished" if finished else unplaced
        groups.setdefault((state, *_brief(stack)), []).append(rank)
    lines = [line for (state, *where), ranks in groups.items() for line in (f"{name_ranks(ranks)} {state}", *where)]
    errors = [
        f"rank {r} failed with {f.type_name}: {f.text[:200]}" for r, f in machine.faults if isinstance(f, m.Failure)
    ]
    return [*lines, *errors, *_replaced(machine)]


def of_timeout(machine: Machine, seconds: float) -> RankError:
    summary = f"the cell was stopped after {seconds:g} s, its timeout"
    ranks = sorted(machine.unwound | machine.gone) or list(machine.ranks)
    return _error(
        "TimeoutError", ranks, summary, [f"{_RED}TimeoutError{_PLAIN}: {summary}.", *where_they_were(machine)]
    )


def stopped(lines: Sequence[str], headline: str = "the cell was stopped") -> KeyboardInterrupt:
    error = KeyboardInterrupt(_COLOUR.sub("", "\n".join([headline, *lines])))
    error._render_traceback_ = lambda: [f"{_RED}KeyboardInterrupt{_PLAIN}: {headline}.", *lines]  # type: ignore[attr-defined]
    return error


def who_waits(ranks: Iterable[int], statuses: Mapping[int, m.Status]) -> str:
    groups: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    for rank in ranks:
        if wait := statuses[rank].wait:
            busy = tuple(
                other for other in missing(rank, wait, statuses) if other not in statuses or not statuses[other].wait
            )
            groups.setdefault((wait.operation, busy), []).append(rank)
    parts = []
    for (operation, busy), group in groups.items():
        place = place_of(statuses[busy[0]].stack) if busy and busy[0] in statuses else ""
        whom = f" for {name_ranks(busy)}" + (f" (at {place})" if place else "") if busy else ""
        parts.append(f"{name_ranks(group)} wait{'s' * (len(group) == 1)} in {operation}{whom}")
    return "; ".join(parts)
