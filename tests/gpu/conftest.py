"""These tests need GPUs, real or simulated: see `make test-gpu`. Each is skipped on a machine that has too few."""

import functools
import os
import subprocess
import sys

import pytest

VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}


@functools.cache
def gpu_count():
    """In a child, so that pytest's own process starts no CUDA."""
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout)


def need(count):
    if gpu_count() < count:
        pytest.skip(f"needs {count} CUDA GPU{'s' * (count > 1)}, and this machine has {gpu_count()}")


@pytest.fixture(autouse=True)
def _only_simulated(request):
    if request.node.get_closest_marker("simulated") and "GPUSIM_STATE" not in os.environ:
        pytest.skip("needs the simulated GPUs")


@pytest.fixture
def with_gpus(wiped):
    """The kernel may have started CUDA in an earlier test, as any backward pass does with a CUDA build."""

    def open_(count, devices):
        need(count)
        return wiped("gpu", f"--devices {devices} --backend {'gloo' if devices == '0,0' else 'nccl'}", VISIBLE)

    return open_


@pytest.fixture
def fresh(open_notebook):
    """Opens a kernel of its own, with no pool yet."""

    def open_(count=2, **env):
        need(count)
        return open_notebook(env=VISIBLE | env)

    return open_


@pytest.fixture
def one_gpu(with_gpus):
    return with_gpus(1, "0")


@pytest.fixture
def two_gpus(with_gpus):
    return with_gpus(2, "0,1")


@pytest.fixture(params=[(1, "0,0"), (2, "0,1"), (2, "1,0")], ids=["one shared GPU", "two GPUs", "two GPUs, swapped"])
def two_ranks(with_gpus, request):
    return with_gpus(*request.param)
