"""The table of frameworks. Importing it registers their kinds, which every process does once it has torch.

The functions make frameworks join a rank's or a script's group, where they would otherwise train each rank alone. A
framework is adapted when it is imported, and never imported for that. Each cell is to a framework what a script under
torchrun would be, and what an earlier cell made goes on working.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nbddp._compat import patching
from nbddp._integrations import accelerate, fastai, keras, lightning, prepared, spawning, torchmetrics, trainers
from nbddp._integrations.fsdp import sharding
from nbddp._integrations.hugging_face import sentence_transformers, transformers, trl
from nbddp._objects import dispatch
from nbddp._objects.kinds import attachments
from nbddp._process_state import environment

FRAMEWORKS = (
    accelerate.FRAMEWORK,
    transformers.FRAMEWORK,
    trl.FRAMEWORK,
    sentence_transformers.FRAMEWORK,
    lightning.FRAMEWORK,
    torchmetrics.FRAMEWORK,
    fastai.FRAMEWORK,
    keras.FRAMEWORK,
    sharding.FRAMEWORK,
    spawning.FRAMEWORK,
)

dispatch.register(trainers.KINDS | prepared.KINDS)
for _framework in FRAMEWORKS:
    dispatch.register(_framework.kinds)
    attachments.REGISTERED.extend(_framework.attachments)
    patching.IMPORTERS.extend(f"{package}." for package in _framework.importers)
    environment.PRELOADED.extend(_framework.preloaded)
    _framework.accommodate()


def load() -> None:
    for framework in FRAMEWORKS:
        framework.load()


def install() -> None:
    for framework in FRAMEWORKS:
        framework.install()


def begin_cell() -> None:
    for framework in FRAMEWORKS:
        framework.begin_cell()
    trainers.join_arrivals()


def end_cell() -> None:
    for framework in FRAMEWORKS:
        framework.end_cell()
    patching.restore_environment()
    prepared.tell_of_vacancies()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for framework in FRAMEWORKS:
            stack.enter_context(framework.alone())
        yield


def start_script(device_type: str) -> None:
    for framework in FRAMEWORKS:
        framework.start_script(device_type)


def change_world() -> None:
    for framework in FRAMEWORKS:
        framework.change_world()
