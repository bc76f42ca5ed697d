"""The private names of torch's autograd engine and compiler that the helpers lean on, in one place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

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
    """Keep `torch.compile` out of this function's frame, but not out of what it calls."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of this function and everything that it calls.

    `torch.compiler.disable` does the same with a wrapper, whose cost shows in the step time of a small model.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)  # for callers that are traced
    return function
