"""The Transformers `Trainer` and its arguments. It is built on Accelerate, whose file fits that to a rank.

The kinds serve every process. On a rank, what a plain cell made is set up for the group before a cell can use it.
"""

from __future__ import annotations

from typing import Any

import torch

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes
from nbddp._integrations import accelerate
from nbddp._integrations.framework import Framework
from nbddp._integrations.trainers import Join, PartlyOwn, Stage, Trainers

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


def _join_arguments(args: Any) -> None:
    _ARGUMENTS.require()
    with accelerate.state_set_aside():  # setting them up would clear it
        args._setup_devices  # noqa: B018  # a cached property, which makes `distributed_state`


def _join_trainer(trainer: Any) -> None:
    _TRAINER.require()
    trainer._train_batch_size = trainer.args.train_batch_size  # in the kernel, it was multiplied by the GPUs
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    if trainer.place_model_on_device and isinstance(trainer.model, torch.nn.Module):
        trainer.model.to(trainer.args.device)


FRAMEWORK = Framework(
    kinds={
        "transformers.Trainer": Trainers(
            {name: name for name in ("model", "model_wrapped", "args", "state", "optimizer")}, Join(_join_trainer)
        ),
        "transformers.TrainingArguments": PartlyOwn(
            {"distributed_state": None, "_setup_devices": ..., "_n_gpu": ...}, Join(_join_arguments, Stage.SETTINGS)
        ),
    },
    importers=["transformers"],
    preloaded=["transformers.modeling_utils", "transformers.trainer"],
)
