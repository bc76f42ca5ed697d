"""Silences torch's C++ log on a rank, for errors that nbddp itself causes and handles."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

_FATAL = 3


@functools.cache
def _level() -> ctypes.c_int:
    """TORCH_CPP_LOG_LEVEL is read once, into this. A build that logs through glog has none, and stays as it is."""
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except ValueError:
        return ctypes.c_int()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    level = _level()
    before, level.value = level.value, _FATAL
    try:
        yield
    finally:
        level.value = before
