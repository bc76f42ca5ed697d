"""The Transformers `Trainer` and its arguments. It is built on Accelerate, whose file fits that to a rank.

The kinds serve every process. On a rank, what a plain cell made is set up for the group before a cell can use it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbddp import _host
from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes
from nbddp._errors import NbddpError
from nbddp._integrations import accelerate
from nbddp._integrations.framework import Framework
from nbddp._integrations.trainers import Join, PartlyOwn, Stage, Summary, Trainers

_ARGUMENTS = Feature(
    "Using TrainingArguments from a plain cell",
    "transformers",
    "they must be made in a %%ddp cell",
    needs=["transformers:TrainingArguments._setup_devices"],
)
_TRAINER = Feature(
    "Using a Transformers Trainer from a plain cell",
    "transformers",
    "it must be made in a %%ddp cell",
    probe=uses_attributes("transformers:Trainer", "_train_batch_size"),
)
_SAVING = Feature(
    "Saving a Transformers Trainer's model in a plain cell",
    "transformers",
    "`trainer.save_model()` must be called in a %%ddp cell",
    needs=["transformers:Trainer._save"],
)
_PARTS = ("model", "model_wrapped", "args", "state", "optimizer", "processing_class", "data_collator")
#: Methods that read only those parts.
_REPORTS = ("save_state", "save_metrics", "log_metrics", "is_world_process_zero", "is_local_process_zero")


class TrainerSummary(Summary):
    """It saves what the notebook has, and so needs no ranks: they may have died since they trained it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._for_one_process(), name) if name in _REPORTS else super().__getattr__(name)

    def save_model(self, output_dir: str | None = None) -> None:
        _SAVING.require()
        folder = output_dir or self.args.output_dir
        self._for_one_process()._save(folder)
        if self.args.push_to_hub:
            raise NbddpError(
                f"The model is saved in {folder}, but is not pushed to the Hub, as its trainer is on the ranks. Call "
                "`trainer.push_to_hub()` in a %%ddp cell, or `trainer.model.push_to_hub(name)` here."
            )

    def _for_one_process(self) -> Any:
        """Enough of a trainer of the same class for its own way of saving."""
        if _host.current.device is not None:
            raise NbddpError(self._why())
        trainer = object.__new__(self._class)
        accelerator = accelerate.AcceleratorSummary()
        vars(trainer).update(vars(self), accelerator=accelerator, is_distributed_loading_by_transformers=False)
        return trainer


def arguments(adjust: Callable[[Any], None] = lambda args: None) -> PartlyOwn:
    """The kind of `TrainingArguments`. `adjust` does what a subclass would have done, had it been made on a rank."""
    own = {"distributed_state": None, "_setup_devices": ..., "_n_gpu": ...}
    return PartlyOwn(own, Join(functools.partial(_join_arguments, adjust), Stage.SETTINGS))


def _join_arguments(adjust: Callable[[Any], None], args: Any) -> None:
    _ARGUMENTS.require()
    with accelerate.state_set_aside():  # setting them up would clear it
        args._setup_devices  # noqa: B018  # a cached property, which makes `distributed_state`
    adjust(args)


def _join_trainer(trainer: Any) -> None:
    _TRAINER.require()
    trainer._train_batch_size = trainer.args.train_batch_size  # in the kernel, it was multiplied by the GPUs
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    trainer.is_model_parallel = False  # what the kernel had spread over its GPUs is on one here
    if trainer.place_model_on_device and isinstance(trainer.model, torch.nn.Module):
        trainer.model.to(trainer.args.device)


FRAMEWORK = Framework(
    kinds={
        "transformers.Trainer": Trainers(
            {name: name for name in _PARTS} | {"_class": "__class__"}, Join(_join_trainer), TrainerSummary
        ),
        "transformers.TrainingArguments": arguments(),
    },
    importers=["transformers"],
    preloaded=["transformers.modeling_utils", "transformers.trainer"],
)
