"""What must hold for a module to be replicated. Runs on each rank; a refusal names the tensor and what to do."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from nbddp._compat.pytorch import fsdp, modules
from nbddp._training.collectives.exchange import by_rank


def named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers that replicas have in common: all but those that DDP was told to ignore."""
    local = modules.ignored_by_ddp(module)
    return (item for item in itertools.chain(module.named_parameters(), module.named_buffers()) if item[0] not in local)


def require_whole(module: nn.Module) -> None:
    """Refuse a module whose tensors are not all here: lazy, on the meta device, or sharded."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for name, tensor in named_tensors(module):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"the model's {name!r} is lazy and has no shape yet. Run one batch through it first.")
        if tensor.is_meta:
            raise ValueError(f"the model's {name!r} is on the meta device. Load or initialise its weights first.")
        if isinstance(tensor, dtensor) or fsdp.is_flattened(tensor):
            raise ValueError(f"the model is sharded ({name!r}), so its ranks are not replicas. Use it as it is.")


def layout(module: nn.Module, *, devices: bool = False) -> list[str]:
    """One line for each tensor, to compare between ranks."""
    lines = []
    for name, tensor in named_tensors(module):
        shape = "lazy" if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        detail = f" on {tensor.device.type}" if devices else " trainable" * tensor.requires_grad
        lines.append(f"{name} {shape} {tensor.dtype}{detail}")
    return lines


def require_alike(caller: str, layouts: Sequence[list[str]], advice: str = "") -> None:
    for lines in itertools.zip_longest(*layouts, fillvalue="nothing more"):
        if len(set(lines)) > 1:
            text = f"{caller}: the model differs between ranks ({by_rank(lines)}). Build the same on all. {advice}"
            raise ValueError(text.strip())
