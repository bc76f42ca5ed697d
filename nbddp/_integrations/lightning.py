"""Lightning's `Trainer` and `Fabric`. The kinds serve every process, and the patches fit both to a rank.

Lightning takes a rank for a notebook, in which it would fork its own processes or use one device. With the patches,
whatever is left at "auto" means the pool. Each half of it is released under two names, and has rows for each.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from nbddp import _host
from nbddp._compat.features import Feature
from nbddp._compat.import_hooks import when_imported
from nbddp._compat.patching import for_this_cell
from nbddp._compat.probes import uses_attributes
from nbddp._compat.pytorch import cuda
from nbddp._integrations import prepared
from nbddp._integrations.framework import Framework, RememberedDevice, install_on_import
from nbddp._integrations.trainers import PART_OF_TRAINING, Join, PartlyOwn, Trainers
from nbddp._objects.kinds.attachments import Attachment
from nbddp._objects.kinds.base import Handler

#: What a trainer's summary has, with the way to each. Some of the public properties would start a collective.
_SUMMARY = {
    **{name: name for name in ("lightning_module", "global_step", "current_epoch", "max_epochs", "interrupted")},
    **{name: name for name in ("state", "checkpoint_callback", "early_stopping_callback", "default_root_dir")},
    **{f"{name}_metrics": f"_logger_connector._{name}_metrics" for name in ("callback", "logged", "progress_bar")},
    **{name: name for name in ("world_size", "optimizers")},
    "model": "lightning_module",
}


def _connect(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(self, *args, **kwargs).arguments
    world, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    strategy = given.get("strategy", "auto")
    if given.get("accelerator", "auto") == "auto" and not getattr(strategy, "_accelerator", None):
        given["accelerator"] = "cuda" if cuda.on_gpu() else "cpu"
    if isinstance(strategy, str):  # the processes that these would start are here already
        given["strategy"] = re.sub(r"^ddp_(notebook|fork|spawn)", "ddp", strategy)
    elif hasattr(strategy, "_start_method"):
        strategy._start_method = "popen"
    if given.get("devices", "auto") in ("auto", -1, "-1"):
        given["devices"] = local
        if given.get("num_nodes", 1) == 1:
            given["num_nodes"] = world // local
    original(**given)
    if getattr(self.strategy, "world_size", 1) < world and self.strategy.launcher is None:
        _host.current.compare(
            "lightning",
            "alone",
            if_same="Lightning was set to one device, so each rank works alone on all the data. Leave out `devices` "
            "and `strategy`, and it uses every rank.",
        )


def _choose_devices(original: Any, self: Any) -> None:
    """Lightning uses the GPU at the local rank's place in its list, and that must be the one that this rank has."""
    wanted, flag = self._devices_flag, self._accelerator_flag
    if not cuda.on_gpu() or (flag != "cuda" and type(flag).__name__ != "CUDAAccelerator"):
        original(self)
        return
    count = int(wanted) if str(wanted).isdigit() else 0
    self._devices_flag = 1 if count else wanted  # ranks that share a GPU are more than the GPUs
    original(self)
    devices = [torch.device("cuda", index) for index in range(count)] or list(self._parallel_devices)
    devices[min(int(os.environ["LOCAL_RANK"]), len(devices) - 1)] = torch.device(str(_host.current.device))
    self._parallel_devices = devices


@contextlib.contextmanager
def _forward_kept(module: Any) -> Iterator[None]:
    """Lightning sends `training_step` through DDP by replacing `forward`, and a stop would leave it replaced."""
    own = vars(module).get("forward")
    try:
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own


