"""Probes for `Feature` rows that look at a library's code and run none of it. Runs in every process."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable


def uses_attributes(target: str, *names: str) -> Callable[[], bool]:
    """A probe of whether a class's own methods use these attributes: what only instances have cannot be a need."""

    def probe() -> bool:
        methods = (inspect.unwrap(f) for f in vars(pkgutil.resolve_name(target)).values() if inspect.isfunction(f))
        used = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
        return used.issuperset(names)

    return probe
