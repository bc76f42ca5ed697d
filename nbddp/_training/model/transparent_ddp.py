"""A DDP wrapper that looks like the model inside it: same attributes, methods, parameter names and state_dict keys.

It exists only on ranks, and is pickled as the plain model. Whatever nbddp adds to it is named `_nbddp*`, since any
other name could hide one of the model's.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat.pytorch.autograd import untraced
from nbddp._compat.pytorch.ddp_steps import SteerableDDP, model_of
from nbddp._compat.pytorch.modules import own_parameters

# DDP has attributes of these names, and so have many models.
_CONTESTED = (
    *("device", "device_ids", "device_type", "dim", "gather", "join", "logger", "mixed_precision"),
    *("output_device", "process_group", "reducer", "scatter", "static_graph"),
)
_INSIDERS = ("torch.nn.parallel.", "torch.distributed.", "nbddp.")
_DDP_GLOBALS = vars(sys.modules[DistributedDataParallel.__module__])  # it asks ten times a step: spare it the test
# Methods of nn.Module that leave the set of parameters alone. Some are called at every step.
_READERS = (
    *("named_", "get_", "parameters", "buffers", "children", "modules"),
    *("state_dict", "zero_grad", "train", "eval"),
)


class TransparentDDP(SteerableDDP):
    def _nbddp_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """What to hand out for one of the model's own methods."""
        return method

    @untraced
    def __getattr__(self, name: str) -> Any:
        model = model_of(self)
        if model is None or name.startswith(("__", "_nbddp")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "module":
            return model
        value = getattr(model, name)
        return self._nbddp_method(value) if inspect.ismethod(value) and value.__self__ is model else value

    @untraced
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "require_forward_param_sync":  # DDP sets it at every step
            self.__dict__[name] = value
            return
        model = model_of(self)
        if model is None or _is_insider(sys._getframe(1)) or _is_wrappers(self, model, name):
            super().__setattr__(name, value)
        elif name in own_parameters(model) and isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            own_parameters(model)[name] = value  # as `functional_call` does to the model itself
        else:
            setattr(model, name, value)
            if isinstance(value, (nn.Module, nn.Parameter)):
                self._nbddp_changed()

    def __delattr__(self, name: str) -> None:
        if _is_wrappers(self, self.module, name):
            super().__delattr__(name)
        else:
            delattr(self.module, name)
            self._nbddp_changed()

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), "module", *dir(self.module)})

    def __repr__(self) -> str:
        return repr(self.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.save(net)` writes the plain model, which loads without a process group and without nbddp.
        return operator.getitem, ((self.module,), 0)

    @property
    @untraced
    def training(self) -> bool:
        model = model_of(self)
        return True if model is None else model.training

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode  # nn.Module's constructor sets it, and must not switch the model's mode


class _Contested:
    """DDP's own code gets DDP's attribute. Everyone else gets the model's, if the model has one."""

    def __init__(self, name: str) -> None:
        self._name = name

    @untraced
    def __get__(self, wrapper: TransparentDDP | None, owner: type | None = None) -> Any:
        if wrapper is None:
            return self
        name, caller = self._name, sys._getframe(1)
        if caller.f_globals is not _DDP_GLOBALS and not _is_insider(caller) and hasattr(model_of(wrapper), name):
            return wrapper.__getattr__(name)
        if name in wrapper.__dict__:
            return wrapper.__dict__[name]
        return getattr(DistributedDataParallel, name).__get__(wrapper)

    def __set__(self, wrapper: TransparentDDP, value: Any) -> None:
        vars(wrapper)[self._name] = value


@untraced
def _is_insider(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).startswith(_INSIDERS)


@untraced
def _is_wrappers(wrapper: TransparentDDP, model: nn.Module, name: str) -> bool:
    """Whether the attribute belongs to the wrapper, and not to the model."""
    if name == "training" or (name in _CONTESTED and hasattr(model, name)):
        return False
    return name in ("module", "_nbddp") or name in wrapper.__dict__ or hasattr(type(wrapper), name)


def _delegate(name: str) -> Callable[..., Any]:
    """A public method of nn.Module, run on the model so that no name gains the prefix `module`."""
    reads = name.startswith(_READERS)

    @functools.wraps(getattr(nn.Module, name))
    @untraced
    def method(self: TransparentDDP, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        result = getattr(model, name)(*args, **kwargs)
        if not reads:
            self._nbddp_changed()
        return self if result is model and not name.startswith("get_") else result

    return method


for _name in _CONTESTED:
    setattr(TransparentDDP, _name, _Contested(_name))
for _name, _member in vars(nn.Module).items():
    if inspect.isfunction(_member) and not _name.startswith("_") and _name not in ("forward", "compile"):
        setattr(TransparentDDP, _name, _delegate(_name))
