"""What frameworks hang on a module to train it on a rank. It stays there: the other side gets the module without it.

Runs wherever modules are scanned or patched. Each framework says what is its own through an `Attachment`.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

from nbddp._compat.pytorch import modules
from nbddp._objects.kinds.base import Patching


class Attachment:
    """It is asked about every module, in every process, whether or not the framework is imported."""

    def plain_class(self, module: Any) -> type | None:
        """The module's own class, if the framework has given it one that is made up."""
        return None

    def owns_hook(self, hook: Any) -> bool:
        return False

    def detach(self, module: Any, attributes: dict[str, Any]) -> None:
        """Change a copy of the module's attributes into those that travel."""

    def attach(self, module: Any, attributes: dict[str, Any]) -> None:
        """Change the attributes that have arrived into those that the module is to be given."""

    def traits(self, module: Any) -> int:
        return 0

    def module_filled(self, module: Any, before: dict[str, Any], patch: Patching) -> None:
        """`before` has the attributes that it had until now. Its tensors are in place only at the patch's end."""

    def optimizer_filled(self, optimizer: Any, patch: Patching) -> None:
        """Likewise, its state is in place only at the patch's end."""


REGISTERED: list[Attachment] = []


def home_of(function: Any) -> str:
    """The module whose code it runs, which `functools.wraps` does not disguise."""
    function = getattr(function, "func", function)  # a partial
    function = getattr(function, "__func__", function)  # a method
    return str(function.__globals__.get("__name__")) if type(function) is types.FunctionType else ""


def frameworks_hooks(attributes: dict[str, Any], table: str) -> dict[int, Any]:
    """The entries of one of a module's hook tables that belong to a framework."""
    return {
        key: attributes[table][key]
        for key, hook in modules.hooks_behind(attributes, table).items()
        if any(attachment.owns_hook(hook) for attachment in REGISTERED)
    }


def detached(module: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they travel. Empty hook tables are left out: they would be most of a model's cost."""
    kept, hook_tables = {}, modules.hook_tables()
    for name, value in attributes.items():
        if name in hook_tables:
            if value and (theirs := frameworks_hooks(attributes, name)):
                value = OrderedDict(item for item in value.items() if item[0] not in theirs)
            if not value:
                continue
        kept[name] = value
    for attachment in REGISTERED:
        attachment.detach(module, kept)
    return kept


def attached(module: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that came from the other side, with those that `detached` left out and a module must have."""
    present = vars(module)
    merged = {name: present.get(name, OrderedDict()) for name in sorted(modules.hook_tables())} | attributes
    for attachment in REGISTERED:
        attachment.attach(module, merged)
    return merged


def keep_hooks(module: Any, before: dict[str, Any]) -> None:
    """Put this side's frameworks' hooks back, in a module that has been given the other side's hook tables."""
    present = vars(module)
    tables = {name: before[name] for name in modules.hook_tables() if before.get(name)}
    for name, table in tables.items():
        if present[name] is not table and (theirs := frameworks_hooks(tables, name)):
            present[name] = OrderedDict(theirs | present[name])
