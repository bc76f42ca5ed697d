"""The insides of torch's autograd engine and compiler that the training helpers lean on. Runs wherever those do.

The accessors run at every step, so they ask no `Feature`: their callers do, once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint

from nbddp._compat.features import Feature

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=torch.Tensor)

BACKWARD_PASSES = Feature(
    "Following a backward pass",
    "torch",
    "nbddp.prepare cannot wrap a model, and the same_batches guard is off",
    needs=(
        "torch:_C._current_graph_task_id",
        "torch:Tensor._backward_hooks",
        "torch:Tensor._base",
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch:Tensor._version",
        "torch.autograd:_is_checkpoint_valid",
        "torch.autograd:Variable._execution_engine.queue_callback",
    ),
)
STORAGE_CHECKS = Feature(
    "Telling which tensors can be read",
    "torch",
    "the same_batches guard is off",
    needs=("torch:_C._are_functorch_transforms_active", "torch:_C._has_storage"),
)
SKIPPED_FRAMES = Feature(
    "Keeping torch.compile out of nbddp's code",
    "torch",
    "a prepared model takes longer to compile, and a little longer for each step",
    probe=lambda: _skip(lambda: None, recursive=True),
)


_checkpoints = 0


def _count_checkpoint(original: Callable[..., None], inputs: Any) -> None:
    global _checkpoints
    _checkpoints += 1
    original(inputs)


CHECKPOINTS = Feature(
    "Counting reentrant checkpoints",
    "torch",
    "a layer under two checkpoints with use_reentrant=True has only one of its gradients averaged",
    patches={"torch.utils.checkpoint:check_backward_validity": _count_checkpoint},
    probe=lambda: "check_backward_validity" in torch.utils.checkpoint.CheckpointFunction.forward.__code__.co_names,
)

#: The tensor that a view is of; None for one that is no view.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def checkpoints_made() -> int:
    """With `use_reentrant=True`, since `CHECKPOINTS` was installed."""
    return _checkpoints


def with_hooks(parameters: Iterable[T]) -> list[T]:
    return [p for p in parameters if p._backward_hooks or p._post_accumulate_grad_hooks]


def gradient_hooks(parameter: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of `register_hook` and of `register_post_accumulate_grad_hook`."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def version_of(tensor: torch.Tensor | None) -> object:
    """It changes when the tensor is written to, or is another."""
    return None if tensor is None else (id(tensor), tensor._version)


def backward_id() -> int:
    """A number for the backward pass that is running."""
    return torch._C._current_graph_task_id()


def backward_is_whole() -> bool:
    """Whether the running pass is a plain `backward()`, rather than `autograd.grad` or one limited by `inputs=`."""
    return bool(torch.autograd._is_checkpoint_valid())


BACKWARD_CALLS = Feature(
    "Timing the backward pass",
    "torch",
    "`--profile` counts it among the rest",
    needs=["torch.autograd:backward", "torch.autograd:Variable._execution_engine.queue_callback"],
)
HOST_READS = Feature(
    "Timing the host's waits for the GPU",
    "torch",
    "`--profile` does not name them",
    needs=[f"torch:Tensor.{name}" for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")],
)


def is_profiling() -> bool:
    """Two of torch's profilers cannot run at once."""
    return bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", False))


def after_gradients(callback: Callable[[], None]) -> None:
    """At the start of a backward pass. It is called before DDP waits for its buckets."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back once the running backward pass is over, and DDP has finished its own work on it."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))  # DDP queues its callback late in the pass; this puts ours behind it


def in_functorch() -> bool:
    """Whether this is inside a transform such as `vmap`, whose tensors have no storage to read."""
    return torch._C._are_functorch_transforms_active()


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


# The two decorators run at import, where nobody would hear a notice. So they ask for `fault`, and not `holds`.


def untraced(function: F) -> F:
    """Keep `torch.compile` out of this function's frame, but not out of what it calls."""
    if not SKIPPED_FRAMES.fault:  # otherwise the frame is compiled: slower to start, and still right
        _skip(function, recursive=False)
    return function


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of this function and everything that it calls."""
    if SKIPPED_FRAMES.fault:
        return cast(F, torch.compiler.disable(function))  # its wrapper shows in the step time of a small model
    _skip(function, recursive=True)
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)  # for callers that are traced
    return function


def _skip(function: Callable[..., Any], recursive: bool) -> bool:
    from torch._C._dynamo import eval_frame

    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return True
