"""An answer that the notebook has worked out from rank 0's data, and cached, must not become every rank's.

After `metric.compute()` in a plain cell, the same call on the ranks has to compute again.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping

from nbddp._objects.table import Entry
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules import attributes
from nbddp._rules.ledger import EVERY, Ledger

#: By a library's module, the attributes in which its classes cache an answer. A framework's file adds its own.
KNOWN: dict[str, tuple[str, ...]] = {}


def find(
    ledger: Ledger, changed: Mapping[Key, Record], in_notebook: Mapping[Key, Entry], say: Callable[[str], None]
) -> list[tuple[Key, int, Record]]:
    """Before the ledger takes the notebook's changes: the records that ranks are to have in their place.

    An attribute that only looks like a cache is a guess. It goes to the ranks, with a notice.
    """
    found = []
    for key, after in changed.items() if ledger.per_rank else ():
        before = ledger.notebook.get(key, ABSENT)
        if before.kind is not Kind.OBJECT or key not in in_notebook:
            continue
        filled = attributes.filled_in(before, after)
        if not filled or ledger.per_rank.isdisjoint(below := ledger.reach([key], EVERY, names=False)):
            continue
        caches = [name for name in filled if _is_cache(type(in_notebook[key].obj), name)]
        without = attributes.merged(before, before, after, [(attributes.ATTRIBUTE, name) for name in caches])
        if caches and without:
            for rank in ledger.ranks:
                found.append(
                    (key, rank, attributes.merged(before, without, ledger.record(key, rank) or before) or without)
                )
        elif private := [name for name in filled if name.startswith("_") or name in caches]:
            parts = (ledger.notebook.get(part, ABSENT) for part in below)
            is_model = any(part.traits & Trait.PARAMETER or part.kind is Kind.SHARD for part in parts)
            for name in () if is_model else ledger.names_reaching([key]):
                say(
                    f"the notebook set `{private[0]}` in `{name}`, which differs by rank. If that is a cached answer, "
                    f"every rank now has rank 0's: use `{name}` only in %%ddp cells."
                )
    return found


def _is_cache(cls: type, name: str) -> bool:
    of_library = any(name in KNOWN.get(base.__module__, ()) for base in cls.__mro__)
    return of_library or isinstance(inspect.getattr_static(cls, name, None), functools.cached_property)
