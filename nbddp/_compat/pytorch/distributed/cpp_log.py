"""Silences torch's C++ log on a rank, for errors that nbddp itself causes and handles."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

from nbddp._compat.features import Feature

_FATAL = 3


@functools.cache
def _level() -> ctypes.c_int:
    """TORCH_CPP_LOG_LEVEL is read once, into this."""
    return ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")


LOG_LEVEL = Feature(
    "Silencing the C++ log",
    "torch",
    "a stop may print C++ stacks that mean nothing",
    probe=lambda: _level() is not None,
)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    # With no notice: a sound build that logs through glog has no such level, and every cell comes here.
    level = ctypes.c_int() if LOG_LEVEL.fault else _level()
    before, level.value = level.value, _FATAL
    try:
        yield
    finally:
        level.value = before
