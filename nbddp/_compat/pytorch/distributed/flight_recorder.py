"""Reads torch's flight recorder: which collectives this rank has issued, and which have not finished.

Runs on a rank, and works from a side thread during a hang. Where a backend keeps no record, the answers are empty.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import re
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbddp._compat.features import Feature
from nbddp._compat.pytorch import cuda
from nbddp._compat.pytorch.distributed import c10d

#: Every rank must give these the same number of elements. The keys are the ways in which NCCL's record spells them.
_SIZED_ALIKE = {
    **{name: name for name in ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")},
    **{f"_{name}_base": name for name in ("all_gather", "reduce_scatter")},
}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_MOST_ROOTS = 1024
#: By group and number. The record leaves a collective's root out.
_roots: OrderedDict[tuple[str, int], int] = OrderedDict()
_first_record = 0


class Operation(NamedTuple):
    group: str
    sequence: int
    #: Such as "all_reduce" or "recv".
    name: str
    pending: bool
    point_to_point: bool = False
    on_gpu: bool = False
    #: All that the ranks must agree on, in words: "broadcast of 4 Float from root 0".
    call: str = ""
    #: The GPU has got this far. Until then, the rank waits for its own earlier work and not for another rank.
    reached: bool = True
    shapes: tuple[tuple[int, ...], ...] = ()
    #: For one send or receive on a GPU: the other side's number in the group.
    peer: int | None = None


class Progress(NamedTuple):
    #: Changes whenever a collective starts or ends.
    mark: int
    #: One that the host waits in seems unfinished.
    on_host: bool
    #: The GPU seems to be inside one. Sends and receives are counted apart and upset this, so it is only a statistic.
    on_gpu: bool


def _note_root(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    """For NCCL, which takes ranks that disagree on a root without a word. Before the call: a stop may land after it."""
    if args and hasattr(args[-1], "rootRank") and any(tensor.is_cuda for tensor in c10d.tensors_in(args)):
        issued = c10d.collectives_issued(group)
        if issued is not None:
            _roots[group.group_name, issued + 1] = args[-1].rootRank
        if len(_roots) > _MOST_ROOTS:
            _roots.popitem(last=False)
    return original(group, *args, **kwargs)


HOST_RECORD = Feature(
    "Reading gloo's flight recorder",
    "torch",
    "a deadlock over gloo is not diagnosed, and a cell does not wait for its asynchronous collectives",
    needs=["torch._C._distributed_c10d:_dump_fr_trace"],
)
NCCL_RECORD = Feature(
    "Reading NCCL's flight recorder",
    "torch",
    "deadlocks and mismatched collectives on GPUs are not found, and an abort loses what the cell did on the GPU",
    probe=lambda: not dist.is_nccl_available() or hasattr(torch._C._distributed_c10d, "_dump_nccl_trace"),
)
ROOTS = Feature(
    "Comparing the roots of collectives",
    "torch",
    "ranks that disagree on a root over NCCL are found only by `--strict`",
    patches={f"{c10d.GROUP}.{name}": _note_root for name in _ROOTED},
)


def begin_generation() -> None:
    """The groups are about to be made anew, and what the old ones left unfinished no longer counts."""
    global _first_record
    _roots.clear()
    entries = _gpu_trace(entries=True).get("entries", ())
    _first_record = max((entry["record_id"] + 1 for entry in entries), default=0)


def _host_trace(entries: bool) -> dict[str, Any]:
    return _dump("_dump_fr_trace", entries) if HOST_RECORD.holds else {}


def _gpu_trace(entries: bool) -> dict[str, Any]:
    with cuda.looking() as allowed, contextlib.suppress(RuntimeError):  # it queries events
        if allowed and dist.is_nccl_available() and NCCL_RECORD.holds:
            return _dump("_dump_nccl_trace", entries)
    return {}


def _dump(function: str, entries: bool) -> dict[str, Any]:
    """Without stacks, which take seconds, and with the entries that have finished."""
    return dict(pickle.loads(getattr(torch._C._distributed_c10d, function)(entries, False, False)))


def operations() -> list[Operation]:
    """Oldest first, for each backend."""
    on_host = []
    for entry in _of_live_groups(_host_trace(entries=True)):
        group, name = entry["process_group"][0], entry["profiling_name"].partition(":")[2]
        pending = not entry.get("retired", True)  # gloo never updates `state`
        on_host.append(Operation(group, entry["collective_seq_id"], name, pending, entry["is_p2p"], call=name))
    return on_host + gpu_operations()


def gpu_operations() -> list[Operation]:
    # A coalesced call leaves an entry for each of its parts, which stay unfinished for ever, and then one for the
    # whole. They share their numbers.
    calls: dict[tuple[int, int, int], list[dict[str, Any]]] = {}
    for entry in _of_live_groups(_gpu_trace(entries=True)):
        if entry["record_id"] >= _first_record:
            calls.setdefault((entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]), []).append(entry)
    return [_gpu_operation(entries[0], entries[-1]) for entries in calls.values()]


def _of_live_groups(trace: dict[str, Any]) -> list[dict[str, Any]]:
    """A group's name is used again after a recovery, so only its latest incarnation counts."""
    entries = trace.get("entries", ())
    latest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
    return [entry for entry in entries if entry["pg_id"] == latest[entry["process_group"][0]]]


def _gpu_operation(first: dict[str, Any], whole: dict[str, Any]) -> Operation:
    group, sequence = whole["process_group"][0], whole["collective_seq_id"]
    spelt = (first if first["is_p2p"] else whole)["profiling_name"].partition(":")[2]
    spelt, _, ends = spelt.partition(" ")  # as in "recv 0<-1"
    name = call = "barrier" if spelt.endswith("barrier") else _SIZED_ALIKE.get(spelt, spelt.lower())
    shapes = tuple(map(tuple, first["output_sizes"]))
    if spelt in _SIZED_ALIKE:
        call += f" of {sum(map(math.prod, shapes))} {'/'.join(set(whole['output_dtypes']))}"
    if name in _ROOTED and (root := _roots.get((group, sequence))) is not None:
        call += f" with root {root}"
    peer = re.search(r"\d+$", ends) if first is whole else None
    return Operation(
        group,
        sequence,
        name,
        pending=whole["state"] != "completed",  # after a peer's error it is retired, though its kernel still waits
        point_to_point=first["is_p2p"],
        on_gpu=True,
        call=call,
        reached=whole["state"] != "scheduled" or os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "0",
        shapes=shapes,
        peer=int(peer[0]) if peer else None,
    )


def progress() -> Progress:
    """This is cheap, unlike reading the operations."""
    host, gpu = _counts(_host_trace(entries=False)), _counts(_gpu_trace(entries=False))
    return Progress(
        hash((host, gpu)),
        any(enqueued > completed for enqueued, _, completed in host),
        any(enqueued > completed < started for enqueued, started, completed in gpu),
    )


def _counts(trace: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    stages = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
    return tuple(tuple(int(status[stage]) for stage in stages) for status in trace.get("pg_status", {}).values())
