"""The report of `%%ddp --compare`: text everywhere, and charts too where the front end shows HTML."""

from __future__ import annotations

import html
import math
from typing import Any

from nbddp._kernel.run.run import Result
from nbddp._kernel.views.chart import chart


def show(alone: Result, together: Result, shell: Any) -> None:
    pool = f"{len(together.machine.ranks)} ranks"
    seconds = [max(map(float, run.evidence["@seconds"].values())) for run in (alone, together)]
    samples = [[int(count) for _, count in sorted(run.evidence["@samples"].items())] for run in (alone, together)]
    each = ", ".join(f"rank {rank}: {count}" for rank, count in enumerate(samples[1]))
    lines = [
        f"One rank against {pool}, from the same start. Neither result was kept.",
        f"Largest weight difference: {_largest_difference(alone.weights, together.weights)}",
        f"Samples seen: {samples[0][0]} on one rank; {sum(samples[1])} on {pool} ({each})",
        f"Speed-up: {seconds[0] / seconds[1]:.2f}x ({seconds[0]:.3g} s on one rank, {seconds[1]:.3g} s on {pool})",
    ]
    logged = [name for name in alone.curves if name in together.curves and name != "@loss"]
    names = logged if any("loss" in name.lower() for name in logged) else [*logged, "@loss"]
    curves = {
        name.lstrip("@"): (alone.curves[name], together.curves[name])
        for name in names
        if name in alone.curves and name in together.curves
    }
    lines += (
        f"Last {name}: {one[-1]:.6g} on one rank, {many[-1]:.6g} on {pool}" for name, (one, many) in curves.items()
    )
    print("\n".join(lines), flush=True)
    for name, (one, many) in curves.items() if shell else ():
        drawn = f"<div><b>{html.escape(name)}</b>{chart({'one rank': one, pool: many})}</div>"
        shell.display_pub.publish({"text/html": drawn, "text/plain": f"[{name}: one rank and {pool}]"})


def _largest_difference(one: dict[str, Any], many: dict[str, Any]) -> str:
    shared = [name for name in one if name in many and one[name].shape == many[name].shape and one[name].numel()]
    if not shared:
        return "unknown, as no model is bound to a name when the cell ends"
    gaps = {name: float((one[name] - many[name]).abs().max()) for name in shared}
    worst = max(gaps, key=lambda name: math.inf if math.isnan(gaps[name]) else gaps[name])
    return f"{gaps[worst]:.3g} (in {worst})"
