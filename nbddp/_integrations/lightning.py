"""Fits Lightning's `Trainer` and `Fabric` to a rank: whatever is left at "auto" means the pool.

Lightning takes a rank for a notebook, in which it would fork its own processes or use one device.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from nbddp import _host
from nbddp._compat.import_hooks import when_imported
from nbddp._compat.patching import around, for_this_cell
from nbddp._compat.pytorch import cuda
from nbddp._integrations import prepared


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        connector = functools.partial(_adapt_connector, "_AcceleratorConnector")
        when_imported(f"{package}.trainer.connectors.accelerator_connector", connector)
        when_imported(f"{package}.strategies.strategy", _adapt_redirection)
        when_imported(f"{package}.accelerators.cuda", _adapt_cuda)
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.connector", functools.partial(_adapt_connector, "_Connector"))
        when_imported(f"{package}.fabric", _adapt_fabric)


def _adapt_connector(name: str, module: Any) -> None:
    module._IS_INTERACTIVE = False
    around(getattr(module, name, None), "__init__", _connect)
    around(getattr(module, name, None), "_set_parallel_devices_and_init_accelerator", _choose_devices)


def _adapt_cuda(module: Any) -> None:
    """It sets the order of GPUs too late to matter here, and in time to renumber those of the next ranks."""
    around(module.CUDAAccelerator, "set_nvidia_flags", for_this_cell("CUDA_DEVICE_ORDER"))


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


def _adapt_redirection(module: Any) -> None:
    def call(original: Any, self: Any, wrapper: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _forward_kept(plain):
            return original(self, wrapper, plain, *args, **kwargs)

    around(getattr(module, "_ForwardRedirection", None), "__call__", call)


def _adapt_fabric(module: Any) -> None:
    def redirect(original: Any, self: Any, name: str) -> Any:
        method = original(self, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            with _forward_kept(self._original_module):
                return method(*args, **kwargs)

        return call

    around(module._FabricModule, "_redirection_through_forward", redirect)
    for name in ("setup", "setup_module", "setup_optimizers", "setup_dataloaders"):
        around(module.Fabric, name, _set_up)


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


def _join_trainer(trainer: Any) -> None:
    old = trainer._accelerator_connector
    trainer._accelerator_connector = _reconnected(
        old,
        "_precision_flag",
        sync_batchnorm=old._layer_sync is not None,
        use_distributed_sampler=old.use_distributed_sampler,
    )
    if old.strategy.lightning_module is not None:
        trainer.strategy.connect(old.strategy.lightning_module)


def _join_fabric(fabric: Any) -> None:
    launched = fabric._launched or fabric._strategy.launcher is None  # on one device, `launch` is optional
    fabric._connector = connector = _reconnected(fabric._connector, "_precision_input")
    fabric._strategy, fabric._accelerator = connector.strategy, connector.accelerator
    fabric._precision, fabric._launched = connector.strategy.precision, False
    if launched:
        fabric.launch()


JOINERS = {"lightning.Trainer": _join_trainer, "lightning.Fabric": _join_fabric}
