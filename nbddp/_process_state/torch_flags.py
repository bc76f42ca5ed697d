"""The flags that torch keeps in C, where no comparison can see them, each with its getter and setter.

Runs in any process, and does not import torch. No getter starts CUDA. The setting table has a row for each flag.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from nbddp._compat.pytorch import backends

#: What torch raises for a flag that it lacks, and for TF32's older flags once they and the newer ones disagree.
UNREADABLE = (AttributeError, RuntimeError)


class Flag(NamedTuple):
    #: Both are given the `torch` module.
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _attribute(path: str) -> Flag:
    owner, _, name = path.rpartition(".")
    find = operator.attrgetter(owner)
    return Flag(operator.attrgetter(path), lambda torch, value: setattr(find(torch), name, value))


def _functions(getter: str, setter: str) -> Flag:
    get, set_ = operator.attrgetter(getter), operator.attrgetter(setter)
    return Flag(lambda torch: get(torch)(), lambda torch, value: set_(torch)(value))


def _preferred(path: str) -> Flag:
    """One function both tells and chooses. It takes the name of what it returns, in lower case."""
    function = operator.attrgetter(path)
    return Flag(lambda torch: function(torch)().name.lower(), lambda torch, name: function(torch)(name))


def _reduction(path: str) -> Flag:
    """Later releases set two flags through one attribute, and read the second through another."""
    first, split_k = _attribute(path), operator.attrgetter(f"{path}_split_k")

    def get(torch: Any) -> Any:
        with contextlib.suppress(AttributeError):
            return first.get(torch), split_k(torch)
        return first.get(torch)

    return Flag(get, first.set)


def _together(flags: dict[str, Flag]) -> Flag:
    """Flags that are views of one another. They are set in this order, each only if it still differs."""

    def read(torch: Any, flag: Flag) -> Any:
        try:
            return flag.get(torch)
        except UNREADABLE:
            return None

    def set_(torch: Any, values: list[Any]) -> None:
        for flag, value in zip(flags.values(), values, strict=True):
            if value is not None and read(torch, flag) != value:
                with contextlib.suppress(AttributeError):  # the notebook has a later torch
                    flag.set(torch, value)

    return Flag(lambda torch: [read(torch, flag) for flag in flags.values()], set_)


def _native_kernels(torch: Any) -> dict[str, bool]:
    native = torch.backends.python_native
    return {language: getattr(native, language).enabled for language in sorted(native.all_dsls)}


def _set_native_kernels(torch: Any, wanted: dict[str, bool]) -> None:
    for language, enabled in _native_kernels(torch).items():
        if wanted.get(language, enabled) != enabled:
            getattr(torch.backends.python_native, language).enabled = not enabled


#: The older flags, then the newer ones from the most general down. The setter of MKL-DNN's own sets the general one.
PRECISION = {"get_float32_matmul_precision": _functions("get_float32_matmul_precision", "set_float32_matmul_precision")}
for _path in ("cudnn.", "cuda.matmul."):
    PRECISION[f"backends.{_path}allow_tf32"] = _attribute(f"backends.{_path}allow_tf32")
for _path in ("mkldnn.", "", "mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn."):
    PRECISION[f"backends.{_path}fp32_precision"] = _attribute(f"backends.{_path}fp32_precision")
for _path in ("cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul."):
    PRECISION[f"backends.{_path}fp32_precision"] = _attribute(f"backends.{_path}fp32_precision")

#: By the path of the attribute or the getter, from `torch`.
FLAGS = {
    "float32 precision": _together(PRECISION),
    "backends.nnpack.enabled": Flag(backends.nnpack_enabled, lambda torch, on: torch.backends.nnpack.set_flags(on)),
    "backends.python_native": Flag(_native_kernels, _set_native_kernels),
}
for _path in (
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "benchmark_limit", "deterministic")),
    *(f"backends.mkldnn.{name}" for name in ("enabled", "deterministic", "allow_tf32")),
    *(f"backends.cuda.matmul.{name}" for name in ("allow_fp16_accumulation", "prefer_cublaslt_grouped_gemm")),
    *(f"backends.opt_einsum.{name}" for name in ("enabled", "strategy")),
    "backends.cudnn.depthwise_kernel",
    "backends.miopen.immediate",
    "backends.quantized.engine",
    "utils.deterministic.fill_uninitialized_memory",
):
    FLAGS[_path] = _attribute(_path)
for _kind in ("fp16", "bf16"):
    _path = f"backends.cuda.matmul.allow_{_kind}_reduced_precision_reduction"
    FLAGS[_path] = _reduction(_path)
for _kind in ("linalg", "blas", "rocm_fa"):
    _path = f"backends.cuda.preferred_{_kind}_library"
    FLAGS[_path] = _preferred(_path)
for _getter, _setter in (
    *(
        (f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ),
    ("backends.cuda.fp16_bf16_reduction_math_sdp_allowed", "backends.cuda.allow_fp16_bf16_reduction_math_sdp"),
    ("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    ("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    ("is_grad_enabled", "set_grad_enabled"),
    ("is_anomaly_enabled", "set_anomaly_enabled"),
    ("is_warn_always_enabled", "set_warn_always"),
):
    FLAGS[_getter] = _functions(_getter, _setter)
