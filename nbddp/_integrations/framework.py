"""What a framework gives the registry: the kinds of its objects, and what to do at each stage of a process.

Runs in every process that has torch. Every part of a `Framework` must work whether or not its library is there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbddp._compat.features import Feature
from nbddp._compat.import_hooks import when_imported
from nbddp._compat.patching import everywhere
from nbddp._objects import module_placement
from nbddp._objects.kinds.attachments import Attachment
from nbddp._objects.kinds.base import Handler, Patching
from nbddp._objects.origins import stock_names


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Framework:
    #: In every process: the handlers of its objects, by "package.Class", and what it hangs on modules.
    kinds: Mapping[str, Handler] = field(default_factory=dict)
    attachments: Sequence[Attachment] = ()
    #: In every process, the kernel too: for what it would refuse in a plain cell. See `in_kernel`.
    accommodate: Callable[[], None] = _nothing
    #: In the kernel: its modules for the fork server to import. None may start CUDA or a thread, or read its rank.
    preloaded: Sequence[str] = ()
    #: Its packages, if they import by name a function that is patched `everywhere`.
    importers: Sequence[str] = ()
    #: What is the same for every rank, and so can be done in the fork server.
    load: Callable[[], None] = _nothing
    #: On a rank: once it has its device and its group; and around each cell.
    install: Callable[[], None] = _nothing
    begin_cell: Callable[[], None] = _nothing
    end_cell: Callable[[], None] = _nothing
    #: On a rank: around a map, whose calls must see a world of one, and must leave later cells the pool's.
    alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: In an exported script: once it has its group, with the type of its device; and when it passes between the
    #: world of one of a plain cell and the world of all ranks.
    start_script: Callable[[str], None] = lambda device_type: None
    change_world: Callable[[], None] = _nothing


def install_on_import(module: str, feature: Feature) -> None:
    """The feature may name only that module: its package may be half imported when the moment comes."""
    when_imported(module, lambda _: feature.install())


def everywhere_on_import(feature: Feature, replacement: Callable[..., Any]) -> None:
    """Patch the function that is the feature's one need, under every name that it has been imported by."""
    module, function = feature.needs[0].split(":")
    when_imported(module, lambda home: everywhere(home, function, replacement) if feature.holds else None)


class RememberedDevice(Attachment):
    """For modules that keep their device in an attribute, which only their own `to` updates."""

    def __init__(self, attribute: str, *classes: str) -> None:
        self._attribute, self._classes = attribute, set(classes)

    def module_filled(self, module: Any, before: dict[str, Any], patch: Patching) -> None:
        if self._attribute in vars(module) and not self._classes.isdisjoint(stock_names(type(module))):
            previous = before.get(self._attribute)
            patch.at_end(lambda: self._correct(module, previous, patch.table.in_notebook), last=True)

    def _correct(self, module: Any, previous: Any, in_notebook: bool) -> None:
        """One with no tensor to go by stays where it was, unless the notebook has moved it to a GPU."""
        if in_notebook:
            fallback = previous or torch.device("cpu")
        else:
            fallback = previous if previous and previous.type != "cpu" else vars(module)[self._attribute]
        vars(module)[self._attribute] = module_placement.device_of(module) or fallback
