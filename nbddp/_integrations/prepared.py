"""The kind of what a framework's `prepare` or `setup` returns. The ranks keep it, and the notebook sees what went in.

Runs wherever objects are scanned or patched. A prepared loader yields one rank's share, so it must never stand in for
the whole loader in a plain cell.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nbddp import _host
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning
from nbddp._objects.relink import relink
from nbddp._protocol.records import Kind, Trait

#: For each prepared object: its original, and who prepared it.
_origins: weakref.WeakKeyDictionary[Any, tuple[Any, weakref.ref[Any]]] = weakref.WeakKeyDictionary()
#: On a new rank: the originals that took their prepared form's place and are not prepared again yet, with their names.
_unprepared: dict[int, str] = {}


@dataclass(eq=False)
class Vacancy:
    """Holds the key of a prepared object that went with its rank."""

    original: Any


def note(prepared: Any, original: Any, owner: Any) -> None:
    _unprepared.pop(id(original), None)
    if prepared is not original:
        _origins[prepared] = (original, weakref.ref(owner))


def for_owner(obj: Any, owner: Any) -> Any:
    """What `owner` should prepare: if another one has prepared `obj`, the original, which is what the notebook has."""
    origin = next((origin for made, origin in _origins.items() if made is obj), None)  # `obj` may be anything
    return origin[0] if origin and origin[1]() is not owner else obj


def vacancy(original: Any, patch: Patching) -> Vacancy:
    """What a new rank makes of a prepared object's record. Whatever holds it ends up with the original."""
    placeholder = Vacancy(original)

    def give_way() -> None:
        key = patch.table.keys[id(placeholder)]
        _unprepared[id(original)] = patch.name_of(key)
        relink([(placeholder, original)], patch.table)

    patch.at_end(give_way, last=True)
    return placeholder


def tell_of_vacancies() -> None:
    """At the end of a cell, which has had its chance to prepare them again."""
    if _unprepared:
        names = ", ".join(f"`{name}`" for name in sorted(set(_unprepared.values())))
        _host.current.notice(
            f"what Accelerate or Fabric had prepared in {names} went with the ranks that were replaced, so this cell "
            "had the plain objects, which are neither split nor synchronised. Prepare them again."
        )
        _unprepared.clear()


class Prepared(Handler):
    """`attribute` holds the original. A loader is made anew and holds none, so its original is the one from `note`."""

    def __init__(self, attribute: str = "") -> None:
        self._attribute = attribute

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        if scan.table.in_notebook:
            raise TypeError("it was prepared in a plain cell, for one process, so each rank would train alone")
        if not self._attribute and obj not in _origins:
            raise TypeError("it yields one rank's share of the batches")
        original = getattr(obj, self._attribute) if self._attribute else _origins[obj][0]
        return Parts(Kind.WRAPPER, (original, vacancy, None), traits=Trait.TRAINABLE)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return [(f".{self._attribute}", getattr(obj, self._attribute))] if self._attribute else []


KINDS: dict[str, Handler] = {"nbddp.Vacancy": Prepared("original")}
