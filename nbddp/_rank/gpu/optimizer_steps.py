"""Knows how many optimizer steps a rank's GPU has really made. Its host may have queued many more.

Each step leaves an event on the GPU's stream, which costs microseconds and waits for nothing. When the GPU is stuck,
the last event that it has passed says which state of the optimizer belongs to the weights in its memory.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbddp._compat.pytorch import cuda

#: More steps than fit in a GPU's queue.
_MOST_AHEAD = 1024


class Mark(NamedTuple):
    """An optimizer after a step. Of its state, this is all that the host writes."""

    #: None for the state before the cell's first step.
    event: Any
    number: int
    #: How many parameters had state, and what the first one's own count of steps was.
    entries: int
    counted: float


class Steps:
    def __init__(self, after_step: Callable[[bool], None]) -> None:
        """`after_step` is told whether the step was an optimizer's first, or has made new state."""
        self._after_step = after_step
        self._marks: weakref.WeakKeyDictionary[Any, deque[Mark]] = weakref.WeakKeyDictionary()
        #: By the id of each optimizer, in the order of their latest steps: how many the host has queued in this cell.
        self.queued: dict[int, int] = {}

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def begin_cell(self) -> None:
        self._marks.clear()
        self.queued.clear()

    def _before(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer not in self._marks:
            self._marks[optimizer] = deque([Mark(None, 0, *_host_state(optimizer))], _MOST_AHEAD)

    def _after(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not cuda.is_capturing() and optimizer in self._marks:
            marks = self._marks[optimizer]
            last = marks[-1]
            mark = Mark(cuda.event_now(), last.number + 1, *_host_state(optimizer))
            marks.append(mark)
            self.queued.pop(id(optimizer), None)  # so that it goes to the end
            self.queued[id(optimizer)] = mark.number
            self._after_step(mark.number == 1 or mark.entries > last.entries)

    def parameters(self) -> Iterator[torch.Tensor]:
        return (p for optimizer in list(self._marks) for group in optimizer.param_groups for p in group["params"])

    def finished(self) -> dict[Any, Mark]:
        """Each optimizer's last step that the GPU has made. It can be called from a side thread."""
        return {optimizer: _last_passed(list(marks)) for optimizer, marks in list(self._marks.items())}

    def rewind(self, finished: dict[Any, Mark]) -> int:
        """Undo what the host did in later steps, and return how many those were."""
        undone = 0
        for optimizer, mark in finished.items():
            undone += self._marks[optimizer][-1].number - mark.number
            _rewind(optimizer, mark)
            self.queued[id(optimizer)] = mark.number
        return undone


def _last_passed(marks: list[Mark]) -> Mark:
    return next((mark for mark in reversed(marks) if not mark.event or mark.event.query()), marks[0])


def _on_host(count: Any) -> bool:
    return count.is_cpu if isinstance(count, torch.Tensor) else isinstance(count, int | float)


def _host_state(optimizer: Any) -> tuple[int, float]:
    first = next(iter(optimizer.state.values()), None)
    count: Any = first.get("step") if isinstance(first, dict) else None
    return len(optimizer.state), float(count) if _on_host(count) else 0


def _rewind(optimizer: Any, mark: Mark) -> None:
    then, now = mark.counted, _host_state(optimizer)[1]
    for parameter in list(optimizer.state)[mark.entries :]:
        del optimizer.state[parameter]
    for parameter, state in optimizer.state.items():
        if getattr(parameter, "requires_grad", False) and _on_host(count := state.get("step")):
            # A count between the two is one that an unfinished step had not got to yet.
            ahead = float(count) - then if then <= count <= now else min(now - then, float(count))
            state["step"] -= int(ahead)
