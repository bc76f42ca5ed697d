"""Throughput of `nbddp.prepare` with the guards on, against hand-written DDP with them off, in a real kernel.

    python benchmarks/bench_prepare.py [--ranks N] [--rounds R] [--seconds S]

The two take turns in one pool, so that a change in the machine's speed touches both. Each timing covers whole epochs,
with their reshuffling. The ratio is the median over rounds; the target is 0.97 or more.
"""

from __future__ import annotations

import argparse
import statistics

from harness import Kernel, kernel, show

#: Name, layer width, samples for each rank in a batch, and extra samples that keep a batch from splitting evenly.
CASES = [("tiny MLP", 32, 32, 0), ("MLP", 512, 128, 0), ("MLP, uneven batches", 512, 128, 1)]

SETUP = """
%load_ext nbddp
import time, torch, torch.distributed as dist, nbddp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def build(prepared, width, per_rank, extra):
    torch.manual_seed(0)
    batch = per_rank * world_size + extra
    data = TensorDataset(torch.randn(batch * 20, width), torch.randint(10, (batch * 20,)))
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    if prepared:
        return nbddp.prepare(model, DataLoader(data, batch, shuffle=True))
    net = DistributedDataParallel(model.to(device), device_ids=[device] if device.type == "cuda" else None)
    return net, DataLoader(data, -(-batch // world_size), sampler=DistributedSampler(data))

def throughput(prepared, seconds, *case):
    net, batches = build(prepared, *case)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)

    def epoch(number):
        start = time.perf_counter()
        if not prepared:
            batches.sampler.set_epoch(number)
        for x, y in batches:
            if not prepared:
                x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(x), y)
            loss.backward()
            optimizer.step()
        loss.item()
        return time.perf_counter() - start

    count = max(1, round(seconds / nbddp.mean(epoch(0))))  # the first epoch also warms up
    dist.barrier()
    return len(batches.dataset) * count / nbddp.mean(sum(epoch(number + 1) for number in range(count)))
"""
#: An epoch of one batch and no model, which leaves the agreement on the order and the switch of random streams.
EPOCH = """%%ddp
import timeit
data = TensorDataset(torch.zeros(2 * world_size))
ours = nbddp.prepare(DataLoader(data, len(data), shuffle=True))
theirs = DataLoader(data, 2, sampler=DistributedSampler(data))
epochs = [timeit.repeat(lambda: list(loader), number=1, repeat=500) for loader in (theirs, ours)]
"""


def measure(nb: Kernel, prepared: bool, seconds: float, case: list[int]) -> float:
    nb.run(f"%config DDPMagics.guards = {prepared}")
    nb.run(f"%%ddp\nspeed = throughput({prepared}, {seconds}, *{case})")
    return float(nb.value("speed"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, help="default: one for each GPU, or 2 CPU ranks")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--seconds", type=float, default=0.4, help="length of each timing")
    options = parser.parse_args()

    with kernel(SETUP) as nb:
        size = f"-n {options.ranks}" if options.ranks else ""
        nb.run(f"%%ddp {size}\nwhere = f'{{world_size}} ranks on {{device.type}}, torch {{torch.__version__}}'")
        print(nb.value("where"))
        print(f"{'case':22}{'DDP samples/s':>15}{'prepare samples/s':>19}{'ratio':>8}  quartiles")
        for name, *case in CASES:
            speeds: dict[bool, list[float]] = {False: [], True: []}
            for turn in range(options.rounds):
                for prepared in (False, True) if turn % 2 else (True, False):
                    speeds[prepared].append(measure(nb, prepared, options.seconds, case))
            ratios = [ours / theirs for theirs, ours in zip(speeds[False], speeds[True], strict=True)]
            low, middle, high = statistics.quantiles(ratios * 2 if len(ratios) == 1 else ratios, method="inclusive")
            by_hand, ours = (statistics.median(speeds[prepared]) for prepared in (False, True))
            print(f"{name:22}{by_hand:15,.0f}{ours:19,.0f}{middle:8.3f}  {low:.3f} to {high:.3f}", flush=True)
        nb.run(EPOCH)
        for name, samples in zip(("DistributedSampler", "prepare"), nb.value("epochs"), strict=True):
            show(f"an empty epoch, with {name}", samples)


if __name__ == "__main__":
    main()
