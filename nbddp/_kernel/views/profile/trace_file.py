"""Writes all ranks' trace events into one file, in the format that Perfetto opens."""

from __future__ import annotations

import gzip
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

from nbddp._protocol.messages import Profiled

_NAMES = {"together": "communication and waiting", "stalled": "waiting for the GPU"}


def write(reports: Mapping[int, Profiled], nodes: Mapping[int, str]) -> str:
    """In the working directory. Returns its name."""
    lead = min(reports)
    start = reports[lead].ends[0]
    events: list[dict[str, Any]] = []
    for rank, report in reports.items():
        # Two machines' clocks differ, but their ranks end a step together.
        apart = (own - leads for own, leads in zip(report.ends, reports[lead].ends, strict=False))
        events += _events(rank, report, start + (statistics.median(apart) if nodes[rank] != nodes[lead] else 0))
    for number in itertools.count(1):
        name = time.strftime("nbddp-profile-%Y%m%d-%H%M%S") + f"-{number}" * (number > 1) + ".json.gz"
        try:
            with gzip.open(name, "xt", 3, encoding="utf-8") as file:
                file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
            return name
        except FileExistsError:
            continue
    raise AssertionError


def _events(rank: int, report: Profiled, start: float) -> Iterator[dict[str, Any]]:
    """Each process of the rank's, and each of its arrows, gets a number that no other rank's has."""
    numbers: dict[object, int] = {}
    threads: dict[object, int] = {}
    for event in json.loads(gzip.decompress(report.trace)):
        own = event.get("pid")
        if not isinstance(own, int) or event["name"].startswith("process_"):
            continue
        if own not in numbers and event["ph"] != "M":
            numbers[own] = 1000 * (rank + 1) + len(numbers)
            kind = "phases" if own < 0 else "GPU" if own < 64 else "CPU"
            yield {"ph": "M", "name": "process_name", "pid": numbers[own], "args": {"name": f"rank {rank} {kind}"}}
        if own in numbers:
            event.update(pid=numbers[own], ts=round(event["ts"] - start, 3))
            event.update(tid=threads.setdefault((own, event.get("tid")), 1000 * (rank + 1) + len(threads)))
            event.update({"id": event["id"] + (rank << 32)} if isinstance(event.get("id"), int) else {})
            yield event | {"name": _NAMES.get(event["name"], event["name"])}
