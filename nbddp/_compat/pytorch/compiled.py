"""What `torch.compile` returns. Runs in every process, and imports neither torch nor its compiler."""

from __future__ import annotations

import inspect
import sys
from typing import Any, NamedTuple

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes

_HOME = "torch._dynamo.eval_frame"
_ORIGINAL_FUNCTION = "_torchdynamo_orig_callable"
#: The class of compiled modules, and the attribute that holds the module itself.
MODULE_CLASS, ORIGINAL_MODULE = f"{_HOME}:OptimizedModule", "_orig_mod"

UNWRAPPING = Feature(
    "Unwrapping what torch.compile returns",
    "torch",
    "a compiled model or function must be made in the cell that uses it",
    probe=lambda: (
        uses_attributes(MODULE_CLASS, ORIGINAL_MODULE, "dynamo_ctx")()
        and uses_attributes(f"{_HOME}:_TorchDynamoContext", _ORIGINAL_FUNCTION)()
    ),
)


class Compiled(NamedTuple):
    original: Any
    #: It has the backend and the options. Calling it on a module or a function compiles that in the same way.
    compiler: Any


def compiled_from(obj: Any) -> Compiled | None:
    """None unless it is a compiled module or function."""
    dynamo = sys.modules.get(_HOME)
    if dynamo is None or not UNWRAPPING.holds:
        return None
    if isinstance(obj, dynamo.OptimizedModule):
        return Compiled(obj._orig_mod, obj.dynamo_ctx)
    # A decorator around a compiled function copies its attributes, but has globals of its own.
    if inspect.isfunction(obj) and obj.__globals__ is vars(dynamo) and _ORIGINAL_FUNCTION in vars(obj):
        closure = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
        return Compiled(vars(obj)[_ORIGINAL_FUNCTION], closure["self"].cell_contents)
    return None


def uncompiled(obj: Any) -> Any:
    """What was given to `torch.compile`, or else `obj` itself."""
    compiled = compiled_from(obj)
    return compiled.original if compiled else obj
