"""What a cell under `--profile` ends with: a picture of a typical step, the verdict, and the trace's name."""

from __future__ import annotations

from collections.abc import Mapping

from nbddp._kernel.views.outlet import Outlet
from nbddp._kernel.views.profile import trace_file, verdict
from nbddp._kernel.views.profile.verdict import PHASES, Step
from nbddp._protocol.messages import Profiled
from nbddp._resources import in_words

_COLOURS = dict(zip(PHASES, ("#e58a00", "#2b87e3", "#7fb8f0", "#23a066", "#b565d8", "#e5484d", "#999"), strict=True))


def show(outlet: Outlet, reports: Mapping[int, Profiled], nodes: Mapping[int, str]) -> None:
    reports = {rank: report for rank, report in sorted(reports.items()) if report.steps}
    if not reports:
        outlet.write("stdout", "Verdict: none, since a profile needs at least two steps of an optimizer.\n")
        return
    steps = verdict.typical(reports)
    memory = {rank: in_words(report.peak_memory) for rank, report in reports.items() if report.peak_memory is not None}
    title = f"A typical step, of {min(len(report.steps) for report in reports.values())} measured"
    if outlet.shell:
        outlet.publish({"text/html": _html(title, steps, memory), "text/plain": _text(title, steps, memory)}, {}, "")
    else:
        outlet.write("stdout", _text(title, steps, memory) + "\n")
    outlet.write("stdout", verdict.verdict(reports) + "\n")
    try:
        outlet.write("stdout", f"Perfetto opens the trace of all ranks: {trace_file.write(reports, nodes)}\n")
    except OSError as error:
        outlet.write("stderr", f"nbddp: the trace could not be written: {error}\n")


def _text(title: str, steps: Mapping[int, Step], memory: Mapping[int, str]) -> str:
    lines = [f"{title}, in ms:"]
    for rank, step in steps.items():
        parts = [f"{name} {1000 * step[phase]:.1f}" for phase, name in PHASES.items()]
        lines.append(f"rank {rank}: " + ", ".join(parts) + (f"; peak GPU memory {memory[rank]}" if memory else ""))
    return "\n".join(lines)


def _html(title: str, steps: Mapping[int, Step], memory: Mapping[int, str]) -> str:
    longest = max(sum(step.values()) for step in steps.values())
    rows = []
    for rank, step in steps.items():
        bars = "".join(
            f'<div title="{name}: {1000 * step[phase]:.1f} ms" style="float:left;height:16px;'
            f'width:{99.9 * step[phase] / longest:.2f}%;background-color:{_COLOURS[phase]}"></div>'
            for phase, name in PHASES.items()
        )
        beside = f"{1000 * sum(step.values()):.1f} ms" + (f" · peak {memory[rank]}" if memory else "")
        rows.append(f'<div>rank {rank}</div><div style="padding-top:2px">{bars}</div><div>{beside}</div>')
    key = " ".join(
        f'<span style="white-space:nowrap"><span style="color:{_COLOURS[phase]}">■</span> {name}</span>&ensp;'
        for phase, name in PHASES.items()
    )
    grid = "display:grid;grid-template-columns:auto 1fr auto;gap:2px 8px;max-width:760px"
    return f'<div style="font:12px/20px sans-serif"><b>{title}</b><div style="{grid}">{"".join(rows)}</div>{key}</div>'
