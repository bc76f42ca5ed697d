"""Keras 3 on torch. In every process, `fit` and its like take a prepared or a sharded loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbddp._compat.features import Feature
from nbddp._integrations.framework import Framework, install_on_import
from nbddp._process_state.setting_table import Setting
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

FRAMEWORK = Framework(accommodate=lambda: install_on_import("keras.src.trainers.data_adapters", _LOADERS))
