"""The training loops that `bench_training.py` times. As a script under torchrun, it runs those named on its stdin."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn


def build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """A model, and the shape of one rank's batch."""
    if name == "MLP":
        return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)), (
            64,
            256,
        )
    if name == "CNN":
        layers = [
            nn.Conv2d(3, 16, 3),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 14 * 14, 10),
        ]
        return nn.Sequential(*layers), (16, 3, 32, 32)
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 64, 10)), (16, 32, 64)


def steps_a_second(name: str, steps: int, how: str = "DDP", log: Callable[..., None] | None = None) -> float:
    """`how` is DDP, "one process" or DataParallel. The last two take the batches of two ranks."""
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if gpu else torch.device("cpu")
    model, (rows, *shape) = build(name)
    wrap = {"DDP": nn.parallel.DistributedDataParallel, "DataParallel": nn.DataParallel}.get(how, lambda plain: plain)
    net = wrap(model.to(device))
    rows *= 1 if how == "DDP" else 2
    x, y = torch.randn(rows, *shape, device=device), torch.randint(10, (rows,), device=device)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(-5, steps):
        if step == 0:
            start = time.perf_counter()
        loss = nn.functional.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if log:
            log(loss=loss)
    loss.item()
    return steps / (time.perf_counter() - start)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    orders = dist.new_group(backend="gloo")
    while True:
        line = [sys.stdin.readline() if dist.get_rank() == 0 else ""]
        dist.broadcast_object_list(line, group=orders)
        if not line[0]:
            break
        rate = steps_a_second(line[0].split()[0], int(line[0].split()[1]))
        if dist.get_rank() == 0:
            print(rate, flush=True)
    dist.destroy_process_group()
