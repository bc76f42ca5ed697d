"""Fits Accelerate, and the Transformers `Trainer` that is built on it, to a rank.

Accelerate keeps one state per process and refuses to change it. Here it lasts until a later cell makes a new
`Accelerator`; the earlier ones then keep the state that they had.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.import_hooks import when_imported
from nbddp._compat.patching import around, everywhere, for_this_cell
from nbddp._compat.pytorch import cuda
from nbddp._compat.pytorch.compiled import compiled_from
from nbddp._integrations import prepared
from nbddp._objects.kinds import attachments
from nbddp._resources import free_memory

#: The state that there is, if any, was made by an earlier cell.
_inherited = False


def install() -> None:
    if not cuda.on_gpu():  # left alone, it runs as one process, or takes a GPU
        os.environ["ACCELERATE_USE_CPU"] = "true"
    elif _host.current.device != f"cuda:{os.environ['LOCAL_RANK']}":  # which is the GPU that it would take
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(_host.current.device)
    when_imported("accelerate.state", _adapt_state)
    when_imported("accelerate.accelerator", _adapt_accelerator)
    if cuda.on_gpu():
        when_imported("accelerate.utils.modeling", lambda module: everywhere(module, "get_max_memory", _own_memory))


def _own_memory(original: Any, max_memory: Any = None) -> Any:
    """`device_map="auto"` spreads a model over the GPUs that this lists. The others' are not this rank's to fill."""
    if max_memory is None and os.environ["LOCAL_WORLD_SIZE"] != "1":
        max_memory = {cuda.own_index(): cuda.free_memory(), "cpu": free_memory()}
    return original(max_memory)


def begin_cell() -> None:
    global _inherited
    _inherited = True
    if (module := sys.modules.get("accelerate.state")) and dist.is_initialized():
        for cls in (module.PartialState, module.AcceleratorState):
            if cls._shared_state:  # --compare runs a cell in a world of one, and then in the pool's
                cls._shared_state["num_processes"] = dist.get_world_size()


def _adapt_state(module: Any) -> None:
    def construct(original: Any, self: Any, cpu: bool = False, **kwargs: Any) -> None:
        original(self, cpu or not cuda.on_gpu(), **kwargs)

    def wait(original: Any, self: Any) -> None:
        if self.device.index in (None, self.local_process_index):
            original(self)
        else:  # it would name the GPU by the local rank
            dist.barrier()

    def reset(original: Any, *args: Any, **kwargs: Any) -> None:
        _start_afresh()  # making TrainingArguments does this, which would end the trainers of earlier cells
        original(*args, **kwargs)

    around(module.AcceleratorState, "_reset_state", reset)
    around(module.PartialState, "__init__", construct)
    around(module.PartialState, "wait_for_everyone", wait)


def _start_afresh() -> None:
    """Once a cell, let go of the earlier cells' state without clearing it, as their objects go on using it."""
    global _inherited
    if _inherited:
        _inherited = False
        module = sys.modules["accelerate.state"]
        module.AcceleratorState._shared_state = module.SharedDict()
        if module.GradientState._shared_state:  # a stop while it accumulates leaves optimizers skipping their steps
            module.GradientState._shared_state["sync_gradients"] = True


def _adapt_accelerator(module: Any) -> None:
    def construct(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        _start_afresh()
        original(self, *args, **kwargs)

    def prepare_all(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *(prepared.for_owner(obj, self) for obj in args), **kwargs)

    cls = module.Accelerator
    around(cls, "__init__", construct)
    around(cls, "__init__", for_this_cell(*(f"ACCELERATE_USE_{name}" for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM"))))
    around(cls, "prepare", prepare_all)
    around(cls, "prepare_model", _prepare_model)
    for method, parameter in (("data_loader", "data_loader"), ("optimizer", "optimizer"), ("scheduler", "scheduler")):
        around(cls, f"prepare_{method}", _noting(parameter))


def _noting(parameter: str) -> Any:
    def prepare(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        given = prepared.for_owner(args[0] if args else kwargs.pop(parameter), self)
        result = original(self, given, *args[1:], **kwargs)
        prepared.note(result, given, self)
        return result

    return prepare


def _prepare_model(original: Any, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    model = prepared.for_owner(model, self)
    wrapped = isinstance(model, DistributedDataParallel) or compiled_from(model)
    if not wrapped and (model not in self._models or self.distributed_type.name in ("MULTI_CPU", "MULTI_GPU")):
        # Evaluating marks the plain model as prepared, after which it would be trained without DDP.
        vars(model).pop("_is_accelerate_prepared", None)
        if "_original_forward" in vars(model):  # the mixed precision of an earlier accelerator
            attachments.restore_forward(vars(model))
    result = original(self, model, *args, **kwargs)
    prepared.note(result, model, self)
    wrapper = (compiled_from(result) or (result,))[0]
    if isinstance(wrapper, DistributedDataParallel) and wrapper.device_ids:  # it was given the local rank
        wrapper.device_ids, wrapper.output_device = [self.device.index], self.device.index
    return result


def _join_arguments(args: Any) -> None:
    """Setting them up would clear the state that the accelerators of earlier cells still use."""
    global _inherited
    cls = importlib.import_module("accelerate.state").AcceleratorState
    before, cls._shared_state = (cls._shared_state, _inherited), {}
    try:
        args._setup_devices  # noqa: B018  # a cached property, which makes `distributed_state`
    finally:
        cls._shared_state, _inherited = before


def _join_state(state: Any) -> None:
    """Accelerate's states share one `__dict__` per process, and a copy has its own."""
    cls, copied = type(state), vars(state)
    if cls.__name__ == "AcceleratorState":
        _start_afresh()
        if not cls._shared_state:
            options = {name: copied.get(name) for name in ("dynamo_plugin", "parallelism_config")}
            options["dynamo_plugin"] = options["dynamo_plugin"] or sys.modules["accelerate.utils"].TorchDynamoPlugin()
            cls(mixed_precision=copied.get("_mixed_precision"), _from_accelerator=True, **options)
    elif cls.__name__ == "GradientState":
        cls().plugin_kwargs = copied.get("plugin_kwargs", {})
    else:
        cls()
    state.__dict__ = cls._shared_state


def _join_trainer(trainer: Any) -> None:
    trainer._train_batch_size = trainer.args.train_batch_size  # in the kernel, it was multiplied by the GPUs
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    if trainer.place_model_on_device and isinstance(trainer.model, torch.nn.Module):
        trainer.model.to(trainer.args.device)


JOINERS = {
    "transformers.TrainingArguments": _join_arguments,
    "accelerate.PartialState": _join_state,
    "accelerate.AcceleratorState": _join_state,
    "accelerate.GradientState": _join_state,
    "transformers.Trainer": _join_trainer,
}
