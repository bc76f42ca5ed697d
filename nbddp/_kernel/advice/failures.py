"""Words for how a cell went wrong: one root cause, on the user's own lines, and what to do about it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterable, Sequence

from nbddp._errors import RankError
from nbddp._kernel.advice import known_errors
from nbddp._kernel.pool.wording import how_it_ended, name_ranks, signal_name
from nbddp._kernel.run.deadlocks import Deadlock, Mismatch
from nbddp._kernel.run.places import cell_of, with_cell_names
from nbddp._kernel.run.run import Result
from nbddp._kernel.run.state_machine import Machine
from nbddp._objects.origins import is_library_file
from nbddp._protocol import messages as m
from nbddp._training.guards import evidence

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


def error_of(result: Result, timeout: float | None, binders: Callable[[str], list[int]]) -> BaseException | None:
    """What a run raises, if anything. `binders` gives the ranks on which a name is bound."""
    machine = result.machine
    if machine.reason == "failure":
        _explain_missing_names(machine, binders)
        return of_failure(machine)
    if result.mismatch and machine.reason in (None, "deadlock"):
        return of_mismatch(result.mismatch)
    if machine.deadlock:
        return of_deadlock(machine.deadlock, machine, evidence.PREPARED_LOOP in result.evidence)
    if machine.reason == "timeout":
        return of_timeout(machine, timeout or 0)
    if machine.reason == "stop":
        return stopped(where_they_were(machine))
    if machine.reason == "quit":
        return stopped([], "the debugger was quit, which ended the cell on every rank")
    return None


def _explain_missing_names(machine: Machine, binders: Callable[[str], list[int]]) -> None:
    for rank, fault in machine.faults:
        if isinstance(fault, m.Failure) and (match := re.match(r"name '(\w+)' is not defined", fault.text)):
            having = binders(match[1])
            if having and rank not in having:
                fault.hint = (
                    f"`{match[1]}` was bound only on {name_ranks(having)}. Bind it on every rank, or make it in a "
                    "`%%ddp --on 0` cell, whose values reach the other ranks."
                )


def _heading(frame: m.Frame) -> str:
    cell = cell_of(frame.file)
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
    text = with_cell_names(failure.text)
    return [*lines, *_frames(failure.frames), f"{_RED}{failure.type_name}{_PLAIN}: {text}".removesuffix(": ")]


def likeness(fault: m.Failure | m.Exited) -> object:
    """Equal for faults that are one fault on several ranks, whatever numbers their messages hold."""
    if isinstance(fault, m.Exited):
        return fault.code
    return fault.type_name, fault.frames[-1:], re.sub(r"\d+", "", fault.text)


def rank_error(kind: str, ranks: Sequence[int], summary: str, body: Iterable[str]) -> RankError:
    shown = "\n".join([f"{_RED}{'-' * 75}{_PLAIN}", *body])
    return RankError(summary, ranks, kind, _COLOUR.sub("", shown), shown)


def describe(
    fault: m.Failure | m.Exited, who: str, last_seen: Sequence[m.Frame], several: bool = False
) -> tuple[str, str, list[str], str]:
    """Its kind, a summary, the lines of its report, and what to do about it."""
    if isinstance(fault, m.Exited):
        kind = signal_name(-fault.code) if fault.code < 0 else "Exit"
        summary = f"{who} {how_it_ended(fault)}".replace(" was ", " were " if several else " was ", 1)
        stack = stack_in(fault.stack) or last_seen
        body = [f"{_RED}{kind}{_PLAIN} on {who}", *_frames(stack), f"{_RED}{summary}{_PLAIN}."]
        return kind, summary, body, known_errors.for_exit(fault)
    kind, summary = fault.type_name, f"{fault.type_name} on {who}: {fault.text}"
    body = [f"{_RED}{kind}{_PLAIN} on {who}".ljust(50) + " Traceback (most recent call last)", *_traceback(fault)]
    return kind, summary, body, known_errors.for_error(fault.text, fault.hint)


def of_failure(machine: Machine) -> RankError:
    faults = machine.faults or list(machine.victims.items())
    groups: dict[object, list[tuple[int, m.Failure | m.Exited]]] = {}
    for rank, fault in faults:
        groups.setdefault(repr(likeness(fault)), []).append((rank, fault))
    first, *others = (sorted(group, key=lambda item: item[0]) for group in groups.values())
    ranks, root = [rank for rank, _ in first], first[0][1]
    last = machine.statuses.get(ranks[0])
    kind, summary, body, remedy = describe(root, name_ranks(ranks), last.stack if last else [], len(ranks) > 1)
    notes = [remedy] if remedy else []
    texts = {fault.text: rank for rank, fault in first[::-1] if isinstance(fault, m.Failure)}
    if len(texts) > 1 and not remedy and all(len(text) < 80 for text in texts):
        notes += [f"On rank {rank}: {text}" for text, rank in sorted(texts.items(), key=lambda item: item[1])[1:4]]
    for alike in others:
        fault = alike[0][1]
        what = (
            how_it_ended(fault) if isinstance(fault, m.Exited) else f"failed with {fault.type_name}: {fault.text[:200]}"
        )
        notes.append(f"Also, {name_ranks(rank for rank, _ in alike)} {what}")
    if victims := machine.victims.keys() - set(ranks):
        notes.append(f"As a result, {name_ranks(victims)} lost the connection.")
    return rank_error(kind, ranks, summary, [*body, *([""] if notes else []), *notes, *_replaced(machine)])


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


def of_deadlock(deadlock: Deadlock, machine: Machine, prepared_loop: bool) -> RankError:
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
    if finished := awaited_ranks.difference(machine.left_out):
        body.append(f"{name_ranks(finished)} finished the cell")
    if left_out := awaited_ranks.intersection(machine.left_out):
        body.append(f"{name_ranks(left_out)} did not run the cell")
    remedy = known_errors.for_deadlock(deadlock.cause, [wait for _, wait, _ in deadlock.waits], prepared_loop)
    if machine.handling:
        rank = min(machine.handling)
        body += ["", f"rank {rank} got there while handling this:", *_traceback(machine.handling[rank])]
        remedy = "That exception is the likely cause. Leave collectives out of `except` and `finally`."
    summary = f"Deadlock: {headline}; {name_ranks(blocked)} waited in {deadlock.waits[0][1].operation}"
    return rank_error("Deadlock", blocked, summary, [*body, "", remedy, *_replaced(machine)])


def of_mismatch(mismatch: Mismatch) -> RankError:
    headline = "the ranks made mismatched collectives, and NCCL let them through"
    by_call: dict[str, list[int]] = {}
    for rank, call in mismatch.calls.items():
        by_call.setdefault(f"called {call}" if call else "made no such call", []).append(rank)
    body = [f"{_RED}CollectiveMismatch{_PLAIN}: {headline}.", ""]
    body += [f"{name_ranks(ranks)} {call}" for call, ranks in by_call.items()]
    body += [
        "",
        "All that was computed from there on may be garbage. " + known_errors.SAME_COLLECTIVES,
        evidence.OWN_LOSS,
    ]
    return rank_error("CollectiveMismatch", sorted(mismatch.calls), f"CollectiveMismatch: {headline}", body)


def where_they_were(machine: Machine) -> list[str]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank in machine.ranks:
        exited = machine.killed.get(rank)
        stack = (stack_in(exited.stack) if exited else []) or machine.places.get(rank, [])
        finished = rank in machine.reports and rank not in machine.unwound
        gpu_work = machine.statuses[rank].gpu_work if rank in machine.statuses else ""
        unplaced = f"stopped while it waited for {gpu_work}" if gpu_work else "stopped outside the cell's code"
        state = "had finished" if finished else unplaced
        groups.setdefault(("stopped at" if stack else state, *_brief(stack)), []).append(rank)
    lines = [line for (state, *where), ranks in groups.items() for line in (f"{name_ranks(ranks)} {state}", *where)]
    errors = [
        f"rank {r} failed with {f.type_name}: {f.text[:200]}" for r, f in machine.faults if isinstance(f, m.Failure)
    ]
    return [*lines, *errors, *_replaced(machine)]


def of_timeout(machine: Machine, seconds: float) -> RankError:
    summary = f"the cell was stopped after {seconds:g} s, its timeout"
    ranks = sorted(machine.unwound | machine.gone) or list(machine.ranks)
    return rank_error(
        "TimeoutError", ranks, summary, [f"{_RED}TimeoutError{_PLAIN}: {summary}.", *where_they_were(machine)]
    )


def stopped(lines: Sequence[str], headline: str = "the cell was stopped") -> KeyboardInterrupt:
    error = KeyboardInterrupt(_COLOUR.sub("", "\n".join([headline, *lines])))
    error._render_traceback_ = lambda: [f"{_RED}KeyboardInterrupt{_PLAIN}: {headline}.", *lines]  # type: ignore[attr-defined]
    return error
