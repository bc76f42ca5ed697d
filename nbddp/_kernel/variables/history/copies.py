"""Copies of one rank's values for `nbddp.peek`: from a rank that is running, or from records. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.pool.nodes import Event
from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects.buffers.blobs import Reader
from nbddp._objects.patch import Patch
from nbddp._objects.table import UNBOUND, Namespace, Table
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._protocol.records import RESULT, Key, Kind, Record, decode_changes
from nbddp._usercode.tracking import Located


def from_records(side: NotebookSide, name: str, records_of: Callable[[Key], list[Record]]) -> Any:
    """`records_of` gives the wanted rank's record first, and then the other ranks', of which shards are needed."""
    records: dict[Key, Record] = {}
    pending: list[Key] = [name]
    while pending:
        if (key := pending.pop()) not in records and not _is_code(side, key) and (found := records_of(key)):
            records[key] = found[0]
            pending += (ref for ref in found[0].refs if isinstance(ref, int))
    if name not in records:
        return UNBOUND
    records[RESULT] = records.pop(name)
    shards = [shard for key, record in records.items() if record.kind is Kind.SHARD for shard in records_of(key)]
    reader = side.reader([blob for record in (*records.values(), *shards) for blob in record.blobs], records)
    return _made(side, records, reader, records_of)


def from_rank(side: NotebookSide, name: str, rank: int, cell: int) -> Any:
    """The run's loop still gets every event afterwards."""
    pool, files, answers = side.pool, dict[int, File](), list[m.Returned]()
    node = pool.node_of(rank)
    first = side.store.fresh_numbers()

    def hear(event: Event) -> None:
        if isinstance(event.message, m.Returned) and event.message.cell == -first:
            answers.append(event.message)
            for number in event.message.segments:
                node.link.send(m.GetSegment(number))
        elif isinstance(event.message, m.Segment) and answers and event.message.id in answers[0].segments:
            files[event.message.id] = event.files[0]

    pool.nodes.listeners.append(hear)
    try:
        pool.tell([rank], m.Peek(cell, name, first))
        pool.nodes.wait_aside(lambda: rank not in pool.alive or (answers and len(files) == len(answers[0].segments)))
    finally:
        pool.nodes.listeners.remove(hear)
        if answers and answers[0].segments:
            node.link.send(m.DropSegments(answers[0].segments))
    if not answers or len(files) < len(answers[0].segments):
        raise NbddpError(f"Rank {rank} has ended, so `{name}` cannot be read there. `%ddp wait` says why.")
    if failure := answers[0].failure:
        raise NbddpError(f"`{name}` could not be copied from rank {rank}: {failure.text}")
    if not answers[0].changes:
        return UNBOUND
    changes = decode_changes(answers[0].changes)
    Located.add(changes.locations)
    if any(record.kind is Kind.SHARD for _, record in changes.records):
        raise NbddpError(f"`{name}` is sharded, so no rank has it. Open the run's latest checkpoint with torch.load.")
    return _made(side, dict(changes.records), Reader(changes.inline, changes.places, files), None)


def _is_code(side: NotebookSide, key: Key) -> bool:
    entry = side.table.entries.get(key)
    return bool(entry and entry.record and entry.record.kind in (Kind.CLASS, Kind.FUNCTION))


def _made(side: NotebookSide, records: Mapping[Key, Record], reader: Reader, all_ranks: Any) -> Any:
    """Its classes and functions are the notebook's own."""
    table = Table(Namespace(side.namespace.variables), in_notebook=True)
    for ref in {ref for record in records.values() for ref in record.refs if _is_code(side, ref)} - records.keys():
        table.put(ref, side.table.entries[ref])
    patch = Patch(table, dict(records), reader, None, all_ranks)
    patch.prepare()
    patch.finish(None)
    return table.namespace.get(RESULT)
