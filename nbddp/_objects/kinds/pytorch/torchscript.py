"""Scripted and traced modules and functions. Runs wherever they are scanned or patched.

The program goes as the archive of `torch.jit.save`, without the weights. Those go as any module's do, so they are
patched in place and an optimizer stays attached to them.
"""

from __future__ import annotations

import contextlib
import io
import warnings
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbddp._compat.pytorch import modules
from nbddp._compat.pytorch.programs import jit
from nbddp._objects.buffers import devices
from nbddp._objects.kinds.base import ATOMS, own_dict
from nbddp._objects.kinds.instances import Objects
from nbddp._protocol.records import Trait

#: A program never changes, but its archive is another each time that it is saved.
_archives: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def _is_data(value: Any) -> bool:
    """Anything else, such as the packed weights of a quantized layer, stays in the archive."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if type(value) is dict else value))
    return type(value) in ATOMS or isinstance(value, torch.Tensor | torch.device)


def _data_of(module: Any) -> dict[str, Any]:
    return {path: value for path, value in jit.attributes(module).items() if _is_data(value)}


def _emptied(value: Any) -> Any:
    if type(value) is list:
        return list(map(_emptied, value))
    return torch.empty(0, device="cpu") if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has been told already that TorchScript is deprecated
        yield


def _archive_of(program: Any) -> bytes:
    if program not in _archives:
        with contextlib.ExitStack() as restore, _quietly():
            for path, value in _data_of(program).items() if isinstance(program, torch.nn.Module) else ():
                restore.callback(jit.set_attribute, program, path, value)
                jit.set_attribute(program, path, _emptied(value))
            torch.jit.save(program, file := io.BytesIO())
        _archives[program] = file.getvalue()
    return _archives[program]


def load(archive: bytes) -> Any:
    """A function arrives as a module that is called in the same way."""
    with zipfile.ZipFile(io.BytesIO(archive)) as parts:  # tracing and freezing make constants of tensors
        on_gpu = any(b"cuda" in parts.read(name) for name in parts.namelist() if name.endswith("/constants.pkl"))
    with _quietly():
        module = torch.jit.load(io.BytesIO(archive), devices.own() if on_gpu else "cpu")
    _archives[module] = archive
    return module


class _Programs(Objects):
    def reduced(self, obj: Any) -> Any:
        if not isinstance(obj, torch.nn.Module):
            return load, (_archive_of(obj),)
        hooks = {name: table for name, table in own_dict(obj).items() if name in modules.hook_tables() and table}
        return load, (_archive_of(obj),), (tuple(_data_of(obj).items()), tuple(hooks.items()))

    def traits(self, obj: Any) -> int:
        return Trait.TRAINABLE

    def set_state(self, obj: Any, state: Any) -> None:
        if not isinstance(obj, torch.nn.Module):
            return
        (data, hooks), own = state, own_dict(obj)
        for path, value in data:
            jit.set_attribute(obj, path, value)
        own.update({name: type(own[name])() for name in modules.hook_tables() if own.get(name)}, **dict(hooks))

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        data = _data_of(obj) if isinstance(obj, torch.nn.Module) else {}
        return ((f".{path}", value) for path, value in data.items())


PROGRAM = _Programs()
