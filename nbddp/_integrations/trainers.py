"""Trainers, accelerators and their settings: framework objects that are set up for one process's place in the world.

That set-up never travels. One made on the ranks stays there, and the notebook gets an outline: the parts that people
read afterwards. One made in a plain cell is copied to the ranks, which fit it to their group before the cell runs.
No framework is imported here; classes are known by name.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from nbddp import _host
from nbddp._errors import NbddpError
from nbddp._integrations import prepared
from nbddp._objects.kinds.base import Handler
from nbddp._objects.kinds.instances import NEW, Objects
from nbddp._protocol.records import Record, Trait

if TYPE_CHECKING:
    from nbddp._objects.patch import Patch

#: On a rank: what has come from the notebook and is not yet fitted to the group, by the name of its stock class.
arrivals: list[tuple[str, Any]] = []

#: For each part of an outline, the way to it. Some of Lightning's public properties would start a collective.
_OUTLINES: dict[str, dict[str, str]] = {
    "lightning.Trainer": {
        **{name: name for name in ("lightning_module", "global_step", "current_epoch", "max_epochs", "interrupted")},
        **{name: name for name in ("state", "checkpoint_callback", "early_stopping_callback", "default_root_dir")},
        **{f"{name}_metrics": f"_logger_connector._{name}_metrics" for name in ("callback", "logged", "progress_bar")},
        **{name: name for name in ("world_size", "optimizers")},
        "model": "lightning_module",
    },
    "lightning.Fabric": {"world_size": "world_size"},
    "transformers.Trainer": {name: name for name in ("model", "model_wrapped", "args", "state", "optimizer")},
    # Nothing here may change when a plain cell's object joins the group, so that the notebook keeps its own.
    "accelerate.Accelerator": {},
    "accelerate.AcceleratorState": {},
    "accelerate.GradientState": {},
    "accelerate.PartialState": {},
}
#: The attributes that each process keeps to itself, with their values in one that has not set them.
_OWN: dict[str, dict[str, Any]] = {
    "transformers.TrainingArguments": {"distributed_state": None, "_setup_devices": ..., "_n_gpu": ...},
    "lightning.LightningDataModule": {"trainer": None},
}
_PACKAGES = {"pytorch_lightning": "lightning", "lightning_fabric": "lightning"}


def stock_name(cls: type, among: Mapping[str, object]) -> str | None:
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if (name := f"{_PACKAGES.get(package, package)}.{base.__name__}") in among:
            return name
    return None


def handler_for(cls: type) -> Handler | None:
    if cls is Outline:
        return _PART_OF_TRAINING
    name = stock_name(cls, _HANDLERS)
    return _HANDLERS[name] if name else None


class Outline:
    """What can be read of an object that is on the ranks. Any other use says where the object is."""

    def __repr__(self) -> str:
        return f"<{self._why()}>"

    def _why(self) -> str:
        kind = vars(self).get("_kind", "object")
        if _host.current.device is not None:
            return f"This {kind} was lost when the ranks restarted, or was made on another rank. Make it again."
        parts = ", ".join(name for name in vars(self) if not name.startswith("_"))
        return f"This {kind} is on the ranks: use it in a %%ddp cell." + (f" Here it has: {parts}." if parts else "")

    def __getattr__(self, name: str) -> Any:
        if name == "unwrap_model" and vars(self).get("_kind") == "Accelerator" and _host.current.device is None:
            return lambda model, *args, **kwargs: model  # the notebook has the plain model already
        if name.startswith("_"):  # displays and debuggers probe for these
            raise AttributeError(name)
        raise NbddpError(self._why())

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NbddpError(self._why())


class _Rest:
    """The remainder of an outlined object. It is opaque, which tells both sides that it may use or change anything."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("it is set up for one rank")


class _PartOfTraining(Objects):
    def traits(self, obj: Any) -> int:
        return Trait.TRAINABLE


class _Engines(_PartOfTraining):
    def __init__(self, name: str) -> None:
        self._name = name
        self._rests: weakref.WeakKeyDictionary[Any, _Rest] = weakref.WeakKeyDictionary()

    def reduced(self, obj: Any) -> Any:
        if _host.current.device is None:
            return super().reduced(obj)
        rest = self._rests.setdefault(obj, _Rest())
        return NEW, (Outline,), {**self._parts(obj), "_kind": type(obj).__name__, "_rest": rest}

    def _parts(self, obj: Any) -> dict[str, Any]:
        parts = {}
        for name, way in _OUTLINES[self._name].items():
            try:
                parts[name] = operator.attrgetter(way)(obj)
            except AttributeError:  # another release of the framework keeps it elsewhere
                continue
        return parts

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        if patch.table.in_notebook or old is None:
            super().fill(obj, state, record, patch, old)
        if not patch.table.in_notebook and old is None:
            patch.at_end(lambda: arrivals.append((self._name, obj)))

    def adopt(self, obj: Any, fresh: Any) -> bool:
        return False

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        if _host.current.device is None:
            return super().children(obj)
        return [(f".{name}", part) for name, part in self._parts(obj).items()]


class _PartlyOwn(Objects):
    def __init__(self, name: str) -> None:
        self._name, self._own = name, _OWN[name]

    def reduced(self, obj: Any) -> Any:
        value: list[Any] = [*super().reduced(obj), None]
        make, args, state, *rest = value
        if type(state) is dict:
            state = {name: part for name, part in state.items() if name not in self._own}
        return make, args, state, *rest

    def traits(self, obj: Any) -> int:
        return 0

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        super().fill(obj, state, record, patch, old)
        for name, value in self._own.items():
            if value is not ...:
                vars(obj).setdefault(name, value)
        if not patch.table.in_notebook and old is None:
            patch.at_end(lambda: arrivals.append((self._name, obj)))


_PART_OF_TRAINING = _PartOfTraining()
_HANDLERS: dict[str, Handler] = {
    **{name: _Engines(name) for name in _OUTLINES},
    # They differ by rank in a clock reading or so, which is not worth a notice.
    **dict.fromkeys(("lightning.ModelCheckpoint", "lightning.EarlyStopping"), _PART_OF_TRAINING),
    **{name: _PartlyOwn(name) for name in _OWN},
    **{name: prepared.Prepared(attribute) for name, attribute in prepared.CLASSES.items()},
}
