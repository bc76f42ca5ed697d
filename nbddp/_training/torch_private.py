"""The private names of torch's autograd engine and compiler that the helpers lean on, in one place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._dynamo.eval_frame import skip_code

F = TypeVar("F", bound=Callable[..., Any])

#: A number for the backward pass that is running.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def backward_is_whole() -> bool:
    """Whether the running pass is a plain `backward()`, rather than `autograd.grad` or one limited by `inputs=`."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_backward(callback: Callable[[], None]) -> None:
    """Call back once the running backward pass is over, and DDP has finished its own work on it."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))  # DDP queues its callback late in the pass; this puts ours behind it


def untraced(function: F) -> F:
    """Keep `torch.compile` out of this function's frame, but not out of what it calls. It costs nothing per call."""
    skip_code(function.__code__)
    return function


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of this function and everything that it calls."""
    return cast(F, torch.compiler.disable(function))
