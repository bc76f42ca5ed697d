"""`save` and `barrier`. Every rank calls them, and gets the same result or the same error.

The file is never seen half written. It holds what the notebook would have: plain, whole models, on the CPU.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import operator
import os
import pickle
import secrets
import shutil
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from nbddp import _host
from nbddp._compat.pytorch.compiled import uncompiled
from nbddp._compat.pytorch.modules import hook_tables
from nbddp._objects import dispatch
from nbddp._objects.kinds import dtensors
from nbddp._objects.kinds.instances import NEW, Objects
from nbddp._training import world
from nbddp._training.collectives.exchange import agreed, by_rank, exchange

_CALLER = "nbddp.save"
_OTHER_FORMATS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".npy", ".npz", ".parquet", ".safetensors")
_saving = contextvars.ContextVar("saving", default=False)


def barrier() -> None:
    """Wait until every rank has come this far."""
    exchange("nbddp.barrier", None)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write rank 0's `obj` as `torch.save` would, and return on every rank once the file is there.

    Models lose their DDP and `torch.compile` wrappers, sharded tensors are made whole, and tensors load on the CPU.
    If it fails, an earlier file at `path` is left as it was.
    """
    shards: list[Any] = []

    def offer() -> list[tuple[int, ...]]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"it takes an object and then a path, but the path is a {type(path).__name__}.")
        if dtensors.may_exist():
            _ShardFinder(shards).dump(obj)
        return [tuple(shard.shape) for shard in shards]

    shapes = agreed(_CALLER, offer)  # which also keeps the file as it is while a rank may still be reading it
    if any(theirs != shapes[0] for theirs in shapes):
        counts = by_rank([len(theirs) for theirs in shapes])
        raise ValueError(
            f"{_CALLER}: the sharded tensors differ between ranks ({counts}). Pass the same on every rank."
        )
    wholes = {}
    for shard in shards:  # one at a time, since the whole model may not fit on a GPU
        whole = shard.detach().full_tensor()
        if world.rank() == 0:
            whole = whole.cpu()
            wholes[id(shard)] = nn.Parameter(whole, shard.requires_grad) if isinstance(shard, nn.Parameter) else whole

    def write() -> OSError | None:
        try:
            if world.rank() == 0:
                _write(obj, os.path.realpath(os.path.expanduser(path)), wholes)
        except OSError as error:  # every rank raises it as what it is
            return type(error)(error.errno, error.strerror or str(error), os.fspath(path))
        return None

    if failure := agreed(_CALLER, write)[0]:
        raise failure
    if os.fspath(path).lower().endswith(_OTHER_FORMATS):
        _host.current.notice(
            f"nbddp.save has written {os.fspath(path)!r} in torch's format, whatever its name says. For another "
            "format, call its own writer under `if rank == 0:`, and then nbddp.barrier()."
        )


def _write(obj: Any, path: str, wholes: dict[int, torch.Tensor]) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path!r} is a folder or a device. Give the path of a file.")
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".nbddp-{secrets.token_hex(8)}.partial")
    pickling = types.SimpleNamespace(__name__="pickle", Pickler=type("Pickler", (_Unwrapping,), {"wholes": wholes}))
    _have_tensors_load_on_cpu()
    token = _saving.set(True)
    try:
        with open(partial, "xb") as file:
            torch.save(obj, file, pickle_module=pickling)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there is no earlier file, or the disk has no permissions
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        _saving.reset(token)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


@functools.cache
def _have_tensors_load_on_cpu() -> None:
    """Or every rank would load them on rank 0's GPU. Unlike copying them first, this keeps what shares memory."""
    torch.serialization.register_package(1, _location, _leave_to_torch)


def _location(storage: object) -> str | None:
    return "cpu" if _saving.get() else None


def _leave_to_torch(storage: object, location: str) -> None:
    return None


class _Unwrapping(pickle.Pickler):
    wholes: dict[int, torch.Tensor]

    def reducer_override(self, obj: Any) -> Any:
        if dtensors.is_shard(obj):
            return self.wholes[id(obj)].__reduce_ex__(2)
        if not isinstance(obj, nn.Module):
            return NotImplemented
        inner = (
            obj.module if isinstance(obj, nn.parallel.DistributedDataParallel | nn.DataParallel) else uncompiled(obj)
        )
        if inner is not obj:
            return operator.getitem, ((inner,), 0)
        kind = dispatch.for_class(type(obj))
        if not isinstance(kind, Objects):
            return NotImplemented
        make, args, state, *rest = kind.reduced(obj)  # without what FSDP, Accelerate or Lightning hung on it
        if type(state) is dict:
            empty = {name: OrderedDict[int, Any]() for name in sorted(hook_tables())}
            state = empty | {name: part for name, part in state.items() if not name.startswith("_nbddp")}
        if make is NEW and args[0] is not type(obj):  # pickle refuses that way to another class
            make = object.__new__
        return make, args, state, *rest[:3]


class _ShardFinder(_Unwrapping):
    """Meets an object's sharded tensors in an order that is the same on every rank, and writes nothing down."""

    def __init__(self, found: list[Any]) -> None:
        super().__init__(io.BytesIO())
        self._found = found

    def reducer_override(self, obj: Any) -> Any:
        if dtensors.is_shard(obj):
            self._found.append(obj)
        is_bulk = isinstance(obj, torch.Tensor) or type(obj).__module__.startswith(("numpy", "pandas"))
        return (int, ()) if is_bulk else super().reducer_override(obj)
