"""`prepare`: check the arguments on every rank, and only then wrap them, so that all succeed or all raise alike.

It runs on a rank, under torchrun and in a plain cell, where a model is returned as it is.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from nbddp import _host
from nbddp._compat.pytorch import compiled
from nbddp._training import world
from nbddp._training.collectives import module_checks
from nbddp._training.collectives.exchange import agreed, by_rank
from nbddp._training.collectives.operations import sync
from nbddp._training.data import same_data, sample_order
from nbddp._training.data.prepared_loader import LoaderView, PreparedLoader
from nbddp._training.guards import data_parallel, hyperparameters
from nbddp._training.guards.evidence import POINT_TO_MAP
from nbddp._training.model.replica import DDP_OPTIONS, IndexableReplica, Replica, fits_reducer, options_of

_log = logging.getLogger(__name__)

_CALLER = "nbddp.prepare"


class _Facts(NamedTuple):
    """What the ranks compare about one argument."""

    kind: str
    layout: list[str] | None = None
    length: int | None = None
    selection: str = ""
    drawn_from: str = ""
    glance: str = ""
    reusable: bool = False


def prepare(
    *models_and_loaders: Any,
    per_rank: bool | None = None,
    higher_order: bool | None = None,
    sync_batchnorm: bool | None = None,
    **ddp_options: Any,
) -> Any:
    """Make models and DataLoaders train on all ranks as they would in one process.

    A model moves to this rank's device and is wrapped in DistributedDataParallel; its attributes, methods and
    `state_dict` keys stay as they were. A loader's batches are split between the ranks and moved to the device.
    There is one result for each argument, bare if there is only one. Every rank must call it.

    per_rank: `batch_size` is each rank's, as is usual with DDP, rather than that of all ranks together.
    higher_order: average gradients when a backward pass ends, which is right for gradient penalties and MAML.
    sync_batchnorm: batch-norm layers use the statistics of the whole batch.
    ddp_options: passed to DistributedDataParallel.

    The three switches are off by default. Something that is prepared again keeps those it had.
    """
    switches = {"higher_order": higher_order, "sync_batchnorm": sync_batchnorm}
    given = {name: bool(value) for name, value in switches.items() if value is not None} | ddp_options
    world.ensure_group()

    def examine() -> tuple[list[_Facts], str]:
        if not models_and_loaders:
            raise TypeError("give it at least one model or DataLoader.")
        if unknown := sorted(set(ddp_options) - DDP_OPTIONS):
            raise TypeError(f"{unknown[0]!r} is an option neither of prepare nor of DistributedDataParallel.")
        plain = {name: value for name, value in sorted(given.items()) if isinstance(value, (bool, int, float))}
        facts = [_examine(item, place, given) for place, item in enumerate(models_and_loaders, 1)]
        return facts, repr({"per_rank": bool(per_rank)} | plain)

    facts, settings = zip(*agreed(_CALLER, examine), strict=True)
    _require_same("the arguments differ", [", ".join(fact.kind for fact in mine) for mine in facts], "Pass the same")
    _require_same("the options differ", settings, "Pass the same")
    by_argument = list(zip(*facts, strict=True))
    for item, each in zip(models_and_loaders, by_argument, strict=True):
        _compare(item, each)

    _log.debug("preparing %s with %s", [fact.kind for fact in facts[0]], settings[0])
    results: dict[int, Any] = {}  # by id: an argument that is given twice is wrapped once
    for item, each in zip(models_and_loaders, by_argument, strict=True):
        if id(item) in results:
            continue
        if isinstance(item, nn.Module):
            results[id(item)] = item if all(fact.reusable for fact in each) else _wrap(item, given)
        elif isinstance(item, PreparedLoader):
            unchanged = per_rank in (None, item.per_rank)
            results[id(item)] = item if unchanged else PreparedLoader(item.loader, bool(per_rank))
        else:
            results[id(item)] = PreparedLoader(item, bool(per_rank))
    ordered = tuple(results[id(item)] for item in models_and_loaders)
    return ordered[0] if len(ordered) == 1 else ordered


def _examine(item: Any, place: int, given: dict[str, Any]) -> _Facts:
    if isinstance(item, nn.Module):
        model, wrapper = _unwrap(item)
        data_parallel.excuse(item)
        if world.world_size() > 1:
            module_checks.require_whole(model)
        if given.get("sync_batchnorm") and any("BatchNorm" in getattr(m, "original_name", "") for m in model.modules()):
            raise ValueError("sync_batchnorm cannot reach layers inside TorchScript. Prepare the unscripted model.")
        if world.in_plain_cell():
            world.follow(model)
        elif {tensor.device for _, tensor in module_checks.named_tensors(model)} - {world.device()}:
            model.to(world.device())  # here, so that running out of memory on one rank is an error on all
        reusable = isinstance(wrapper, Replica) and not isinstance(item, nn.DataParallel) and fits_reducer(wrapper)
        unchanged = reusable and given.items() <= options_of(wrapper).items()
        return _Facts("a model", layout=module_checks.layout(model), reusable=unchanged)
    if isinstance(item, (DataLoader, PreparedLoader)):
        loader = item.loader if isinstance(item, PreparedLoader) else item
        sample_order.require_unsplit(loader)
        length = sample_order.length_of(loader.dataset)
        if world.world_size() == 1:
            return _Facts("a loader", length=length)
        return _Facts(
            "a loader",
            length=length,
            selection=same_data.selection(loader),
            drawn_from=same_data.drawn_from(loader),
            glance=same_data.glance(loader),
        )
    what = f"argument {place}, of type {type(item).__name__},"
    raise TypeError(f"{what} is neither a torch.nn.Module nor a DataLoader. {_advice(item)}")


def _advice(item: Any) -> str:
    if isinstance(item, (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)):
        return "Optimizers and schedulers need no preparing: leave it out."
    if isinstance(item, LoaderView):
        return "A shard is ready to use as it is; for training, prepare the DataLoader itself."
    if isinstance(item, type) and issubclass(item, nn.Module):
        return f"Pass an instance: {item.__name__}(...)."
    if isinstance(item, (list, tuple)) and item and all(isinstance(one, (nn.Module, DataLoader)) for one in item):
        return "Pass them one by one: nbddp.prepare(*items)."
    if isinstance(item, (Dataset, torch.Tensor, np.ndarray, list, range)):
        return "Put the data in a DataLoader first."
    return "Pass only models and loaders."


def _compare(item: Any, each: tuple[_Facts, ...]) -> None:
    if each[0].layout is not None:
        module_checks.require_alike(_CALLER, [fact.layout or [] for fact in each], POINT_TO_MAP)
        hyperparameters.preparing(_unwrap(item)[0])
        return
    advice = "It splits the data itself, so pass the same, whole loader"
    _require_same("the dataset's length differs", [fact.length for fact in each], advice)
    if len({fact.selection for fact in each}) > 1:
        raise ValueError(
            f"{_CALLER}: the loader's batch size or choice of samples differs between ranks. {advice} on every rank, "
            f"and seed any random split alike. {POINT_TO_MAP}"
        )
    loader = item.loader if isinstance(item, PreparedLoader) else item
    if len({fact.drawn_from for fact in each}) > 1:
        _host.current.notice(
            "nbddp.prepare was given a sampler over different data on each rank. All ranks train one model, on the "
            f"samples that rank 0's picks. Pass the same sampler on every rank. {POINT_TO_MAP}"
        )
    elif len({fact.glance for fact in each}) > 1 and same_data.samples_differ(_CALLER, loader):
        _host.current.notice(
            "nbddp.prepare was given different data on each rank. The ranks train one model together, each on a part "
            f"of every batch of its own data. Pass the same, whole dataset on every rank. {POINT_TO_MAP}"
        )


def _require_same(what: str, found: Any, advice: str) -> None:
    if len(set(found)) > 1:
        raise ValueError(f"{_CALLER}: {what} between ranks ({by_rank(found)}). {advice} on every rank. {POINT_TO_MAP}")


def _unwrap(item: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The model inside any DataParallel or DDP, and the DDP wrapper if there is one."""
    wrapper = None
    while True:
        inner = compiled.uncompiled(item)
        if isinstance(inner, (DistributedDataParallel, nn.DataParallel)):
            item = inner
        if not isinstance(item, (DistributedDataParallel, nn.DataParallel)):
            return item, wrapper
        wrapper = item if isinstance(item, DistributedDataParallel) else wrapper
        item = item.module


