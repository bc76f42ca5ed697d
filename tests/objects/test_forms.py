"""A record that is made from another of its form is the one that describing its object would have given."""

import argparse

import torch
from torch import nn

from nbddp._objects import encoder
from nbddp._objects.scan import Scan
from nbddp._objects.table import Namespace, Table


class Never(dict):
    def __setitem__(self, key, value):
        pass


def test_forms_change_no_record_and_spare_most_of_the_pickling(monkeypatch):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)), nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1, stride=2))
    model[1].eval(), model[2].requires_grad_(False), model[3].double(), model[4].register_forward_hook(print)
    model[5].weight.grad, model[6].weight.marked, model[7].note = torch.ones(2, 2), True, 1
    model[8].weight.data, model[9].weight.marked = model[8].weight.data.t(), 1
    model[10].weight.register_hook(print)
    values = (0, 0.0, -0.0, False, None, "0", (0,), (0.0,), ..., "==SUPPRESS==", argparse.SUPPRESS, b"0")
    variables = {"model": model, "alike": [[[value], {value: value}, {value}] for value in values]}
    encoded, encode = [], encoder.Encoder.encode
    monkeypatch.setattr(encoder.Encoder, "encode", lambda self, parts: encoded.append(1) or encode(self, parts))
    table = Table(Namespace(variables), in_notebook=True)
    for _ in range(2):  # new objects, and then known ones
        quick, slow = Scan(table, 1), Scan(table, 1)
        slow._forms, slow._encoder._storages = Never(), Never()
        slow.visit(variables)
        encoded.clear()
        quick.visit(variables)
        assert quick.records == slow.records and not quick.failures
        quick.commit(quick.changes())
    assert len(encoded) < len(quick.records) / 8
