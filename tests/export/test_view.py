"""How plain cells see tensors that live on a GPU. Tensors that are marked as away stand in for those."""

import torch
from torch import nn

from nbddp._export.runtime.view import View


def trained():
    model = nn.Linear(2, 1)
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(2)).backward()
    opt.step()
    away = list(model.parameters())
    namespace = {"model": model, "opt": opt, "pair": (model.weight, 1)}
    return namespace, away, View(namespace, lambda tensor: any(tensor is one for one in away))


def test_plain_cells_get_twins_that_are_tied_as_the_originals_are():
    namespace, (weight, _), view = trained()
    view.open(["model"])
    view.open(["opt", "pair"])
    twin = namespace["model"].weight
    assert twin is not weight and torch.equal(twin, weight) and torch.equal(twin.grad, weight.grad)
    assert namespace["opt"].param_groups[0]["params"][0] is twin is namespace["pair"][0]
    assert "momentum_buffer" in namespace["opt"].state[twin]


def test_the_originals_return_with_what_plain_cells_did_to_the_twins():
    namespace, (weight, bias), view = trained()
    view.open(["model", "opt", "pair"])
    model = namespace["model"]
    nn.init.constant_(model.weight, 3)
    model.bias.requires_grad_(False)
    model.zero_grad()
    namespace["adam"] = torch.optim.Adam([model.weight])
    view.close(namespace)
    assert model.weight is weight is namespace["pair"][0] is namespace["adam"].param_groups[0]["params"][0]
    assert weight.tolist() == [[3, 3]] and weight.grad is None and not bias.requires_grad
    assert "momentum_buffer" in namespace["opt"].state[weight]
