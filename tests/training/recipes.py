"""Small models and data in double precision, and the comparison that most tests make: the ranks against one process."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import nbddp


def seed(value):
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def mlp(*middle, inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 6), *middle, nn.Tanh(), nn.Linear(6, outputs)).double()


def points(size=37):
    return TensorDataset(torch.randn(size, 4).double(), torch.randn(size, 1).double())


def loader(size=37, batch_size=12, **settings):
    """By default three even batches, and one of a single sample."""
    return DataLoader(points(size), batch_size=batch_size, **{"shuffle": True} | settings)


def fit(net, batches, loss=None, epochs=2):
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.5)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            (loss(net, x, y) if loss else mse(net(x), y)).backward()
            optimizer.step()
    return net


def mse(prediction, target):
    return (prediction - target).square().mean()


def unprepared(*items, **options):
    return items[0] if len(items) == 1 else items


def gap(program):
    """The largest difference in state between `program(nbddp.prepare)` and the same with nothing prepared."""
    states = []
    for prepare in (unprepared, nbddp.prepare):
        seed(0)
        result = program(prepare)
        models = result if isinstance(result, tuple) else (result,)
        states.append([(name, value) for model in models for name, value in model.state_dict().items()])
    assert [name for name, _ in states[0]] == [name for name, _ in states[1]]
    return torch.stack([(a - b).abs().max().double() for (_, a), (_, b) in zip(*states, strict=True)]).max().item()


def matches_one_process(ranks, program, tolerance=1e-9):
    gaps = ranks.quietly(lambda: gap(program))
    assert all(found < tolerance for found in gaps), gaps


class Stream(IterableDataset):
    """An iterable dataset that shuffles with Python's global stream, and splits itself between workers."""

    def __init__(self, rows, shuffle=False):
        self.rows, self.shuffle = rows, shuffle

    def __iter__(self):
        info = get_worker_info()
        order = list(range(len(self.rows)))[slice(info.id, None, info.num_workers) if info else slice(None)]
        if self.shuffle:
            random.shuffle(order)
        return (self.rows[index] for index in order)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class Buckets:
    """A batch sampler of batches of random sizes, which draws from NumPy as it goes."""

    def __init__(self, size, largest):
        self.size, self.largest = size, largest

    def __iter__(self):
        order = np.random.permutation(self.size).tolist()
        while order:
            count = np.random.randint(1, self.largest + 1)
            yield order[:count]
            order = order[count:]