def _redirect_trainer(original: Any, self: Any, wrapper: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _forward_kept(plain):
        return original(self, wrapper, plain, *args, **kwargs)


def _redirect_fabric(original: Any, self: Any, name: str) -> Any:
    method = original(self, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        with _forward_kept(self._original_module):
            return method(*args, **kwargs)

    return call


def _set_up(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """`model = fabric.setup(model)` can be run again, with a new Fabric or the same."""
    given = [prepared.for_owner(obj, None) for obj in args]
    result = original(self, *given, **kwargs)
    for made, plain in zip(result if isinstance(result, tuple | list) else [result], given, strict=False):
        prepared.note(made, plain, self)
    return result


def _reconnected(old: Any, precision: str, **options: Any) -> Any:
    """A connector for the pool, with what the user chose for one made in a plain cell."""
    strategy = old.strategy if hasattr(old.strategy, "_ddp_kwargs") else None
    if strategy is not None:
        strategy = type(strategy)(**strategy._ddp_kwargs)
    plugin = getattr(old, "_precision_plugin_flag", None) or getattr(old, "_precision_instance", None)
    plugins = [plugin for plugin in (plugin, old.checkpoint_io) if plugin is not None]
    chosen = None if plugin else getattr(old, precision)
    return type(old)(strategy=strategy or "auto", precision=chosen, plugins=plugins, **options)


def _join_trainer(joining: Feature, trainer: Any) -> None:
    joining.require()
    old = trainer._accelerator_connector
    trainer._accelerator_connector = _reconnected(
        old,
        "_precision_flag",
        sync_batchnorm=old._layer_sync is not None,
        use_distributed_sampler=old.use_distributed_sampler,
    )
    if old.strategy.lightning_module is not None:
        trainer.strategy.connect(old.strategy.lightning_module)


def _join_fabric(joining: Feature, fabric: Any) -> None:
    joining.require()
    launched = fabric._launched or fabric._strategy.launcher is None  # on one device, `launch` is optional
    fabric._connector = connector = _reconnected(fabric._connector, "_precision_input")
    fabric._strategy, fabric._accelerator = connector.strategy, connector.accelerator
    fabric._precision, fabric._launched = connector.strategy.precision, False
    if launched:
        fabric.launch()


class _OnModules(Attachment):
    """A LightningModule, which `_current_fx_name` tells, leaves its trainer and its Fabric behind."""

    def detach(self, module: Any, attributes: dict[str, Any]) -> None:
        if "_current_fx_name" in attributes:
            for name in ("_fabric", "_trainer", "_metric_attributes"):
                attributes.pop(name, None)

    def attach(self, module: Any, attributes: dict[str, Any]) -> None:
        if "_current_fx_name" in attributes:
            attributes |= {name: vars(module).get(name) for name in ("_fabric", "_trainer")}
            attributes["_metric_attributes"] = None  # a cache by id(), which Lightning fills again


#: The rows that a rank installs, each with the module whose import it waits for.
_ON_IMPORT: list[tuple[str, Feature]] = []
_CONNECTOR_MODULES: list[str] = []


def _row(module: str, name: str, loss: str, **row: Any) -> None:
    library = module.partition(".")[0]
    _ON_IMPORT.append((module, Feature(f"{name} ({library})", library, loss, **row)))


def _connector_row(name: str, module: str, cls: str) -> None:
    connector = f"{module}:{cls}"
    _CONNECTOR_MODULES.append(module)
    _row(
        module,
        f"Fitting {name} to the pool",
        "each rank trains alone unless `devices`, `num_nodes` and `strategy` describe the pool",
        needs=[f"{module}:_IS_INTERACTIVE"],
        patches={
            f"{connector}.__init__": _connect,
            f"{connector}._set_parallel_devices_and_init_accelerator": _choose_devices,
        },
        probe=uses_attributes(connector, "_devices_flag", "_accelerator_flag", "_parallel_devices"),
    )


def _declare_trainer(library: str, package: str) -> dict[str, Handler]:
    """Make the rows for one release name of the Trainer, and return its kinds."""
    connectors = f"{package}.trainer.connectors"
    _connector_row("Lightning's Trainer", f"{connectors}.accelerator_connector", "_AcceleratorConnector")
    _row(
        f"{package}.strategies.strategy",
        "Stopping Lightning's Trainer in mid-step",
        "a stop may leave the model's `forward` replaced",
        patches={f"{package}.strategies.strategy:_ForwardRedirection.__call__": _redirect_trainer},
    )
    # It sets the order of GPUs too late to matter on this rank, and in time to renumber those of the next ranks.
    _row(
        f"{package}.accelerators.cuda",
        "Keeping Lightning's order of GPUs to its cell",
        "new ranks may number the GPUs differently",
        patches={f"{package}.accelerators.cuda:CUDAAccelerator.set_nvidia_flags": for_this_cell("CUDA_DEVICE_ORDER")},
    )
    _row(
        f"{package}.core.module",
        "Parting a LightningModule from its trainer",
        "one that has been trained may not come back",
        probe=uses_attributes(f"{package}.core.module:LightningModule", "_current_fx_name", "_trainer", "_fabric"),
    )
    joining = Feature(
        f"Using a Lightning Trainer from a plain cell ({library})",
        library,
        "it must be made in a %%ddp cell",
        probe=uses_attributes(f"{package}:Trainer", "_accelerator_connector"),
    )
    return {
        f"{library}.Trainer": Trainers(_SUMMARY, Join(functools.partial(_join_trainer, joining))),
        f"{library}.LightningDataModule": PartlyOwn({"trainer": None}),
        # They differ by rank in a clock reading or so.
        f"{library}.ModelCheckpoint": PART_OF_TRAINING,
        f"{library}.EarlyStopping": PART_OF_TRAINING,
    }


def _declare_fabric(library: str, package: str) -> dict[str, Handler]:
    """Make the rows for one release name of Fabric, and return its kinds."""
    module = f"{package}.fabric"
    _connector_row("Fabric", f"{package}.connector", "_Connector")
    _row(
        module,
        "Stopping Fabric in mid-step",
        "a stop may leave the model's `forward` replaced",
        patches={f"{module}:_FabricModule._redirection_through_forward": _redirect_fabric},
    )
    setups = ("setup", "setup_module", "setup_optimizers", "setup_dataloaders")
    _row(
        module,
        "Setting up again with Fabric",
        "a cell that calls `setup` needs `%ddp restart` before it runs again",
        patches={f"{module}:Fabric.{name}": _set_up for name in setups},
    )
    joining = Feature(
        f"Using a Fabric from a plain cell ({library})",
        library,
        "it must be made in a %%ddp cell",
        probe=uses_attributes(f"{module}:Fabric", "_connector", "_strategy", "_accelerator", "_precision", "_launched"),
    )
    return {
        f"{library}.Fabric": Trainers({"world_size": "world_size"}, Join(functools.partial(_join_fabric, joining))),
        f"{library}._FabricModule": prepared.Prepared("_original_module"),
        f"{library}._FabricOptimizer": prepared.Prepared("_optimizer"),
        f"{library}._FabricDataLoader": prepared.Prepared(),
    }


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """`rank_zero_only` reads the rank once, and on any but 0 nothing is logged or saved."""

    def follow_environment() -> None:
        if module := sys.modules.get("lightning_utilities.core.rank_zero"):
            module.rank_zero_only.rank = int(os.environ["RANK"])

    follow_environment()
    try:
        yield
    finally:
        follow_environment()


def _load() -> None:
    for module, feature in _ON_IMPORT:
        install_on_import(module, feature)
    # After the rows have looked for the name; and even if one fails, or Lightning refuses the "ddp" strategy.
    for module in _CONNECTOR_MODULES:
        when_imported(module, lambda connector: setattr(connector, "_IS_INTERACTIVE", False))


FRAMEWORK = Framework(
    kinds={
        **_declare_trainer("lightning", "lightning.pytorch"),
        **_declare_trainer("pytorch_lightning", "pytorch_lightning"),
        **_declare_fabric("lightning", "lightning.fabric"),
        **_declare_fabric("lightning_fabric", "lightning_fabric"),
    },
    attachments=[
        _OnModules(),
        RememberedDevice("_device", "lightning._DeviceDtypeModuleMixin", "lightning_fabric._DeviceDtypeModuleMixin"),
    ],
    load=_load,
    alone=_alone,
)
