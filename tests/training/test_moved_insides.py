"""A release of torch that has moved a private name costs one feature, and never gives a wrong result."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from training.recipes import fit, loader, mlp

import nbddp
from nbddp._compat.features import Feature
from nbddp._compat.pytorch import autograd, dataloader, ddp_steps, norm_layers

ROWS = [
    row
    for module in (autograd, dataloader, ddp_steps, norm_layers)
    for row in vars(module).values()
    if isinstance(row, Feature)
]


@contextlib.contextmanager
def failing(row):
    with mock.patch.dict(vars(row), fault="it has moved"):
        vars(row).pop("holds", None)
        yield


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_each_row_holds_and_its_probe_draws_no_random_number(row):
    before = torch.get_rng_state()
    assert Feature.fault.func(row) == ""
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("pick", [lambda: ddp_steps.STEERING, lambda: autograd.BACKWARD_PASSES])
def test_prepare_refuses_a_model_that_it_cannot_steer(two, pick):
    def check():
        with failing(pick()):
            nbddp.prepare(mlp())

    assert "nbddp.prepare cannot wrap a model" in two.error(check)


def test_only_a_loader_with_persistent_workers_is_refused():
    with failing(dataloader.PERSISTENT_WORKERS):
        assert [batch.tolist() for batch in nbddp.prepare(DataLoader(range(3), 2))] == [[0, 1], [2]]
        with pytest.raises(Exception, match="persistent_workers=False"):
            iter(nbddp.prepare(DataLoader(range(3), num_workers=1, persistent_workers=True)))


def test_a_guard_that_cannot_look_says_so_once_and_training_goes_on(two):
    def check():
        with failing(autograd.STORAGE_CHECKS):
            fit(nbddp.prepare(mlp()), loader())

    two.run(check)
    assert len(two.notices) == 1 and "the same_batches guard is off" in two.notices[0]


def test_torch_s_own_batch_norms_are_known_without_their_base_class():
    with failing(norm_layers.BATCH_NORMS):
        layers = [nn.BatchNorm2d(1), nn.SyncBatchNorm(1), nn.InstanceNorm1d(1)]
        assert [norm_layers.is_batch_norm(layer) for layer in layers] == [True, True, False]
