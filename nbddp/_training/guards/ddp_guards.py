"""The guards on a DDP model, on a rank: every rank trains on the same batches; or a batch is uneven, and unweighed.

A model is watched for its first few steps of a cell. After that a step costs one look-up.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.pytorch import autograd, ddp_steps
from nbddp._compat.pytorch.autograd import backward_id, uncompiled
from nbddp._training import batch_shares, pytrees
from nbddp._training.guards import naming

_STEPS = 3  # one shared batch may be a warm-up or a smoke test
_FORWARDS = 32  # give up on a model whose forward passes lead to no backward pass
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


@dataclass
class _Record:
    name: str
    key: str
    noisy: bool  # dropout makes gradients differ even for equal batches
    forwards: int = 0
    backward: int = -1  # the id of the latest backward pass
    steps: list[str] = field(default_factory=list)  # a digest of each


_records: weakref.WeakKeyDictionary[nn.Module, _Record] = weakref.WeakKeyDictionary()
_unfinished: dict[str, _Record] = {}  # these outlive their wrapper, which may be a temporary
_names: list[str] = []  # of the models watched in this cell, which may repeat


def install() -> None:
    ddp_steps.observe_forward(_saw_forward)


def end_cell() -> None:
    for record in list(_unfinished.values()):
        if len(record.steps) > 1:
            _offer(record)
    for collection in (_records, _unfinished, _names):
        collection.clear()


def _saw_forward(wrapper: DistributedDataParallel, inputs: Any, output: Any) -> None:
    if not torch.is_grad_enabled():
        return
    share = None if "_nbddp" in vars(wrapper) else batch_shares.current()
    if share and not share.even:
        share.trained = True
        _host.current.notice(
            "a plain DistributedDataParallel model is trained on a prepared loader's batch that does not split evenly, "
            "and cannot weigh it. Wrap the model with nbddp.prepare(model) instead."
        )
    record = _records.get(wrapper)
    if record is None:
        record = _records[wrapper] = _start(wrapper)
    if record.forwards < _FORWARDS and len(record.steps) < _STEPS:
        record.forwards += 1
        if batch_shares.in_use() is None:  # a prepared loader's batches are split, even where their samples look alike
            _watch(record, inputs, output)


def _start(wrapper: DistributedDataParallel) -> _Record:
    if not (naming.active("same_batches") and autograd.BACKWARD_PASSES.holds and autograd.STORAGE_CHECKS.holds):
        return _Record("", "", noisy=False, forwards=_FORWARDS)
    model = wrapper.module
    name = naming.describe_model("model", wrapper, model)
    noisy = any(isinstance(layer, _DROPOUTS) and layer.training and layer.p > 0 for layer in model.modules())
    record = _Record(name, f"same_batches {_names.count(name)} {name}", noisy)
    _names.append(name)
    _unfinished[record.key] = record
    return record


def _watch(record: _Record, inputs: Any, output: Any) -> None:
    tensors = pytrees.tensors_in(inputs)
    if not tensors or (any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()):
        return
    if autograd.in_functorch():
        return
    batch = pytrees.fingerprint(inputs)
    for node in pytrees.grad_fns_in(output):
        node.register_prehook(functools.partial(_at_output, record, batch))


@uncompiled
def _at_output(record: _Record, batch: str, grads: Any) -> None:
    """Equal inputs are not enough: ranks may fit different targets, or different masks of one graph."""
    if record.key not in _unfinished or record.backward == backward_id() or torch.is_grad_enabled():
        return
    record.backward = backward_id()
    readable = not record.noisy and all(grad is None or autograd.has_storage(grad) for grad in grads)
    record.steps.append(batch + (pytrees.fingerprint(grads) if readable else ""))
    if len(record.steps) == _STEPS:
        _offer(record)


def _offer(record: _Record) -> None:
    del _unfinished[record.key]
    _host.current.compare(
        record.key,
        " ".join(record.steps),
        if_same=f"every rank trains {record.name} on the same batches, so more ranks add nothing. "
        "Split the data with nbddp.prepare(loader) or a DistributedSampler.",
    )
