"""What the doctor has its ranks do. Each function runs on every rank and returns plain values.

The kernel imports this module to name them, so torch is imported only inside them.
"""

from __future__ import annotations

import copy
import os
import time
from typing import Any

import nbddp

_ROUNDS = 5


def placement() -> dict[str, Any]:
    import torch

    device = nbddp.device()
    on_gpu = device.type == "cuda"
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "default": str(torch.ones(1, device=device.type).device),
        "sum": (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum().item(),
    }


def all_reduce(size: int) -> dict[str, Any]:
    """Reduce `size` bytes a few times. Every element is checked: broken peer-to-peer copies can be silently wrong."""
    import torch
    import torch.distributed as dist

    ranks = dist.get_world_size()
    pattern = torch.arange(size // 4, device=nbddp.device()).remainder(251).float()
    exact, times = [], []
    for _ in range(_ROUNDS):
        data = pattern + dist.get_rank()
        dist.barrier()
        data[0].item()  # a GPU has done its work only once a result is read
        began = time.perf_counter()
        dist.all_reduce(data)
        data[0].item()
        times.append(time.perf_counter() - began)
        exact.append(torch.equal(data, pattern * ranks + sum(range(ranks))))
    return {"right": all(exact), "seconds": min(times), "pid": os.getpid()}


def ddp_step() -> float:
    """How far one step on this rank's share of a batch ends from one process's step on all of it."""
    import torch
    from torch.nn.parallel import DistributedDataParallel

    device, rank, ranks = nbddp.device(), nbddp.rank(), nbddp.world_size()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        shared = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        batch = torch.randn(4 * ranks, 8).to(device, torch.float64)
    alone = copy.deepcopy(shared.to(device, torch.float64))
    for model, rows in ((DistributedDataParallel(shared), batch[rank::ranks]), (alone, batch)):
        with torch.enable_grad():
            model(rows).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return max(
        float((a - b).detach().abs().max()) for a, b in zip(shared.parameters(), alone.parameters(), strict=True)
    )


def get_stuck() -> None:
    """Rank 0 waits in a collective that the others never enter."""
    import torch
    import torch.distributed as dist

    if dist.get_rank() == 0:
        value = torch.ones(1, device=nbddp.device())
        dist.all_reduce(value)
        value.item()
    time.sleep(600)
