"""Finds the hyperparameters that no optimizer holds: a layer's arguments, and numbers in the user's own code.

A rank's loss, time or seed rightly differs from another's. So a variable counts only if it looks chosen, not measured:
a round number that a function was called with, or one that is written in the code or in a list that the code reads.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import inspect
import numbers
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any, cast

from torch import nn

from nbddp._objects.names import steps_of
from nbddp._objects.origins import is_library_file

_RIGHTLY_OWN = re.compile(r"rank|device|gpu|seed|path|dir|file|name|best|(^|_)(id|idx|index|offset|start|end)($|_)")


def of_layers(model: nn.Module) -> dict[str, list[object]]:
    """By words for each setting, its value in every layer that has it."""
    found: dict[str, list[object]] = defaultdict(list)
    for layer in model.modules():
        kind = type(layer).__name__
        found["the choice of layers in the prepared model"].append(kind)
        for name in _arguments(cast(type, type(layer))):
            if isinstance(value := vars(layer).get(name), (numbers.Real, str)):
                setting = value if isinstance(value, str) else float(value)
                found[f"the `{name}` of the prepared model's {kind}"].append(setting)
    return found


def of_callers() -> Iterator[tuple[str, str, object]]:
    """For each variable of the user's running code: a key that pairs it up between ranks, its name, and its value."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    for depth, frame in enumerate(frame for frame in frames if not is_library_file(frame.f_code.co_filename)):
        for name, value in (*_given(frame), *_picked(frame)):
            if not _RIGHTLY_OWN.search(name):
                # An integer may be a rank, so it differs only from a float, as 0 does from 0.1.
                yield f"{depth} {frame.f_code.co_name} {name}", name, "whole" if type(value) is int else float(value)


@functools.lru_cache(maxsize=256)
def _arguments(cls: type) -> list[str]:
    code = getattr(inspect.unwrap(inspect.getattr_static(cls, "__init__")), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
    return [name for name in names if not _RIGHTLY_OWN.search(name)]


def _given(frame: FrameType) -> Iterator[tuple[str, Any]]:
    named, _, keyed, values = inspect.getargvalues(frame)
    for name in filter(None, [*named, keyed]):
        value: Any = values.get(name)
        kind = type(value)  # isinstance would wake a lazy proxy
        is_record = issubclass(kind, (argparse.Namespace, SimpleNamespace, nn.Module)) or dataclasses.is_dataclass(kind)
        if is_record and name != "self":
            value = getattr(value, "__dict__", {})
        if issubclass(type(value), dict):
            yield from ((f"{name}.{key}", item) for key, item in list(value.items())[:64] if _is_round(item))
        elif _is_round(value):
            yield name, value


def _picked(frame: FrameType) -> Iterator[tuple[str, Any]]:
    code = frame.f_code
    variables = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    if frame.f_locals is not frame.f_globals:
        variables |= frame.f_locals
    # A list that this code binds may be one of results, left by its last run.
    bound = {step.argval for step in steps_of(code) if step.opname.startswith("STORE")}
    lists = [value for name, value in variables.items() if name not in bound and type(value) in (list, tuple)]
    grids = [values for values in (*code.co_consts, *lists) if type(values) in (list, tuple) and len(values) <= 64]
    choices = {id(value) for values in grids if all(map(_is_round, values)) for value in values}
    choices |= set(map(id, code.co_consts))
    yield from ((name, value) for name, value in variables.items() if id(value) in choices and _is_round(value))


def _is_round(value: Any) -> bool:
    return type(value) is int or (
        issubclass(type(value), float) and abs(value) < 1e4 and float(f"{value:.2g}") == value
    )
