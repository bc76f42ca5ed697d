"""fastai. In every process, a learner counts as a model, and its recorder travels with what it has recorded."""

from __future__ import annotations

from typing import Any

from nbddp._integrations.framework import Framework
from nbddp._objects.kinds.instances import NEW, Objects, WithTraits, checked
from nbddp._protocol.records import Trait


class _Recorders(Objects):
    """Its own pickling leaves out `values`, `losses` and `lrs`."""

    def reduced(self, obj: Any) -> Any:
        return NEW, (type(obj),), dict(vars(obj))

    def set_state(self, obj: Any, state: Any) -> None:
        vars(obj).update(state)


FRAMEWORK = Framework(kinds={"fastai.Learner": checked(WithTraits(Trait.TRAINABLE)), "fastai.Recorder": _Recorders()})
