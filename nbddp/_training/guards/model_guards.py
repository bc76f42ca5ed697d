"""The guards on models: nn.DataParallel on a rank, and a DDP model that every rank trains on the same batches.

A DDP model is watched for its first few steps of a cell. After that a step costs one look-up.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.pytorch.autograd import backward_id, uncompiled, untraced
from nbddp._training import batch_shares, pytrees
from nbddp._training.guards import naming, sampler_guards

_STEPS = 3  # one shared batch may be a warm-up or a smoke test
_FORWARDS = 32  # give up on a model whose forward passes lead to no backward pass


@dataclass
class _Record:
    name: str
    key: str
    noisy: bool  # dropout makes gradients differ even for equal batches
    forwards: int = 0
    backward: int = -1
    steps: list[str] = field(default_factory=list)


_records: weakref.WeakKeyDictionary[nn.Module, _Record] = weakref.WeakKeyDictionary()
_unfinished: dict[str, _Record] = {}  # these outlive their wrapper, which may be a temporary
_keys: list[str] = []
_unused: dict[int, str] = {}  # the DataParallel wrappers made in this cell and not yet called, by id
_named: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def install() -> None:
    run = DistributedDataParallel._run_ddp_forward
    construct, scatter_and_run = nn.DataParallel.__init__, nn.DataParallel.forward

    @functools.wraps(construct)
    def guarded_init(self: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if naming.active("data_parallel"):
            _unused[id(self)] = _name_of(self)  # it may yet be handed to `prepare`

    @functools.wraps(run)
    @untraced
    def guarded_run(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        output = run(self, *args, **kwargs)  # type: ignore[no-untyped-call]
        if not torch.compiler.is_compiling():
            after_ddp_forward(self, (args, kwargs), output)
        return output

    @functools.wraps(scatter_and_run)
    @untraced
    def guarded_forward(self: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _before_data_parallel(self)
        return scatter_and_run(self, *args, **kwargs)

    DistributedDataParallel._run_ddp_forward = guarded_run  # type: ignore[method-assign]
    nn.DataParallel.__init__ = guarded_init  # type: ignore[method-assign]
    nn.DataParallel.forward = guarded_forward  # type: ignore[method-assign]


def excuse(module: nn.Module) -> None:
    """`prepare` is taking the model out of this wrapper."""
    _unused.pop(id(module), None)


def end_cell() -> None:
    for name in _unused.values():
        _point_to_prepare(name)
    for record in list(_unfinished.values()):
        if len(record.steps) > 1:
            _offer(record)
    for collection in (_records, _unfinished, _keys, _unused, _named):
        collection.clear()


@uncompiled
def _before_data_parallel(wrapper: nn.DataParallel[Any]) -> None:
    if wrapper not in _named and naming.active("data_parallel"):
        _named.add(wrapper)
        excuse(wrapper)
        _point_to_prepare(_name_of(wrapper))


def _name_of(wrapper: nn.DataParallel[Any]) -> str:
    return naming.describe("DataParallel model", lambda value: value is wrapper, lambda value: _holds(value, wrapper))


def _point_to_prepare(name: str) -> None:
    _host.current.notice(
        f"{name} is on a rank, where nn.DataParallel competes for the other ranks' GPUs and averages nothing between "
        "ranks. Use nbddp.prepare(model) in its place."
    )


@uncompiled
def after_ddp_forward(wrapper: DistributedDataParallel, inputs: Any, output: Any) -> None:
    training = torch.is_grad_enabled()
    sampler_guards.saw_forward(training)
    if not training:
        return
    if "_nbddp" not in vars(wrapper) and (share := batch_shares.current()) and not share.even:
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
    if not naming.active("same_batches"):
        return _Record("", "", noisy=False, forwards=_FORWARDS)
    model = wrapper.module
    name = naming.describe("model", lambda value: value is wrapper or value is model, lambda v: _holds(v, model))
    noisy = any(isinstance(layer, _DropoutNd) and layer.training and layer.p > 0 for layer in model.modules())
    record = _Record(name, f"same_batches {_keys.count(name)} {name}", noisy)
    _keys.append(name)
    _unfinished[record.key] = record
    return record


def _watch(record: _Record, inputs: Any, output: Any) -> None:
    tensors = pytrees.tensors_in(inputs)
    if not tensors or (any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()):
        return
    if torch._C._are_functorch_transforms_active():  # their tensors have no storage to read
        return
    batch = pytrees.fingerprint(inputs)
    for node in {id(t.grad_fn): t.grad_fn for t in pytrees.tensors_in(output) if t.grad_fn is not None}.values():
        node.register_prehook(functools.partial(_at_output, record, batch))


@uncompiled
def _at_output(record: _Record, batch: str, grads: Any) -> None:
    """Equal inputs are not enough: ranks may fit different targets, or different masks of one graph."""
    if record.key not in _unfinished or record.backward == backward_id() or torch.is_grad_enabled():
        return
    record.backward = backward_id()
    readable = not record.noisy and all(grad is None or torch._C._has_storage(grad) for grad in grads)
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


def _holds(value: Any, part: nn.Module) -> bool:
    return issubclass(type(value), nn.Module) and any(child is part for child in value.modules())
