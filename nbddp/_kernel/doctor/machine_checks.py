"""What the doctor can tell of this machine without a pool. Runs in the kernel, and starts no CUDA there."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator
from typing import Literal, NamedTuple

import nbddp
from nbddp._protocol.messages import Inventory
from nbddp._resources import in_words

_ENOUGH_SHARED_MEMORY = 1 << 30


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    fix: str = ""


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> Finding:
    found = [f"{package} {_version(package) or 'missing'}" for package in ("torch", "ipython", "ipykernel")]
    text = f"nbddp {nbddp.__version__}, Python {platform.python_version()}, {', '.join(found)}, on {platform.system()}"
    return Finding("ok", "versions", text)


def widgets() -> Finding:
    version = _version("ipywidgets")
    if version is None:
        return Finding("note", "widgets", "ipywidgets is missing: no live dashboard", "pip install ipywidgets")
    if _version("jupyterlab_widgets") or _version("widgetsnbextension"):
        return Finding("ok", "widgets", f"ipywidgets {version}")
    fix = "If no dashboard shows, pip install jupyterlab_widgets where Jupyter itself runs, or use %%ddp --quiet."
    return Finding("note", "widgets", f"ipywidgets {version}, with no Jupyter extension in this environment", fix)


def shared_memory() -> Finding:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return Finding("ok", "/dev/shm", "this system has none")
    text = f"{in_words(usage.free)} free of {in_words(usage.total)}"
    if usage.free >= _ENOUGH_SHARED_MEMORY:
        return Finding("ok", "/dev/shm", text)
    fix = "NCCL and loader workers pass data through it. Enlarge it (docker run --shm-size=8g), or use num_workers=0."
    return Finding("note", "/dev/shm", text, fix)


def _driver() -> tuple[str, list[str], str]:
    """The driver's version, all the machine's GPUs, and why NVML could not tell if it could not."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return str(pynvml.nvmlSystemGetDriverVersion()), [str(pynvml.nvmlDeviceGetName(h)) for h in handles], ""
        finally:
            pynvml.nvmlShutdown()
    except Exception as error:  # NVML's errors, or its package's absence; the report quotes it
        return "", [], str(error)


def gpus(inventory: Inventory) -> Iterator[Finding]:
    driver, names, trouble = _driver()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    limit = "" if visible is None else f", CUDA_VISIBLE_DEVICES={visible!r}"
    models = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    machine = f"{', '.join(models)}, driver {driver}"
    if inventory.gpus:
        installed = f"; the machine has {machine}" if names else ""
        yield Finding("ok", "GPUs", f"{inventory.gpus} visible{limit}{installed}")
        if trouble:
            fix = "Training does not need it. If nvidia-smi fails too, reboot after a driver update."
            yield Finding("note", "NVML", f"{trouble}, so the dashboard shows no GPU figures", fix)
    elif names and "nccl" not in inventory.backends:
        fix = "Install a CUDA build of torch: see pytorch.org/get-started."
        yield Finding(
            "FAIL", "GPUs", f"the machine has {machine}, but torch {inventory.torch} is built without CUDA", fix
        )
    elif names and visible is not None:
        fix = "To use them, unset it, or list GPUs as nvidia-smi -L does, each once."
        yield Finding("note", "GPUs", f"none visible{limit}; the machine has {machine}. Ranks run on the CPU", fix)
    elif names:
        fix = "Check that nvidia-smi works here, and that the driver is new enough for torch's CUDA."
        yield Finding("FAIL", "GPUs", f"the machine has {machine}, but torch {inventory.torch} sees none", fix)
    else:
        fix = "If this machine has one, check nvidia-smi, and start a container with --gpus all."
        yield Finding("note", "GPUs", f"none found (NVML: {trouble or 'no devices'}). Ranks run on the CPU", fix)
    if inventory.unclean:
        fix = "Nothing is wrong, but starting is slower. Look for a sitecustomize or .pth file that does this."
        yield Finding("note", "forking", f"{inventory.unclean}, so ranks start as fresh interpreters", fix)
