"""TRL. In every process, its trainers can be made where several GPUs are seen, so that the ranks can then use them."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

from nbddp import _host
from nbddp._compat.features import Feature
from nbddp._integrations.framework import Framework, install_on_import
from nbddp._integrations.hugging_face import transformers


def _construct(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    given = kwargs.get("args")
    if given is not None and _refuses_several_gpus(type(self)) and given.n_gpu > 1:
        given._n_gpu = 1  # each process keeps its own, so this is only the plain cells'
    original(self, *args, **kwargs)


def _refuses_several_gpus(cls: type) -> bool:
    """Those that do not, as in TRL's earlier releases, go on using DataParallel in a plain cell."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__ if base.__module__.startswith("trl."))
    return any("n_gpu" in inspect.unwrap(function).__code__.co_names for function in constructors if function)


def _fit_generation(args: Any) -> None:
    """A config works out one of these two from the other, for the world that it is made in."""
    if getattr(args, "steps_per_generation", None) is None:
        return
    size = args.per_device_train_batch_size * args.world_size * args.steps_per_generation
    if size != args.generation_batch_size and args.steps_per_generation != args.gradient_accumulation_steps:
        _host.current.notice(
            f"a {type(args).__name__} was made for another number of processes. It keeps steps_per_generation="
            f"{args.steps_per_generation}, so its generation_batch_size is now {size}, and not "
            f"{args.generation_batch_size}. To keep that instead, make the config in the %%ddp cell."
        )
    args.generation_batch_size = size


_ONE_GPU = Feature(
    "Making a TRL trainer in a plain cell",
    "trl",
    "it must be made in a %%ddp cell if the machine has several GPUs",
    patches={"transformers.trainer:Trainer.__init__": _construct},
    probe=lambda: "_n_gpu" in pkgutil.resolve_name("transformers:TrainingArguments.n_gpu").fget.__code__.co_names,
)

FRAMEWORK = Framework(
    kinds=dict.fromkeys(("trl.GRPOConfig", "trl.RLOOConfig"), transformers.arguments(_fit_generation)),
    accommodate=lambda: install_on_import("trl.trainer.base_trainer", _ONE_GPU),
)
