"""Operators made with `torch.library.custom_op`. Runs wherever they are scanned or patched.

One is defined again on the other side, with its kernels and its rules for autograd, fake tensors and the rest. One that
a module defines is found there by importing the module.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from nbddp._compat.pytorch.programs import op_definitions
from nbddp._objects.kinds.instances import Objects
from nbddp._objects.origins import is_importable


class _Ops(Objects):
    def reduced(self, obj: Any) -> Any:
        function = op_definitions.home_of(obj)
        if is_importable(obj, function.__qualname__, function.__module__):
            return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
        return op_definitions.define, op_definitions.definition(obj), op_definitions.registrations(obj)

    def set_state(self, obj: Any, state: Any) -> None:
        present = op_definitions.registrations(obj)
        for method, *args in (registration for registration in state if registration not in present):
            options = {"setup_context": args.pop()} if method == "register_autograd" else {}
            getattr(obj, method)(*args, **options)


OP = _Ops()
