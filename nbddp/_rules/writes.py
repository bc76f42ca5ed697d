"""What a write by the notebook, or by the ranks, means for everybody else.

A write changes what it wrote and no more: one name, one attribute, one key, one tensor. The notebook's writes reach
every rank. A rank's writes are its own, and the lead's (rank 0's, or the lowest of `--on`) are the notebook's too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Set

import msgspec

from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules import attributes
from nbddp._rules.ledger import EVERY, Ledger, Records

Say = Callable[[str], None]


def by_notebook(ledger: Ledger, changed: Mapping[Key, Record], in_notebook: Container[Key], say: Say) -> None:
    """A scan of the notebook has found these changes. `in_notebook` has the keys of the objects that it holds."""
    _level_views_of_resized(ledger, changed)
    for key, record in changed.items():
        _assign(ledger, key, _keeping_wrappers(ledger, key, record, in_notebook), (), say)


def attributes_assigned(ledger: Ledger, key: Key, names: Collection[str], say: Say) -> None:
    """The notebook has assigned these attributes or keys of an object, perhaps the very values that they had."""
    if names and key in ledger.per_rank and key in ledger.notebook:
        _assign(ledger, key, ledger.notebook[key], names, say)


def name_assigned(ledger: Ledger, name: str) -> None:
    """The notebook has bound a name to an object that the ranks know, so their own versions of it give way."""
    # `best = model` must leave each rank its BatchNorm statistics, unless a resize has left no other way out.
    stop = None if ledger.has_parked else lambda record: record.traits & Trait.TRAINABLE
    ledger.level(ledger.reach([name], EVERY, names=False, stop=stop))


def contents_assigned(ledger: Ledger, key: Key, deep: bool) -> None:
    """The notebook has written into an object. `deep`: into all that it holds, as `load_state_dict` does."""
    # The values of a tensor or a view are in the memory that it refers to.
    deep = deep or _is_view(ledger.notebook.get(key))
    ledger.level(ledger.reach([key], EVERY, names=False) if deep else [key])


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


def _assign(ledger: Ledger, key: Key, record: Record, assigned: Collection[str], say: Say) -> None:
    before, owns = ledger.notebook.get(key), dict(ledger.own_records(key))
    ledger.assign(key, record)
    if before is None:
        return
    for rank, own in owns.items():
        if kept := attributes.merged(before, record, own, assigned):
            ledger.set_own(key, rank, kept)
        elif lost := [item for item in attributes.overwritten(before, record, own) if str(item) not in assigned]:
            name = next(iter(ledger.names_reaching([key])), "a variable")
            say(
                f"the notebook changed a dict in `{name}`, so every rank now has all of it, with rank 0's value for "
                f"{', '.join(sorted(map(repr, lost))[:5])}."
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
