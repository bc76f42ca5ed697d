"""What plain code may have written with no way to see it, as a function that sets `state["n"] = 0` may.

These are guesses, so they change nothing. The next `%%ddp` cell that reads such a value, if it still differs by rank,
says so once.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from types import CodeType

from nbddp._objects.names import steps_of
from nbddp._protocol.records import ABSENT, Key, Kind, Trait
from nbddp._rules import attributes
from nbddp._rules.attributes import ATTRIBUTE, ITEM, Part
from nbddp._rules.ledger import EVERY, Ledger

#: Methods of Python's containers and of arrays that can leave rank 0's as it was, and would change another rank's.
WRITING = frozenset({"clear", "fill", "update", "setdefault", "pop", "add", "discard", "sort", "reverse"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ANY_ITEM: Part = (ITEM, ...)


@dataclass
class Stores:
    """What a function's code stores, apart from into objects that it has made itself."""

    globals: set[str] = field(default_factory=set)
    #: Those that it has assigned whenever it returns. `n += 1` goes on from each rank's own value, and is not one.
    sure_globals: set[str] = field(default_factory=set)
    parts: set[Part] = field(default_factory=set)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(code: CodeType) -> Stores:
        steps, found = list(steps_of(code)), Stores()
        read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        found.globals = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        if _JUMPS.isdisjoint(step.opcode for step in steps) and not any("YIELD" in step.opname for step in steps):
            found.sure_globals = found.globals - read
        pairs = list(itertools.pairwise(steps))
        made = {b.argval for a, b in pairs if b.opname == "STORE_FAST" and a.opname.startswith(("BUILD", "CALL"))}
        root = None  # the variable that the latest `a.b[0]` began with
        for before, step in pairs:
            if step.opname == "STORE_ATTR" and root not in made:
                found.parts.add((ATTRIBUTE, step.argval))
            elif step.opname == "STORE_SUBSCR" and root not in made:
                found.parts.add((ITEM, before.argval) if before.opname == "LOAD_CONST" else _ANY_ITEM)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in ("clear", "fill") and root not in made:
                found.parts.add(_ANY_ITEM)
            elif step.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")) and before.argval not in made:
                root = step.argval
        for inner in (Stores.of(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
            found.globals |= inner.globals
            found.parts |= inner.parts
        return found


def names_other_objects(ledger: Ledger, name: str) -> bool:
    """Whether on some rank it stands for another object, rather than for that rank's version of the notebook's."""
    here, of_pools = set(ledger.notebook.get(name, ABSENT).refs), ledger.own_at_any_size(name)
    return bool(here) and any(own.kind is not Kind.ABSENT and not here.issubset(own.refs) for own in of_pools)


class Doubts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._keys: set[Key] = set()
        #: What a write through such a name may have hit, or missed. It need not differ by rank.
        self._mistaken: set[Key] = set()
        #: Those of them that were named only as a part of something. A variable that is one is yet to be named.
        self._unnamed: set[Key] = set()

    def add(self, key: Key) -> None:
        self._keys.add(key)

    def consider(
        self,
        keys: Iterable[Key],
        functions: Iterable[CodeType],
        called: Collection[str],
        is_watched: Callable[[Key], bool],
    ) -> None:
        """After a cell that could get at these objects, and run these functions and the methods that are `called`."""
        ledger, stores = self._ledger, list(map(Stores.of, functions))
        self._keys.update(filter(ledger.is_apart, (name for found in stores for name in found.globals)))
        parts = {part for found in stores for part in found.parts}
        for key in filter(ledger.is_apart, keys) if parts or "zero_grad" in called else ():
            record = ledger.notebook.get(key, ABSENT)
            unseen = {part for part in parts if part[0] == ITEM or not is_watched(key)}
            if record.kind is Kind.TENSOR:
                if "zero_grad" in called and record.traits & Trait.PARAMETER:
                    self.add(key)
            elif unseen and key not in ledger.per_rank:  # it differed in a pool of another size
                self.add(key)
            elif unseen and isinstance(key, int) and record.kind is not Kind.STORAGE:
                for apart in (attributes.differing(record, own) for own in ledger.own_records(key).values()):
                    if apart is None or record.kind is Kind.LIST:
                        apart = {part for part in unseen if part[0] == ITEM and not isinstance(part[1], str)}
                    if not unseen.isdisjoint([*apart, *((sort, ...) for sort, _ in apart)]):
                        self.add(key)

    def consider_names(self, keys: Iterable[Key]) -> None:
        """After a cell that writes into objects. A name may stand for another object on some rank, which it misses."""
        ledger = self._ledger
        for name in (key for key in keys if isinstance(key, str) and names_other_objects(ledger, key)):
            self.add(name)
            refs = [ref for record in (ledger.notebook[name], *ledger.own_at_any_size(name)) for ref in record.refs]
            self._mistaken |= ledger.reach(refs, EVERY, names=False)

    def drop(self, keys: Iterable[Key]) -> None:
        """The ranks have written these since."""
        self._keys.difference_update(keys)

    def take(self, names: Iterable[str]) -> list[str]:
        """Those of the variables that a doubt is on. Each doubt is given once."""
        ledger = self._ledger
        self._keys = set(filter(ledger.is_apart, self._keys))
        if not (self._keys or self._mistaken or self._unnamed):
            return []
        doubted = (self._keys & ledger.per_rank) | self._mistaken
        held = {name: {ref for record in ledger.variants(name) for ref in record.refs} for name in sorted(names)}
        below = {name: ledger.reach([name], EVERY, names=False) & doubted for name in held if doubted}
        found = [name for name, objects in held.items() if below.get(name) or objects & self._unnamed]
        self._unnamed.update(*(keys & self._mistaken for keys in below.values()))
        self._unnamed.difference_update(*held.values())
        self._mistaken.difference_update(*below.values())
        self._keys.difference_update(*below.values())
        return found
