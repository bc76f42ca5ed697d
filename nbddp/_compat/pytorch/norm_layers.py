"""The insides of torch's batch-norm layers, for a prepared model that shares their statistics. Runs on ranks."""

from __future__ import annotations

import inspect
import sys
import traceback
from typing import Any

from torch import nn
from torch.optim import swa_utils

from nbddp._compat.features import Feature

_ARGUMENTS = "input weight bias running_mean running_var eps momentum process_group world_size"

BATCH_NORMS = Feature(
    "Recognising every batch-norm layer",
    "torch",
    "only torch's own layers and their subclasses can share their statistics between ranks",
    needs=("torch.nn.modules.batchnorm:_BatchNorm",),
)
FUSED_BATCH_NORM = Feature(
    "Fused synchronised batch norm",
    "torch",
    "sharing batch statistics between GPUs is slower",
    probe=lambda: list(inspect.signature(fused_batch_norm().forward).parameters)[1:] == _ARGUMENTS.split(),
)
UPDATE_BN = Feature(
    "Recognising update_bn",
    "torch",
    "swa_utils.update_bn gives each rank the statistics of its own samples",
    probe=lambda: "model" in inspect.signature(swa_utils.update_bn).parameters,
)


def model_in_update_bn() -> nn.Module | None:
    """The model that `update_bn` is working on, if the caller runs inside it. A patch would miss earlier imports."""
    code = inspect.unwrap(swa_utils.update_bn).__code__
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is code and UPDATE_BN.holds:
            model: nn.Module = frame.f_locals["model"]
            return model
    return None


def is_batch_norm(layer: nn.Module) -> bool:
    if BATCH_NORMS.holds:
        return isinstance(layer, nn.modules.batchnorm._BatchNorm)
    return isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm)


def fused_batch_norm() -> Any:
    """The autograd function behind nn.SyncBatchNorm, for CUDA tensors. Ask `FUSED_BATCH_NORM` first."""
    return nn.modules._functions.SyncBatchNorm
