"""Every flag of `torch.backends` has a row, so that a new release's flag cannot be missed in silence."""

import importlib
import inspect
import pkgutil
import re

import pytest
import torch

from nbddp._process_state.torch_flags import FLAGS, PRECISION

#: They tell what the build or the machine has, or are set through another flag.
NOT_CHOICES = re.compile(r"supported_engines|_split_k$|python_native\.|cufft_plan_cache|xnnpack\.enabled|\.is_")
WITH_PRECISIONS = pytest.mark.skipif(torch.__version__ < "2.9", reason="fp32_precision came with torch 2.9")


def flags_in(owner, path):
    """Attributes with a setter, and functions that tell whether something is on."""
    for name in sorted({*dir(owner), *dir(type(owner))}):
        static = inspect.getattr_static(type(owner), name, None) or inspect.getattr_static(owner, name, None)
        if name.startswith("_") or inspect.ismodule(static):
            continue
        if hasattr(type(static), "__set__"):
            yield f"{path}.{name}"
        elif inspect.isfunction(static):
            if re.search(r"^(?!set_).*_(enabled|allowed)$|^preferred_", name):
                yield f"{path}.{name}"
        elif type(static).__module__.startswith("torch.backends") and not inspect.isclass(static) and name != "m":
            yield from flags_in(static, f"{path}.{name}")
    for method in filter(None, (vars(type(owner)).get(name) for name in ("__setattr__",))):
        names = (text for text in getattr(method, "__code__", flags_in.__code__).co_consts if isinstance(text, str))
        yield from (f"{path}.{name}" for name in names if re.fullmatch(r"allow_\w+|\w+_precision|prefer_\w+", name))


def test_each_flag_has_a_row():
    found = set(flags_in(torch.backends, "backends"))
    for module in pkgutil.iter_modules(torch.backends.__path__):
        if not module.name.startswith("_"):
            found.update(flags_in(importlib.import_module(f"torch.backends.{module.name}"), f"backends.{module.name}"))
    assert {"backends.cudnn.benchmark", "backends.cuda.matmul.allow_tf32", "backends.cuda.flash_sdp_enabled"} <= found
    assert [flag for flag in sorted(found - FLAGS.keys() - PRECISION.keys()) if not NOT_CHOICES.search(flag)] == []


@pytest.mark.parametrize(
    ("setting", "reading", "expected"),
    [
        ("cuda.enable_flash_sdp(False)", "cuda.flash_sdp_enabled()", False),
        ("mkldnn.set_flags(False)", "mkldnn.enabled", False),
        pytest.param("fp32_precision = 'tf32'", "fp32_precision", "tf32", marks=WITH_PRECISIONS),
        pytest.param(
            "cuda.matmul.fp32_precision = 'tf32'", "cuda.matmul.fp32_precision", "tf32", marks=WITH_PRECISIONS
        ),
    ],
)
def test_a_flag_holds_on_the_ranks(open_notebook, setting, reading, expected):
    nb = open_notebook()
    nb.run(f"torch.backends.{setting}")
    assert nb.on_ranks(f"torch.backends.{reading}") == [expected] * 2
