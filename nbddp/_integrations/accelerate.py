"""Accelerate. Its kinds serve every process, and its patches fit it to a rank.

Accelerate keeps one state per process and refuses to change it. On a rank it lasts until a later cell makes a new
`Accelerator`; the earlier ones then keep the state that they had.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp import _host
from nbddp._compat.features import Feature
from nbddp._compat.patching import for_this_cell
from nbddp._compat.probes import uses_attributes
from nbddp._compat.pytorch import compiled, cuda
from nbddp._errors import NbddpError
from nbddp._integrations import prepared
from nbddp._integrations.framework import Framework, everywhere_on_import, install_on_import
from nbddp._integrations.trainers import Join, PartlyOwn, Stage, Summary, Trainers
from nbddp._objects.kinds.attachments import Attachment, home_of
from nbddp._resources import free_memory

_log = logging.getLogger(__name__)

_PLUGIN_VARIABLES = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_MEGATRON_LM")
#: The state that there is, if any, was made by an earlier cell.
_inherited = False
#: This rank is in a map: a world of one, on a node whose other GPUs are other ranks'.
_in_map = False


def _install() -> None:
    if not cuda.on_gpu():  # left alone, it runs as one process, or takes a GPU
        os.environ["ACCELERATE_USE_CPU"] = "true"
    elif _host.current.device != f"cuda:{os.environ['LOCAL_RANK']}":  # which is the GPU that it would take
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(_host.current.device)
    install_on_import("accelerate.state", _STATE)
    install_on_import("accelerate.accelerator", _ACCELERATOR)
    if cuda.on_gpu():
        everywhere_on_import(_DEVICE_MAPS, _own_memory)


def _start_script(device_type: str) -> None:
    if device_type == "cpu":
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or it silently trains each rank alone


def _change_world() -> None:
    """It remembers the world that it first saw. That of a plain cell would leave each rank training alone."""
    if module := sys.modules.get("accelerate.state"):
        _STATE.require()
        module.AcceleratorState._reset_state(True)


def _own_memory(original: Any, max_memory: Any = None) -> Any:
    """`device_map="auto"` spreads a model over the GPUs that this lists. The others' are not this rank's to fill."""
    if max_memory is None and (_in_map or os.environ["LOCAL_WORLD_SIZE"] != "1"):
        max_memory = {cuda.own_index(): cuda.free_memory(), "cpu": free_memory()}
    return original(max_memory)


# The state of the process.


def _begin_cell() -> None:
    global _inherited
    _inherited = True
    module = sys.modules.get("accelerate.state")
    if module and dist.is_initialized() and _STATE.holds:
        for cls in (module.PartialState, module.AcceleratorState):
            if cls._shared_state:  # --compare runs a cell in a world of one, and then in the pool's
                cls._shared_state["num_processes"] = dist.get_world_size()


def _start_afresh() -> None:
    """Once a cell, let go of the earlier cells' state without clearing it, as their objects go on using it."""
    global _inherited
    if _inherited and _STATE.holds:
        _log.debug("leaving Accelerate's state to the objects of earlier cells")
        _inherited = False
        module = sys.modules["accelerate.state"]
        module.AcceleratorState._shared_state = module.SharedDict()
        if module.GradientState._shared_state:  # a stop while it accumulates leaves optimizers skipping their steps
            module.GradientState._shared_state["sync_gradients"] = True


@contextlib.contextmanager
def state_set_aside() -> Iterator[None]:
    """Whatever the block does, the state that the accelerators of earlier cells still use is left as it is."""
    global _inherited
    _STATE.require()
    cls = importlib.import_module("accelerate.state").AcceleratorState
    before, cls._shared_state = (cls._shared_state, _inherited), {}
    try:
        yield
    finally:
        cls._shared_state, _inherited = before


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Its states remember the rank and the world that they were made in."""
    global _in_map
    before = _swap_states({})
    _in_map = True
    device = {"ACCELERATE_TORCH_DEVICE": str(_host.current.device)} if cuda.on_gpu() else {}
    added = device.keys() - os.environ.keys()
    os.environ.update(device)
    try:
        yield
    finally:
        _in_map = False
        _swap_states(before)
        for name in added:
            os.environ.pop(name, None)


def _swap_states(states: dict[Any, Any]) -> dict[Any, Any]:
    """Returns those that there were. One that is not given starts empty."""
    module, before = sys.modules.get("accelerate.state"), {}
    if module and _STATE.holds:
        for cls in (module.PartialState, module.AcceleratorState, module.GradientState):
            before[cls], cls._shared_state = cls._shared_state, states.get(cls, module.SharedDict())
    return before


def _construct_state(original: Any, self: Any, cpu: bool = False, **kwargs: Any) -> None:
    original(self, cpu or not cuda.on_gpu(), **kwargs)


def _wait_for_everyone(original: Any, self: Any) -> None:
    if self.device.index in (None, self.local_process_index):
        original(self)
    else:  # it would name the GPU by the local rank
        dist.barrier()


def _reset(original: Any, *args: Any, **kwargs: Any) -> None:
    _start_afresh()  # making TrainingArguments does this, which would end the trainers of earlier cells
    original(*args, **kwargs)


def _join_state(state: Any) -> None:
    """Accelerate's states share one `__dict__` per process, and a copy has its own."""
    _STATE.require()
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


# Accelerators, and what they prepare.


