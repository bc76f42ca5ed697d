"""Reads torch's flight recorder: which collectives this rank has issued, and which have not finished.

It works from a side thread during a hang. Where a backend keeps no record, the answers are empty.
"""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbddp._worker import accelerator

plain_recv = dist.ProcessGroup.recv


class Operation(NamedTuple):
    group: str
    sequence: int
    #: Such as "all_reduce", or "recv 0<-1".
    name: str
    sizes: str
    pending: bool
    point_to_point: bool
    on_gpu: bool


def _traces(entries: bool) -> list[dict[str, Any]]:
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    return [pickle.loads(dump(entries, False, False)) if dump else {}, accelerator.nccl_trace(entries)]


def operations() -> list[Operation]:
    """Oldest first. A group's name is used again after a recovery, so only its latest incarnation counts."""
    found = []
    for trace in _traces(entries=True):
        entries = trace.get("entries", ())
        latest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
        for entry in entries:
            backend, _, name = entry["profiling_name"].partition(":")
            # gloo never updates `state`, and NCCL retires an entry only some time after it has completed.
            pending = not entry.get("retired", True) and entry["state"] != "completed"
            group, sizes = entry["process_group"][0], str(entry["input_sizes"])
            if entry["pg_id"] == latest[group]:
                p2p = bool(entry.get("is_p2p"))
                found.append(Operation(group, entry["collective_seq_id"], name, sizes, pending, p2p, backend == "nccl"))
    return found


def progress() -> tuple[int, bool]:
    """A number that changes whenever a collective starts or ends, and whether one seems unfinished. This is cheap."""
    counts = [
        (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for trace in _traces(entries=False)
        for status in trace.get("pg_status", {}).values()
    ]
    return hash(tuple(counts)), any(enqueued > completed for enqueued, completed in counts)


def may_have_pending() -> bool:
    on_gpu = [operation for operation in operations() if operation.on_gpu]
    return not on_gpu or any(operation.pending for operation in on_gpu)