def _wrap(item: nn.Module, given: dict[str, Any]) -> nn.Module:
    model, wrapper = _unwrap(item)
    # A pool of one gets a wrapper too, since its variables may be handed on to a larger pool.
    on_rank = world.world_size() > 1 or (_host.current.device is not None and not world.is_alone())
    if not on_rank:
        if not hasattr(model, "no_sync"):
            # So that the same loop runs in a plain cell. It is the standard library's, so a saved model needs no nbddp.
            vars(model)["no_sync"] = contextlib.nullcontext
        return model
    if not any(tensor.requires_grad for _, tensor in module_checks.named_tensors(model)):
        _log.debug("the %s has nothing to train, so it gets no wrapper", type(model).__name__)
        if given.get("init_sync", True):
            sync(model)
        return model
    options = {"higher_order": False, "sync_batchnorm": False} | options_of(wrapper) | given
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        options["higher_order"] = True  # a container is used through its parts, where only this mode can see it
    if options["higher_order"]:
        options |= {"static_graph": False, "find_unused_parameters": False}  # both concern only the reducer
    if (device := world.device()).type != "cpu":
        options.setdefault("device_ids", [device.index])
    _log.debug("wrapping a %s on %s; higher_order=%s", type(model).__name__, device, options["higher_order"])
    wrapper_class = IndexableReplica if hasattr(type(model), "__getitem__") else Replica
    return wrapper_class(model, **options)
