"""The private names of torch's autograd engine and compiler that the helpers lean on, in one place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame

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
    _skip(function, recursive=False)  # failing that, the frame is compiled: slower to start, and still right
    return function


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of this function and everything that it calls."""
    if not _skip(function, recursive=True):
        return cast(F, torch.compiler.disable(function))  # its wrapper shows in the step time of a small model
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)  # for callers that are traced
    return function


def _skip(function: Callable[..., Any], recursive: bool) -> bool:
    try:
        action = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):
        return False
    return True
