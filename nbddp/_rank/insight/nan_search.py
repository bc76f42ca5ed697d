"""`--detect-nan`: raises at the first NaN that leaves a module, or that the backward pass makes.

A NaN that a module makes and masks again is no fault. So each operation only leaves a note, of its line.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.nn.modules import module as global_hooks
from torch.optim import optimizer as step_hooks
from torch.overrides import TorchFunctionMode

from nbddp._compat.patching import around
from nbddp._objects.kinds import dtensors
from nbddp._objects.origins import is_library_file
from nbddp._protocol.messages import Frame
from nbddp._rank.frontend import tracebacks
from nbddp._training import pytrees

_SEEN = "nbddp.detect_nan"


class _Call(NamedTuple):
    module: nn.Module
    #: The outermost module, of which it is a part.
    model: nn.Module
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]


@contextlib.contextmanager
def searching() -> Iterator[None]:
    search = _Search()
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, search, "is_off", True)  # a graph may outlive the cell
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(global_hooks.register_module_forward_pre_hook(search.enter))
        stack.enter_context(global_hooks.register_module_forward_hook(search.leave, with_kwargs=True, always_call=True))
        stack.enter_context(step_hooks.register_optimizer_step_pre_hook(search.before_step))
        stack.enter_context(step_hooks.register_optimizer_step_post_hook(search.after_step))
        stack.callback(around(torch.amp.GradScaler, "scale", search.scale))
        stack.enter_context(search)
        yield


class _Search(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.is_off, self._pid = False, os.getpid()
        self._calls: list[_Call] = []
        self._steps: Counter[int] = Counter()
        #: The latest operation that has made a NaN from none, since a model last gave none.
        self._suspect = ("", list[Frame]())
        #: Under a GradScaler, gradients are meant to overflow now and then.
        self._is_scaled = False

    @contextlib.contextmanager
    def _looking(self) -> Iterator[bool]:
        """Whether to look. The operations that this takes are not looked at in turn."""
        was_off, self.is_off = self.is_off, True
        try:
            yield not was_off and os.getpid() == self._pid
        finally:
            self.is_off = was_off

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "backward":
            self._check_loss(args[0])
        result = func(*args, **(kwargs or {}))
        if self.is_off or name.startswith("__get") or "empty" in name:
            return result
        with self._looking() as wanted:
            tensors = pytrees.tensors_in(result) if wanted else []
            nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
            if nodes:
                self._watch(list(nodes), _innermost_line())
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            if _has_nan(tensors) and not _has_nan((args[in_place:], kwargs)) and not (in_place and self._suspect[0]):
                self._suspect = name, _innermost_line()
        return result

    def enter(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        with self._looking():
            kept = tuple(value.detach() if isinstance(value, torch.Tensor) else value for value in inputs)
            self._calls.append(_Call(module, self._calls[0].model if self._calls else module, kept, {}))

    def leave(self, module: nn.Module, inputs: Any, keywords: Any, output: Any = None) -> None:
        call = self._calls.pop()._replace(keywords=keywords if isinstance(keywords, dict) else {})
        with self._looking() as wanted:
            if wanted and _has_nan(output):
                self._fail("in the output of", call, output, *self._suspect)
            if wanted and not self._calls:
                self._suspect = "", []

    def scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        self._is_scaled |= scaler.is_enabled()
        return original(scaler, outputs)

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with self._looking() as wanted:
            for index, weight in enumerate(_weights(optimizer) if wanted and not self._is_scaled else ()):
                if weight.grad is not None and not _is_finite(weight.grad):
                    self._fail_at_step(f"the gradient of {_named(weight, index)} is not finite", optimizer, weight)

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with self._looking() as wanted:
            for index, weight in enumerate(_weights(optimizer) if wanted else ()):
                if _has_nan(weight):
                    self._fail_at_step(f"the optimizer has left NaN in {_named(weight, index)}", optimizer, weight)
        self._steps[id(optimizer)] += 1

    def _check_loss(self, loss: Any) -> None:
        with self._looking() as wanted:
            if wanted and _has_nan(loss):
                self._fail("in the loss, made", None, loss, *self._suspect)
            self._suspect = "", []

    def _watch(self, nodes: list[Any], line: list[Frame]) -> None:
        """The nodes that are new in the graph were made by this line."""
        call = self._calls[-1] if self._calls else None
        while nodes:
            node = nodes.pop()
            if node is None or hasattr(node, "variable") or _SEEN in node.metadata:
                continue
            node.metadata[_SEEN] = True
            nodes += (earlier for earlier, _ in node.next_functions)

            def check(made: Any, given: Any, name: str = node.name()) -> None:
                with self._looking() as wanted:
                    if wanted and not self._is_scaled and _has_nan(made):
                        self._fail(
                            "in the backward pass, at" if call else "in the backward pass,", call, made, name, line
                        )

            node.register_hook(check)

    def _when(self) -> str:
        return f"step {max(self._steps.values(), default=0)} (from 0)"

    def _fail(self, what: str, call: _Call | None, output: Any, operation: str, line: list[Frame]) -> NoReturn:
        text = f"NaN in {self._when()}, {what} {_path(call) if call else 'outside any module'}."
        if operation and line:
            text += f" `{operation}` made it, at {line[0].file}:{line[0].line}  {line[0].code}\n"
        if call is None:
            raise FloatingPointError(f"{text} `%ddp debug` has it as `output`.")
        module, _, inputs, keywords = call
        given = "held NaN already" if _has_nan((inputs, keywords)) else "held an infinity"
        text += f" The module's inputs {'were finite' if _is_finite((inputs, keywords)) else given}."
        text += " Its weights held NaN already." * _has_nan(list(module.parameters(recurse=False)))
        raise FloatingPointError(f"{text} `%ddp debug` has `module`, `inputs`, `keywords` and `output`.")

    def _fail_at_step(self, what: str, optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> NoReturn:
        raise FloatingPointError(f"In {self._when()}, {what}. `%ddp debug` has `optimizer` and `weight`.")


def _innermost_line() -> list[Frame]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(([tracebacks.line_of(f)] for f in frames if not is_library_file(f.f_code.co_filename)), [])


def _weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _path(call: _Call) -> str:
    model = call.model.module if isinstance(call.model, nn.parallel.DistributedDataParallel) else call.model
    path = next((name for name, part in model.named_modules() if part is call.module), "")
    return f"`{path}` ({type(call.module).__name__})" if path else type(call.module).__name__


def _named(weight: torch.Tensor, index: int) -> str:
    models = (item for item in list(vars(sys.modules["__main__"]).items()) if issubclass(type(item[1]), nn.Module))
    names = (f"`{path}`" for name, model in models for path, p in model.named_parameters(name) if p is weight)
    return next(names, f"the optimizer's parameter {index}, of shape {tuple(weight.shape)},")


def _any(nest: Any, test: Any) -> bool:
    for tensor in pytrees.tensors_in(nest):
        values = tensor.detach()
        values = values.to_local() if dtensors.is_shard(values) else values  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):  # under vmap, or on the meta device, there are no values to read
            if values.is_floating_point() and test(values.coalesce().values() if values.is_sparse else values).any():
                return True
    return False


def _has_nan(nest: Any) -> bool:
    return _any(nest, torch.isnan)


def _is_finite(nest: Any) -> bool:
    return not _any(nest, lambda values: ~values.isfinite())
