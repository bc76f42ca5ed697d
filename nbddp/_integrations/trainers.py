"""Kinds for trainers, accelerators and their settings: objects that are set up for one process's place in the world.

Runs wherever they are scanned or patched. That set-up never travels. One made on the ranks stays there, and the
notebook gets a summary: the parts that people read afterwards. One made in a plain cell is copied to the ranks, where
it joins their group before the cell runs.
"""

from __future__ import annotations

import enum
import logging
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from nbddp import _host
from nbddp._errors import NbddpError
from nbddp._objects.kinds.base import Handler, Patching
from nbddp._objects.kinds.instances import NEW, Objects, WithTraits
from nbddp._protocol.records import Record, Trait

_log = logging.getLogger(__name__)


class Stage(enum.IntEnum):
    """The order of joining: settings before the states that making them resets, and those before what uses both."""

    SETTINGS = enum.auto()
    PROCESS_STATE = enum.auto()
    TRAINING_STATE = enum.auto()
    STEP_STATE = enum.auto()
    TRAINER = enum.auto()


class Join(NamedTuple):
    """How a rank fits an object from a plain cell to its group."""

    fit: Callable[[Any], None]
    stage: Stage = Stage.TRAINER


#: On a rank: what has come from the notebook and has yet to join.
_arrivals: list[tuple[Join, Any]] = []


def _note_arrival(join: Join | None, obj: Any, patch: Patching) -> None:
    if join and not patch.table.in_notebook:
        patch.at_end(lambda: _arrivals.append((join, obj)))


def join_arrivals() -> None:
    _arrivals.sort(key=lambda arrival: arrival[0].stage)
    while _arrivals:
        join, obj = _arrivals[0]
        _log.debug("fitting a %s from the notebook to the group", type(obj).__name__)
        join.fit(obj)
        del _arrivals[0]  # only now: if joining failed, the next cell must not find it set up for one process


def _on_a_rank() -> bool:
    return _host.current.device is not None


class Summary:
    """What can be read of an object that is on the ranks. Any other use says where the object is."""

    def __repr__(self) -> str:
        return f"<{self._why()}>"

    def _why(self) -> str:
        kind = vars(self).get("_kind", "object")
        if _on_a_rank():
            return f"This {kind} was lost when the ranks restarted, or was made on another rank. Make it again."
        parts = ", ".join(name for name in vars(self) if not name.startswith("_"))
        return f"This {kind} is on the ranks: use it in a %%ddp cell." + (f" Here it has: {parts}." if parts else "")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # displays and debuggers probe for these
            raise AttributeError(name)
        raise NbddpError(self._why())

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NbddpError(self._why())


class _Rest:
    """The remainder of a summarised object. It is opaque, which tells both sides that it may use or change anything."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("it is set up for one rank")


class Trainers(WithTraits):
    """`parts` names what the summary has, each with the way to it from the object: "model.config"."""

    def __init__(self, parts: Mapping[str, str], join: Join | None = None, summary: type[Summary] = Summary) -> None:
        super().__init__(Trait.TRAINABLE)
        self._ways, self._join, self._summary = parts, join, summary
        self._rests: weakref.WeakKeyDictionary[Any, _Rest] = weakref.WeakKeyDictionary()

    def reduced(self, obj: Any) -> Any:
        if not _on_a_rank():
            return super().reduced(obj)
        rest = self._rests.setdefault(obj, _Rest())
        return NEW, (self._summary,), {**self._parts(obj), "_kind": type(obj).__name__, "_rest": rest}

    def _parts(self, obj: Any) -> dict[str, Any]:
        parts = {}
        for name, way in self._ways.items():
            try:
                parts[name] = operator.attrgetter(way)(obj)
            except AttributeError:  # another release keeps it elsewhere, and the summary says what it has
                continue
        return parts

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if patch.table.in_notebook or old is None:  # a rank's own is never overwritten
            super().fill(obj, state, record, patch, old)
        if old is None:
            _note_arrival(self._join, obj, patch)

    def adopt(self, obj: Any, fresh: Any) -> bool:
        return False

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        if not _on_a_rank():
            return super().children(obj)
        return [(f".{name}", part) for name, part in self._parts(obj).items()]


class PartlyOwn(Objects):
    """Objects that travel but for the attributes in `own`, which each process keeps to itself.

    `own` gives each one's value in a process that has not set it, or `...` if it is then to be absent.
    """

    def __init__(self, own: Mapping[str, Any], join: Join | None = None) -> None:
        self._own, self._join = own, join

    def reduced(self, obj: Any) -> Any:
        value: list[Any] = [*super().reduced(obj), None]
        make, args, state, *rest = value
        if type(state) is dict:
            state = {name: part for name, part in state.items() if name not in self._own}
        return make, args, state, *rest

    def traits(self, obj: Any) -> int:
        return 0

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        super().fill(obj, state, record, patch, old)
        for name, value in self._own.items():
            if value is not ...:
                vars(obj).setdefault(name, value)
        if old is None:
            _note_arrival(self._join, obj, patch)


#: For objects that are expected to differ a little by rank, and so get no notice for it.
PART_OF_TRAINING = WithTraits(Trait.TRAINABLE)
KINDS: dict[str, Handler] = {"nbddp.Summary": PART_OF_TRAINING}
