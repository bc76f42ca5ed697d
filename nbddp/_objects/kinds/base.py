"""What every kind of object provides, and the simplest kinds: the built-in containers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from nbddp._objects.buffers.blobs import Source
from nbddp._protocol.records import Kind, Record

if TYPE_CHECKING:
    from nbddp._objects.patch import Patch
    from nbddp._objects.scan import Scan

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
#: Keys and values, as tuples so that they are pickled in line.
Items = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(slots=True)
class Parts:
    """An object taken apart. `shell` is what it is made from; `state` is what can be put into an existing one."""

    kind: Kind
    shell: Any = None
    state: Any = None
    traits: int = 0
    #: Its bulk bytes. They become the record's first blob.
    content: Source | None = None
    #: Global names that its code uses.
    names: Sequence[str] = ()
    source: str = ""
    #: Objects in the parts that were made just for pickling and have no identity to keep, by id.
    temporaries: dict[int, Any] | None = None
    #: Arrays and containers in the parts are the object's internals, with no identity of their own.
    sealed: bool = False


class Handler:
    #: Whether it fills objects from records of the kind OBJECT.
    takes_objects: ClassVar[bool] = False

    def describe(self, obj: Any, scan: Scan) -> Parts:
        raise NotImplementedError

    def create(self, shell: Any, record: Record, patch: Patch) -> Any:
        raise NotImplementedError

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        """Give `obj` this state. `old` is its present state, or None if it is new."""

    def state_of(self, obj: Any) -> Any:
        """Its present state, in a form that `fill` can put back."""
        return ()

    def adopt(self, obj: Any, fresh: Any) -> bool:
        """Make `obj` equal to `fresh`, whose shell is another, if that can be done in place."""
        return False

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        """Its parts, each with the text that follows the object's own path: ".weight", "['lr']"."""
        return ()


def items_of(mapping: Any) -> Items:
    return tuple(mapping.keys()), tuple(mapping.values())


def as_dict(items: Items) -> dict[Any, Any]:
    return dict(zip(*items, strict=True))


def in_order(members: Iterable[Any]) -> tuple[Any, ...]:
    """A set's members in an order that does not depend on the process's hash seed, where there is one."""
    found = tuple(members)
    kinds = set(map(type, found))
    if kinds == {str} or kinds == {int}:
        return tuple(sorted(found))
    return tuple(sorted(found, key=repr)) if kinds <= ATOMS | {tuple} else found


def indexed(members: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"[{index}]", member) for index, member in enumerate(members) if type(member) not in ATOMS)


def keyed(mapping: Any) -> Iterator[tuple[str, Any]]:
    for index, (key, value) in enumerate(dict.items(mapping)):  # a subclass may load its values on demand
        if type(key) not in ATOMS:
            yield f".keys()[{index}]", key
        if type(value) not in ATOMS:
            yield f"[{key!r:.80}]" if type(key) in ATOMS else f".values()[{index}]", value


def attributes(obj: Any) -> Iterator[tuple[str, Any]]:
    return ((f".{name}", value) for name, value in (own_dict(obj) or {}).items())


def own_dict(obj: Any) -> Any:
    """Its `__dict__` or None, without asking a `__getattr__`, which may raise anything or load something."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None


class Container(Handler):
    def __init__(self, cls: type, kind: Kind) -> None:
        self.cls, self.kind = cls, kind

    def describe(self, obj: Any, scan: Scan) -> Parts:
        return Parts(self.kind, None, self.state_of(obj))

    def state_of(self, obj: Any) -> Any:
        return items_of(obj) if self.cls is dict else in_order(obj) if self.cls is set else tuple(obj)

    def create(self, shell: Any, record: Record, patch: Patch) -> Any:
        return self.cls()

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        refill(obj, as_dict(state) if self.cls is dict else state)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        return keyed(obj) if self.cls is dict else indexed(obj)


def refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    else:
        container.clear()
        container.update(content)


LIST, DICT, SET = Container(list, Kind.LIST), Container(dict, Kind.DICT), Container(set, Kind.SET)
