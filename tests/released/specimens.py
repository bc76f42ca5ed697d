"""What `share`, `prepare` and `shard` return, and a use for each that gives plain values.

The stored files name the classes here, as they would name a user's own: keep those where they are. Nothing here is
random in a way that depends on torch's release, except the order of the samplers that shuffle.
"""

import dataclasses
import io
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data

import nbddp

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
OPEN = {"pickle": pickle.loads, "torch.save": lambda saved: torch.load(io.BytesIO(saved), weights_only=False)}


def environment(source):
    """For CPU ranks that import nbddp from the folder `source`."""
    path = os.pathsep.join([str(source), str(Path(__file__).resolve().parents[1])])
    return os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@dataclasses.dataclass
class Point:
    x: int


class Rotating(data.Sampler):
    """Its order shows which epoch it was set to."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 7

    def __iter__(self):
        return ((index + self.epoch) % 7 for index in range(7))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(7))


class CountedStream(Stream):
    """It keeps its epoch under a name of its own, so a prepared loader has to count the passes."""

    offset = 0

    def set_epoch(self, epoch):
        self.offset = 10 * epoch

    def __iter__(self):
        return iter(range(self.offset, self.offset + 7))


class Doubling(data.DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.encode(x) + 1

    def encode(self, x):
        return self.layer(x)


def shared():
    grid = torch.arange(6).reshape(2, 3)
    inputs = {
        "tensor": grid.float(),
        "bfloat16 tensor": grid.T.bfloat16(),
        "empty tensor": grid[:0],
        "array": grid.numpy(),
        "Fortran array": np.asfortranarray(grid.numpy()),
        "structured array": np.array([(1, 2.5)], dtype=[("a", "i4"), ("b", "f8")]),
        "records": [{"id": i, "text": "x" * i} for i in range(3)],
        "no records": [],
        "records from an array": np.array([None, "a", (1, 2)], dtype=object),
        "records with tensors": [(grid[0], grid[:0], grid.bfloat16(), grid.numpy())],
        "records with instances": (Point(1), Point(2)),
    }
    for name, value in inputs.items():
        yield name, nbddp.share(value)
    # What a notebook defines is kept beside the records, which name it by its number.
    main = sys.modules["__main__"]
    main.Point, Point.__module__ = Point, "__main__"
    records = nbddp.share([Point(3)])
    Point.__module__ = __name__
    yield "records with a notebook's class", records


def loaders():
    rows = list(range(7))
    batches = [torch.arange(4), torch.arange(4, 7)]
    makers = {
        "sequential": lambda: data.DataLoader(rows, 3),
        "drop_last": lambda: data.DataLoader(rows, 3, drop_last=True),
        "shuffled": lambda: data.DataLoader(rows, 3, shuffle=True),
        "replacement": lambda: data.DataLoader(rows, 3, sampler=data.RandomSampler(rows, True, 5)),
        "subset sampler": lambda: data.DataLoader(rows, 3, sampler=data.SubsetRandomSampler([1, 3, 5, 6])),
        "weighted": lambda: data.DataLoader(rows, 3, sampler=data.WeightedRandomSampler([1] * 7, 6)),
        "distributed": lambda: data.DataLoader(rows, 3, sampler=data.DistributedSampler(rows)),
        "own sampler": lambda: data.DataLoader(rows, 3, sampler=Rotating()),
        "list of indices": lambda: data.DataLoader(rows, 3, sampler=[6, 0, 2, 4]),
        "list of batches": lambda: data.DataLoader(rows, batch_sampler=[[0, 1], [2, 3, 4], [5, 6]]),
        "ready-made batches": lambda: data.DataLoader(batches, batch_size=None),
        "subclass": lambda: Doubling(rows, 3),
        "stream": lambda: data.DataLoader(Stream(), 3),
        "stream with epochs": lambda: data.DataLoader(CountedStream(), 3),
        "subset of tensors": lambda: data.DataLoader(data.Subset(data.TensorDataset(torch.arange(9)), rows), 3),
        "shared records": lambda: data.DataLoader(nbddp.share([{"x": torch.tensor(i)} for i in rows]), 3),
    }
    for name, make in makers.items():
        yield f"loader: {name}", nbddp.prepare(make())
        yield f"shard: {name}", nbddp.shard(make())
        loader = nbddp.prepare(make(), per_rank=True)
        list(loader)
        for step, _ in enumerate(loader):
            if step == 0:
                yield f"loader in its second epoch: {name}", loader
    workers = nbddp.prepare(data.DataLoader(rows, 3, num_workers=1, persistent_workers=True))
    list(workers)
    yield "loader: persistent workers", workers
    yield "shard of a dataset", nbddp.shard(data.TensorDataset(torch.arange(7)))


def models():
    frozen = Net().requires_grad_(False)
    normed = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    prepared = {
        "model": nbddp.prepare(Net()),
        "model: higher order": nbddp.prepare(Net(), higher_order=True),
        "model: container": nbddp.prepare(normed, sync_batchnorm=True),
    }
    for net in prepared.values():
        net(torch.eye(2)).square().sum().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
    yield from prepared.items()
    yield "model: frozen", nbddp.prepare(frozen)
    yield "method of a model", prepared["model"].encode
    yield "state of a model", prepared["model: container"].state_dict()


def write(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, forms in files.items():
            for form, content in forms.items():
                archive.writestr(f"{form}/{name}", content)


def use_all(path):
    """By form and name, what each stored object gives in this process's world."""
    with zipfile.ZipFile(path) as archive:
        return {name: _use(name, OPEN[name.partition("/")[0]](archive.read(name))) for name in archive.namelist()}


def _use(name, thing):
    torch.manual_seed(0)
    if "/loader" in name:
        epochs = [[(batch, thing.local_samples, thing.global_samples) for batch in thing] for _ in range(2)]
        return _plain([epochs, thing.per_rank, thing.batch_size, None if "stream" in name else len(thing)])
    if "/model" in name:
        return _plain([type(thing).__name__, nbddp.prepare(thing).eval()(torch.eye(2))])
    if "/method" in name:
        return _plain(thing(torch.eye(2)))
    if "/shard" in name or "/records" in name or "/no records" in name:
        return _plain(list(thing))
    return _plain(thing)


def _plain(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.dtype == torch.float32:
            value = value.double().round(decimals=3)
        return f"{value.dtype} {value.tolist()}"
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return repr(value) if isinstance(value, Point) else value