def _construct_accelerator(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    _start_afresh()
    for_this_cell(*_PLUGIN_VARIABLES)(original, self, *args, **kwargs)


def _prepare_all(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    return original(self, *(prepared.for_owner(obj, self) for obj in args), **kwargs)


def _noting(parameter: str) -> Any:
    def prepare(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        given = prepared.for_owner(args[0] if args else kwargs.pop(parameter), self)
        result = original(self, given, *args[1:], **kwargs)
        prepared.note(result, given, self)
        return result

    return prepare


def _prepare_model(original: Any, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    model = prepared.for_owner(model, self)
    wrapped = isinstance(model, DistributedDataParallel) or compiled.compiled_from(model)
    if not wrapped and (model not in self._models or self.distributed_type.name in ("MULTI_CPU", "MULTI_GPU")):
        # Evaluating marks the plain model as prepared, after which it would be trained without DDP.
        vars(model).pop("_is_accelerate_prepared", None)
        if "_original_forward" in vars(model):  # the mixed precision of an earlier accelerator
            _undo_mixed_precision(vars(model))
    result = original(self, model, *args, **kwargs)
    prepared.note(result, model, self)
    wrapper = compiled.uncompiled(result)
    if isinstance(wrapper, DistributedDataParallel) and wrapper.device_ids:  # it was given the local rank
        wrapper.device_ids, wrapper.output_device = [self.device.index], self.device.index
    return result


def _undo_mixed_precision(attributes: dict[str, Any]) -> None:
    original = attributes["forward"] = attributes.pop("_original_forward")
    if type(original) is types.MethodType and original.__func__ is getattr(type(original.__self__), "forward", None):
        del attributes["forward"]


class _OnModules(Attachment):
    def detach(self, module: Any, attributes: dict[str, Any]) -> None:
        attributes.pop("_is_accelerate_prepared", None)
        if "_original_forward" in attributes and home_of(attributes.get("forward")).startswith("accelerate."):
            _undo_mixed_precision(attributes)
        if _names_only_gpus(attributes.get("hf_device_map")):  # it is placement, which is each side's own
            del attributes["hf_device_map"]

    def attach(self, module: Any, attributes: dict[str, Any]) -> None:
        if _names_only_gpus(vars(module).get("hf_device_map")):
            attributes.setdefault("hf_device_map", module.hf_device_map)


def _names_only_gpus(device_map: Any) -> bool:
    return isinstance(device_map, dict) and {"cpu", "disk"}.isdisjoint(map(str, device_map.values()))


def _join_hook(hook: Any) -> None:
    """A device map's hook sends its layer's inputs to one of the kernel's GPUs. Here, every layer is on this rank's."""
    hook.execution_device = _host.current.device


class AcceleratorSummary(Summary):
    def unwrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _host.current.device is not None:
            raise NbddpError(self._why())
        return model  # the notebook has the plain model already


_STATE = Feature(
    "Fitting Accelerate's state to a rank",
    "accelerate",
    "each new Accelerator needs `%ddp restart` first, and must be made in a %%ddp cell",
    needs=[
        "accelerate.state:SharedDict",
        *(f"accelerate.state:{name}State._shared_state" for name in ("Partial", "Accelerator", "Gradient")),
    ],
    patches={
        "accelerate.state:AcceleratorState._reset_state": _reset,
        "accelerate.state:PartialState.__init__": _construct_state,
        "accelerate.state:PartialState.wait_for_everyone": _wait_for_everyone,
    },
)
_CLASS = "accelerate.accelerator:Accelerator"
_ACCELERATOR = Feature(
    "Preparing again with Accelerate",
    "accelerate",
    "a cell that calls `prepare` needs `%ddp restart` before it runs again, or each rank may train alone",
    patches={
        f"{_CLASS}.__init__": _construct_accelerator,
        f"{_CLASS}.prepare": _prepare_all,
        f"{_CLASS}.prepare_model": _prepare_model,
        **{f"{_CLASS}.prepare_{name}": _noting(name) for name in ("data_loader", "optimizer", "scheduler")},
    },
    probe=uses_attributes(_CLASS, "_models", "_is_accelerate_prepared", "_original_forward"),
)
_DEVICE_MAPS = Feature(
    "Keeping a device map to the rank's GPU",
    "accelerate",
    '`device_map="auto"` spreads each rank\'s model over all the GPUs',
    needs=["accelerate.utils.modeling:get_max_memory"],
)

FRAMEWORK = Framework(
    kinds={
        # These summaries are empty, so that joining the group changes no record, and the notebook keeps its own object.
        "accelerate.Accelerator": Trainers({}, summary=AcceleratorSummary),
        "accelerate.PartialState": Trainers({}, Join(_join_state, Stage.PROCESS_STATE)),
        "accelerate.AcceleratorState": Trainers({}, Join(_join_state, Stage.TRAINING_STATE)),
        "accelerate.GradientState": Trainers({}, Join(_join_state, Stage.STEP_STATE)),
        "accelerate.AcceleratedOptimizer": prepared.Prepared("optimizer"),
        "accelerate.AcceleratedScheduler": prepared.Prepared("scheduler"),
        "accelerate.DataLoaderAdapter": prepared.Prepared(),
        "accelerate.AlignDevicesHook": PartlyOwn(
            {"execution_device": "cpu", "input_device": None, "tied_params_map": None}, Join(_join_hook)
        ),
    },
    attachments=[_OnModules()],
    preloaded=["accelerate"],
    importers=["accelerate"],
    install=_install,
    begin_cell=_begin_cell,
    alone=_alone,
    start_script=_start_script,
    change_world=_change_world,
)
