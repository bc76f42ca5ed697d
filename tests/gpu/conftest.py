"""These tests need real GPUs. Each is skipped, with the reason, on a machine that has too few."""

import functools
import os
import subprocess
import sys

import pytest


@functools.cache
def gpu_count():
    """In a child, so that pytest's own process starts no CUDA."""
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout)


@pytest.fixture
def with_gpus(open_notebook):
    def open_(count, devices):
        if gpu_count() < count:
            pytest.skip(f"needs {count} CUDA GPU{'s' * (count > 1)}, and this machine has {gpu_count()}")
        notebook = open_notebook(env={"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")})
        notebook.run(f"%ddp start --devices {devices}")
        return notebook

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
