"""What a write by the notebook, or by the ranks, means for everybody else.

A write changes what it wrote and no more: one name, one attribute, one key, one tensor. The notebook's writes reach
every rank. A rank's writes are its own, and the lead's (rank 0's, or the lowest of `--on`) are the notebook's too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Set

import msgspec

from nbddp._objects.table import Entry
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules import attributes, cached_answers
from nbddp._rules.ledger import Ledger, Records

Say = Callable[[str], None]
_MADE_OF_PARTS = (Kind.LIST, Kind.DICT, Kind.SET, Kind.BULK, Kind.OBJECT, Kind.TENSOR)


def by_notebook(ledger: Ledger, changed: Mapping[Key, Record], in_notebook: Mapping[Key, Entry], say: Say) -> None:
    """A scan of the notebook has found these changes. `in_notebook` has the objects that it holds."""
    _level_views_of_resized(ledger, changed)
    answers = cached_answers.find(ledger, changed, in_notebook, say)
    lost = [
        key for key, new in changed.items() if _assign(ledger, key, _keeping_wrappers(ledger, key, new, in_notebook))
    ]
    for key, rank, record in answers:
        ledger.set_own(key, rank, record)
    _say_lost(ledger, lost, say)


def parts_assigned(ledger: Ledger, key: Key, parts: Collection[attributes.Part], say: Say) -> None:
    """The notebook has assigned these parts of an object, perhaps the very values that they had."""
    if key in ledger.notebook and _assign(ledger, key, ledger.notebook[key], parts):
        _say_lost(ledger, [key], say)


def overwritten(ledger: Ledger, keys: Set[Key]) -> None:
    """The notebook has written all of these objects, but not the objects that they hold."""
    _level_views_of_resized(ledger, {key: ledger.notebook[key] for key in keys & ledger.notebook.keys()})
    ledger.level(keys)


def by_ranks(
    ledger: Ledger, reports: Mapping[int, Records], lead: int, left_out: Collection[int], bound: Set[str], failed: bool
) -> set[Key]:
    """The ranks have reported a cell's changes. Returns the keys whose value in the notebook is now another.

    `bound` has the names that the cell's code binds.
    """
    led = reports.get(lead, {})
    # To a rank that was left out, the lead's writes are what the notebook's would be.
    kept_apart = [
        (key, rank, ledger.record(key, lead), ledger.record(key, rank))
        for rank in left_out
        for key in ledger.per_rank & led.keys()
    ]
    renewed = ledger.merge(reports, lead, left_out)
    for key, rank, before, own in kept_apart:
        kept = before and own and attributes.merged(before, led[key], own)
        if kept:
            ledger.set_own(key, rank, kept)
    if lead != 0 and lead in reports:  # the notebook sees that rank's values, not rank 0's
        renewed |= ledger.take_from(lead, ledger.reach([*renewed, *bound], lead, names=False), everywhere=False)
    if not failed:  # then the bindings were made, even those of a value that the lead had already
        for name in ledger.per_rank & bound:
            for rank in left_out:
                ledger.set_own(name, rank, ledger.notebook.get(name, ABSENT))
    return renewed


def drop_unpicklable(ledger: Ledger, reports: Mapping[int, Records]) -> set[Key]:
    """An object that can no longer be pickled keeps its last value that could. Takes those out of the reports."""

    def was_whole(key: Key) -> bool:
        return isinstance(key, int) and key in ledger.notebook and ledger.notebook[key].kind is not Kind.OPAQUE

    opaque = (key for records in reports.values() for key, record in records.items() if record.kind is Kind.OPAQUE)
    dropped = set(filter(was_whole, opaque))
    for records in reports.values():
        for key in dropped & records.keys():
            del records[key]
    return dropped


def _assign(ledger: Ledger, key: Key, record: Record, assigned: Collection[attributes.Part] = ()) -> bool:
    """Returns whether a rank has lost more of its own than the notebook wrote."""
    before, was_sharded = ledger.notebook.get(key, ABSENT), ledger.is_sharded(key)
    lost = ledger.assign(key, record, lambda own: attributes.merged(before, record, own, assigned))
    if lost and record.kind is Kind.TENSOR:
        overwritten(ledger, {record.storage})
    is_one_whole = was_sharded or record.traits & (Trait.INCIDENTAL | Trait.PARAMETER)
    return lost and record.kind in _MADE_OF_PARTS and not is_one_whole


def _say_lost(ledger: Ledger, keys: Collection[Key], say: Say) -> None:
    for name in ledger.names_reaching(keys):
        say(
            f"the notebook changed part of `{name}`, whose other parts were each rank's own, and every rank now has "
            "rank 0's. To keep them, make such a change in a %%ddp cell."
        )


def _level_views_of_resized(ledger: Ledger, changed: Mapping[Key, Record]) -> None:
    """A rank's own view of memory that is about to be replaced may not fit the notebook's."""
    resized = {key for key, new in changed.items() if not all(map(new.same_shell, ledger.own_records(key).values()))}
    if resized:
        views = [key for key in ledger.per_rank if _is_view(ledger.notebook.get(key))]
        ledger.level([key for key in views if not resized.isdisjoint(ledger.notebook[key].refs)])


def _keeping_wrappers(ledger: Ledger, key: Key, record: Record, in_notebook: Container[Key]) -> Record:
    """The notebook sees a wrapped model as the plain one. When it edits the holder, the ranks keep their wrapper."""
    on_ranks: dict[Key, list[Key]] = {}  # by the key that the notebook sees, in the order of the old references
    for ref in ledger.notebook.get(key, ABSENT).refs:
        plain = ref
        while plain not in in_notebook and ledger.notebook.get(plain, ABSENT).kind is Kind.WRAPPER:
            plain = ledger.notebook[plain].refs[0]
        on_ranks.setdefault(plain, []).append(ref)
    if all(ref == plain for plain, refs in on_ranks.items() for ref in refs):
        return record
    refs = tuple(on_ranks[ref].pop(0) if on_ranks.get(ref) else ref for ref in record.refs)
    return msgspec.structs.replace(record, refs=refs)


def _is_view(record: Record | None) -> bool:
    return record is not None and record.kind in (Kind.TENSOR, Kind.VIEW)
