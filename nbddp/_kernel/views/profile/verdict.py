"""A typical step on each rank, and the largest loss in it. Pure functions of what the ranks measured."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping

from nbddp._kernel.run import places
from nbddp._protocol.messages import Profiled

PHASES = {
    "data": "waiting for data",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "communication": "communication",
    "waiting": "waiting for a later rank",
    "rest": "the rest",
}
#: A smaller share of the step is not worth a change. Code outside the model has its own work to do.
_WORTH_IT, _MOSTLY = 0.2, 0.45
Step = dict[str, float]


def typical(reports: Mapping[int, Profiled]) -> dict[int, Step]:
    """Means, since a loader's workers deliver in bursts. Whoever waits least in a step waits only for the wire."""
    kept = _ordinary(reports)
    wire = [min(report.steps[step].get("together", 0) for report in reports.values()) for step in kept]
    found = {}
    for rank, report in reports.items():
        step = {phase: statistics.fmean(report.steps[n].get(phase, 0) for n in kept) for phase in (*PHASES, "together")}
        step["communication"] = statistics.fmean(wire) * (len(reports) > 1)
        step["waiting"] = max(step.pop("together") - statistics.fmean(wire), 0)
        found[rank] = step
    return found


def _ordinary(reports: Mapping[int, Profiled]) -> list[int]:
    """The steps that all have measured, less one or two that had an epoch's end or a validation in them."""
    lengths = [
        max(sum(step.values()) for step in alike) for alike in zip(*(r.steps for r in reports.values()), strict=False)
    ]
    long = {step for step, length in enumerate(lengths) if length > 4 * statistics.median(lengths)}
    return [step for step in range(len(lengths)) if step not in long or len(long) > 2]


def verdict(reports: Mapping[int, Profiled]) -> str:
    steps = typical(reports)
    length = statistics.fmean(sum(step.values()) for step in steps.values())
    least = {phase: min(step[phase] for step in steps.values()) for phase in PHASES}
    stall, stalled_at = _stall(reports, steps)
    losses = {
        "the loader is too slow. Give it more `num_workers`, or do less for each sample": least["data"],
        _lateness(reports): max(step["waiting"] for step in steps.values()),
        "the step is too small for its gradients, which take longer to send than they can be overlapped. Use a larger "
        "batch, or accumulate gradients under `no_sync()`": least["communication"],
        f"the host synchronises with the GPU in each step, at {stalled_at}. Keep values on the GPU, as "
        "`nbddp.log` does, and read them less often": stall,
    }
    if least["rest"] - stall > _MOSTLY * length:
        lines = sum((_lines(report.lines) for report in reports.values()), Counter[str]())
        losses[f"most of the step is outside the model. Its slowest line is {_first(lines)}"] = least["rest"] - stall
    cause, loss = max(losses.items(), key=lambda item: item[1])
    faster = f"the step could be up to {length / max(length - loss, length / 100):.1f} times as fast"
    if loss < _WORTH_IT * length:
        return f"Verdict: nothing is wrong. With no waiting at all, {faster}."
    return f"Verdict: {cause}. That costs {loss / length:.0%} of the time, so {faster}."


def _lateness(reports: Mapping[int, Profiled]) -> str:
    kept = _ordinary(reports)
    last = Counter(min(reports, key=lambda rank: reports[rank].steps[step].get("together", 0)) for step in kept)
    waits = {rank: sum(report.steps[step].get("together", 0) for step in kept) for rank, report in reports.items()}
    late, early = min(waits, key=waits.__getitem__), max(waits, key=waits.__getitem__)
    mean_of_last = sum(min(r.steps[step].get("together", 0) for r in reports.values()) for step in kept)
    if waits[late] - mean_of_last > 0.5 * (waits[early] - mean_of_last) and last[late] < 0.8 * len(kept):
        return "the ranks take turns at being late. Give them batches of equal cost, such as by grouping by length"
    line = _first(_lines(reports[late].lines) - _lines(reports[early].lines))
    return f"rank {late} is late, at {line}. Share that work among the ranks, or do it less often"


def _stall(reports: Mapping[int, Profiled], steps: Mapping[int, Step]) -> tuple[float, str]:
    """What the GPU idles through because the host, which waited for it, is not ahead."""
    rank, report = min(reports.items())
    blocked = statistics.fmean(step.get("stalled", 0) for step in report.on_host)
    busy = statistics.fmean(step.get("rest", 0) for step in report.on_host)
    return min(blocked, busy, steps[rank]["rest"]), _first(_lines(report.stalls))


def _lines(lines: list[tuple[str, int, str, float]]) -> Counter[str]:
    return Counter({f"{places.name_of(file)}:{line} `{code[:80]}`": seconds for file, line, code, seconds in lines})


def _first(lines: Counter[str]) -> str:
    return lines.most_common(1)[0][0] if lines else "no single line"
