"""Keras 3 on torch. In every process, its objects travel part by part, and `fit` takes a prepared or sharded loader.

Keras pickles a model as a saved file, in which the layers that two models share would become two.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbddp._compat.features import Feature
from nbddp._integrations.framework import Framework, install_on_import
from nbddp._objects.kinds.base import Patching
from nbddp._objects.kinds.instances import Objects
from nbddp._objects.kinds.models import Modules
from nbddp._process_state.setting_table import Setting
from nbddp._protocol.records import Record, Trait
from nbddp._training.data.prepared_loader import LoaderView


class _AsDataLoader(DataLoader[Any]):
    """Keras asks for that very class."""

    def __init__(self, view: Any) -> None:
        super().__init__([], view.batch_size)  # type: ignore[arg-type]
        vars(self).update(dataset=view.dataset, view=view)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches: Iterator[Any] = iter(vars(self)["view"])
        return batches

    def __len__(self) -> int:
        return len(vars(self)["view"])


def _adapt(original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_AsDataLoader(x) if isinstance(x, LoaderView) else x, *args, **kwargs)


_LOADERS = Feature(
    "Giving Keras a prepared loader",
    "keras",
    "train in a loop of your own",
    patches={"keras.src.trainers.data_adapters:get_data_adapter": _adapt},
)

Setting(
    "precision policy of Keras",
    "keras",
    lambda keras: keras.config.dtype_policy().name,
    lambda keras, name: keras.config.set_dtype_policy(name),
    unset=(AttributeError,),  # Keras 2
)

_PARTS = Feature(
    "Sending a Keras model layer by layer",
    "keras",
    "build it in the %%ddp cell that uses it",
    needs=["keras.src.ops.function:make_node_key", "keras.src.optimizers.base_optimizer:BaseOptimizer._var_key"],
)


def _node_keys(graph: Any) -> set[str]:
    key = sys.modules["keras.src.ops.function"].make_node_key
    nodes = (node for nodes in graph._nodes_by_depth.values() for node in nodes)
    return {key(node.operation, node.operation._inbound_nodes.index(node)) for node in nodes}


#: Attributes that go by `id()`, and how each process works out its own.
_BY_ID: dict[str, Callable[[Any], Any]] = {
    "_nodes": _node_keys,
    "_trainable_variables_indices": lambda opt: {opt._var_key(v): i for i, v in enumerate(opt._trainable_variables)},
    "stored_ids": lambda tracker: {name: set(map(id, store)) for name, (_, store) in tracker.config.items()},
    "_loss_ids": lambda layer: set(map(id, layer._losses)),
}


class _ByAttributes(Objects):
    def reduced(self, obj: Any) -> Any:
        _PARTS.require()
        state = {name: None if name in _BY_ID else value for name, value in vars(obj).items()}
        return object.__new__, (type(obj),), state

    def set_state(self, obj: Any, state: Any) -> None:
        vars(obj).update(state)

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        super().fill(obj, state, record, patch, old)
        for name in _BY_ID.keys() & vars(obj).keys():
            patch.at_end(functools.partial(_work_out, obj, name), last=True)


def _work_out(obj: Any, name: str) -> None:
    vars(obj)[name] = _BY_ID[name](obj)


class _Layers(_ByAttributes, Modules):
    pass


class _Metrics(_ByAttributes):
    def traits(self, obj: Any) -> int:
        return Trait.TALLY


FRAMEWORK = Framework(
    kinds={
        "keras.Metric": _Metrics(),
        "keras.TorchLayer": _Layers(),
        "keras.KerasSaveable": _ByAttributes(),
        "keras.Tracker": _ByAttributes(),
    },
    accommodate=lambda: install_on_import("keras.src.trainers.data_adapters", _LOADERS),
)
