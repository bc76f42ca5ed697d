"""What every kind of object provides and may ask of the engine; and the simplest kinds, the built-in containers.

Runs wherever objects are scanned or patched. Describing an object never changes it, and equal objects give equal
parts in any process. `fill` can be undone by filling again with what `state_of` gave before.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from nbddp._objects.buffers.blobs import Reader, Source
from nbddp._objects.names import Names
from nbddp._objects.table import Table
from nbddp._protocol.records import Blob, Key, Kind, Record

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NUMBERS, _MOST_MEMBERS = frozenset({bool, int, float}), 200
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


#: All that an object's record depends on but for its references, and the objects that those are to, in order.
Form = tuple[Hashable, Sequence[Any]]


class Scanning(Protocol):
    """What a handler may ask while it describes an object."""

    table: Table
    #: By the id of a container in which its owner keeps open files: what to describe in its place.
    unopened: dict[int, Any]

    @property
    def unsteady(self) -> bool:
        """Whether a thread is running the user's code. Bytes that are read later may then not be those hashed."""

    def knows(self, obj: Any) -> bool:
        """Whether it has a key, from this scan or an earlier one."""

    def once(self, question: Callable[[Any], bool], cls: type) -> bool:
        """The answer is kept for this scan, and no longer: a class can be changed."""

    def differs_by_rank(self, obj: Any) -> bool: ...

    def note_code(self, used: Names) -> None:
        """The object is notebook code, which uses these names."""

    def host_memory(self, address: int, size: int, owner: Any) -> Source: ...

    def gpu_memory(self, storage: Any) -> Source: ...

    def array_around(self, address: int, size: int) -> tuple[Any, int] | None:
        """The known NumPy array whose memory includes these bytes, and their offset in it."""


class Patching(Protocol):
    """What a handler may ask while it makes or fills an object."""

    table: Table
    blobs: Reader
    #: Gives the nearest variable that leads to an object.
    name_of: Callable[[Key], str]

    def overwrite(self, blob: Blob, address: int) -> None:
        """Write a blob over memory that is in use, so that a patch which fails leaves it as it was."""

    def upload(self, blob: Blob, storage: Any, is_new: bool) -> None:
        """Write a blob to a GPU, together with others."""

    def at_end(self, action: Callable[[], object], last: bool = False) -> None:
        """For what cannot be undone, and must not fail. The `last` actions find every object and tensor in place."""

    def device_for(self, storage: Record) -> str: ...

    def move(self, tensor: Any, device: str, then: Callable[[], object] | None = None) -> None:
        """Move its storage at the end, with every known tensor that shares it."""

    def variants(self, record: Record) -> Iterator[tuple[Record, Any]]:
        """Each rank's record of the object being filled, with its state."""

    def tell(self, what: str) -> None:
        """If the patch succeeds, give a notice: the variable that has the object being filled, and then `what`."""


class Handler:
    #: Whether it fills objects from records of the kind OBJECT.
    takes_objects: ClassVar[bool] = False

    def takes(self, cls: type) -> bool:
        """Whether it is for this subclass of the class that it is registered for."""
        return True

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        raise NotImplementedError

    def form(self, obj: Any, scan: Scanning) -> Form | None:
        """A model has thousands of objects of a few dozen forms, and a scan describes only the first of each."""
        return None

    def content(self, obj: Any, scan: Scanning) -> Source:
        """The bulk bytes that its form leaves out, if its record has any. Such an object has no references."""
        raise NotImplementedError

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        raise NotImplementedError

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        """Give `obj` this state. `old` is its present state, or None if it is new."""

    def state_of(self, obj: Any) -> Any:
        """Its present state, in a form that `fill` can put back."""
        return ()

    def refined(self, obj: Any) -> Handler:
        """The handler that fills this instance of its class from a record of the kind OBJECT."""
        return self

    def distrusts(self, obj: Any) -> bool:
        """Whether filling it again runs code that may expect a new object, so that the outcome must be checked."""
        return False

    def adopts_surely(self, obj: Any) -> bool:
        """Whether `adopt` needs no check."""
        return False

    def adopt(self, obj: Any, fresh: Any) -> bool:
        """Make `obj` equal to `fresh`, whose shell is another, if that can be done in place."""
        return False

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        """Its parts, each with the text that follows the object's own path: ".weight", "['lr']"."""
        return ()


def form_of(label: Hashable, members: Sequence[Any], is_referred_to: Callable[[Any], bool]) -> Form | None:
    """If each member is either a plain value or sure to have a record of its own."""
    if len(members) > _MOST_MEMBERS:
        return None
    shape, children = [label], []
    for member in members:
        cls = type(member)
        if (cls is str and member is not argparse.SUPPRESS) or cls is int or member is None:
            shape.append(member)
        elif cls in _NUMBERS or (cls is tuple and _NUMBERS.issuperset(map(type, member))):
            shape.append((repr(member),))  # 1, 1.0 and True are equal, as are the two zeros
        elif is_referred_to(member):
            shape.append(...)
            children.append(member)
        else:
            return None
    return tuple(shape), children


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
    for index, (key, value) in enumerate(tuple(dict.items(mapping))):  # a subclass may load its values on demand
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

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        return Parts(self.kind, None, self.state_of(scan.unopened.get(id(obj), obj)))

    def form(self, obj: Any, scan: Scanning) -> Form | None:
        if id(obj) in scan.unopened or (obj and self.cls is set) or len(obj) > _MOST_MEMBERS:
            return None
        if not obj:  # as most of a module's tables are
            return self.kind, ()
        own = obj.copy()
        return form_of(self.kind, (*own, *own.values()) if self.cls is dict else tuple(own), scan.knows)

    def state_of(self, obj: Any) -> Any:
        if self.cls is dict:
            return items_of(obj.copy())  # a thread may be adding to it
        return in_order(obj) if self.cls is set else tuple(obj)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        return self.cls()

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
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
CONTAINERS: dict[type, Handler] = {list: LIST, dict: DICT, set: SET}
