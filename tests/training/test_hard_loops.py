"""Loops that DDP alone gets wrong without a word: each matches one process, or gives a notice that names its cause."""

import itertools
import math
import re

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler, default_collate
from training.recipes import fit, loader, matches_one_process, mlp, mse, points

import nbddp


def cycled(prepare):
    net, batches = prepare(mlp(), loader(15, 6))
    return fit(net, itertools.islice(itertools.cycle(batches), 10), lambda net, x, y: mse(net(x / 2), y), epochs=1)


def clipped_by_a_hook(prepare):
    model = mlp()
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    return fit(*prepare(model, loader()))


def stepped_in_a_hook(prepare):
    def step(parameter):
        parameter.data -= 0.05 * parameter.grad.sign()
        parameter.grad = None

    model = mlp()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    net, batches = prepare(model, loader())
    for x, y in batches:
        mse(net(x), y).backward()
    return net


def with_statistics_updated(prepare):
    net, batches = prepare(mlp(nn.BatchNorm1d(6)), loader(38))
    update_bn(batches, net)
    return net


class Twice(nn.Linear):
    def forward(self, x):
        x = x.clone().requires_grad_()
        for _ in range(2):
            x = checkpoint(super().forward, x, use_reentrant=True)
        return x[:, :1]


def checkpointed_twice(prepare):
    return fit(*prepare(Twice(4, 4).double(), loader()))


def without_tokens_on_a_rank(prepare):
    def loss(net, x, y):
        mask = y > 0.8
        mean = ((net(x) - y).square() * mask).sum() / mask.sum()
        return nbddp.mean(mean, weight=mask.sum()) if prepare is nbddp.prepare else mean

    rows = points(12)
    rows.tensors[1].zero_()[::6] = 1  # one in each batch
    return fit(*prepare(mlp(), DataLoader(rows, 6)), loss)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    "program",
    [
        cycled,
        clipped_by_a_hook,
        stepped_in_a_hook,
        with_statistics_updated,
        checkpointed_twice,
        without_tokens_on_a_rank,
    ],
)
def test_it_matches_one_process(pools, size, program):
    matches_one_process(pools[size], program)


def test_a_batch_without_any_token_changes_no_weight(two):
    def train():
        net = nbddp.prepare(mlp())
        none = torch.zeros(2, 1)
        nbddp.mean((net(torch.ones(2, 4).double()) * none).sum() / none.sum(), weight=0).backward()
        return [p.grad.abs().sum().item() for p in net.parameters()]

    assert two.run(train) == [[0] * 4] * 2


class Rows(Dataset):
    def __init__(self, indices, noise=0):
        self.x, self.y = points(32)[indices]
        self.noise, self.made_on = noise, nbddp.rank()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(4), self.y[index]


def own_half():
    return torch.arange(16) + 16 * nbddp.rank()


def by_a_global():
    rows, first = points(32), 16 * nbddp.rank()
    return type("Fold", (Dataset,), {"__len__": lambda _: 16, "__getitem__": lambda _, i: rows[first + i]})()


def train(data=None, model=None, loss=None, **settings):
    data = DataLoader(points(16) if data is None else data, 4) if not isinstance(data, DataLoader) else data
    net, batches = nbddp.prepare(model or mlp(), data)
    optimizer = torch.optim.SGD(net.parameters(), **{"lr": 0.1} | settings)
    for x, y in batches:
        optimizer.zero_grad()
        (loss or mse)(net(x), y).backward()
        optimizer.step()


def with_penalty(strength):
    train(loss=lambda out, y: mse(out, y) + strength * out.abs().mean())


def on_a_plateau(shared):
    net, batches = nbddp.prepare(mlp(), loader(48, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for x, y in batches:
        optimizer.zero_grad()
        (loss := mse(net(x), y)).backward()
        optimizer.step()
        plateau.step(nbddp.mean(loss.item()) if shared else loss.item())


def predictions(split):
    net, rows = nbddp.prepare(mlp()), DataLoader(points(16), 4)
    with torch.no_grad():
        nbddp.gather(torch.cat([net(x) for x, _ in split(rows)]))


def dropping(rows):
    return default_collate([row for row in rows if row[1] > -0.5] or rows[:1])


def pick(*values):
    return values[nbddp.rank()]


SAID = {
    "a fold in a dataset's attributes": ("nbddp.map", lambda: train(Rows(own_half()))),
    "a fold with augmentation": ("nbddp.map", lambda: train(Rows(own_half(), noise=0.1))),
    "a fold in a closure": ("nbddp.map", lambda: train(by_a_global())),
    "a fold in a sampler's weights": (
        "nbddp.map",
        lambda: train(DataLoader(points(16), 4, sampler=WeightedRandomSampler(own_half() + 1, 16))),
    ),
    "a learning rate": ("learning rates .* nbddp.map", lambda: train(lr=pick(0.1, 0.01))),
    "a weight decay": ("weight_decay .* nbddp.map", lambda: train(weight_decay=pick(0.0, 0.01))),
    "a dropout rate": ("Dropout .* nbddp.map", lambda: train(model=mlp(nn.Dropout(pick(0.1, 0.5))))),
    "an activation": ("layers .* nbddp.map", lambda: train(model=mlp(pick(nn.ReLU, nn.GELU)()))),
    "a term of the loss": ("`strength` .* nbddp.map", lambda: with_penalty(pick(0.1, 0.5))),
    "a plateau of a rank's own loss": ("learning rates .* nbddp.mean", lambda: on_a_plateau(shared=False)),
    "predictions": ("order.*nbddp.shard", lambda: predictions(nbddp.prepare)),
    "dropped samples": ("drops samples", lambda: train(DataLoader(points(64), 8, collate_fn=dropping))),
    "statistics of a shard": ("update_bn", lambda: update_bn(nbddp.shard(loader(8, 2)), mlp(nn.BatchNorm1d(6)))),
}


@pytest.mark.parametrize("name", SAID)
def test_one_notice_names_the_cause(two, name):
    said, program = SAID[name]
    two.run(program)
    assert len(two.notices) == 1 and re.search(said, two.notices[0]), two.notices


SILENT = {
    "the same rows, in a dataset that knows its rank": lambda: train(Rows(torch.arange(16), noise=0.1)),
    "the same settings": lambda: with_penalty(0.1),
    "a measured number in reach": lambda: (lambda loss: train())(math.pi / (nbddp.rank() + 1)),
    "a plateau of the mean loss": lambda: on_a_plateau(shared=True),
    "predictions on a shard": lambda: predictions(nbddp.shard),
    "a collate_fn that keeps all": lambda: train(DataLoader(points(15), 4, collate_fn=lambda r: default_collate(r))),
}


@pytest.mark.parametrize("name", SILENT)
def test_its_correct_twin_gives_none(two, name):
    two.quietly(SILENT[name])


def test_a_subset_for_each_rank_is_refused_with_the_way_to_train_folds(two):
    assert "nbddp.map" in two.error(lambda: train(Subset(points(32), own_half())))
