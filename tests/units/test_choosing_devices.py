"""From CUDA_VISIBLE_DEVICES and the magic's options to the shape of a pool."""

import pytest
import torch

from nbddp._compat.pytorch import cuda
from nbddp._errors import NbddpError
from nbddp._kernel.pool.layout import Layout, resolve
from nbddp._options import PoolOptions
from nbddp._process_state import environment
from nbddp._protocol.messages import Inventory

UUIDS = ["GPU-aa11", "GPU-bb22", "GPU-cc33", "GPU-dd44"]
#: What the CUDA runtime is made to answer, so that a test can tell that it, and not NVML, was asked.
RUNTIME = 7


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: len(UUIDS))
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: UUIDS)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: RUNTIME, raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "count"),
    [
        *((None, 4), ("", 0), ("-1", 0), ("NoDevFiles", 0), ("2", 1), ("3,1", 2), ("0, 1", 2)),
        *(("0,-1,2", 1), ("1,9,2", 1), ("0,0", 0), ("GPU-bb22,GPU-aa11", 2), ("GPU-cc", 1), ("GPU-ee", 0)),
        ("MIG-aa11", RUNTIME),
    ],
)
def test_gpus_are_counted_as_cuda_would(four_gpus, monkeypatch, visible, count):
    before = environment.read_at_start()
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cuda.survey() == (count, False)
    assert (environment.read_at_start() != before) == (visible is not None)


def test_without_nvml_the_runtime_counts(four_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: -1)
    assert cuda.survey() == (RUNTIME, False)


def test_a_fork_of_a_process_that_has_started_cuda_is_reported(four_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    assert cuda.survey() == (4, True)


def machine(gpus):
    return {"here": Inventory(gpus, ["gloo", "nccl"] if gpus else ["gloo"], "2", hostname="here")}


@pytest.mark.parametrize(
    ("gpus", "wanted", "devices", "backend"),
    [
        (0, {}, "cpu cpu", "gloo"),
        (0, {"nprocs": 3}, "cpu cpu cpu", "gloo"),
        (1, {}, "cuda:0", "nccl"),
        (3, {}, "cuda:0 cuda:1 cuda:2", "nccl"),
        (3, {"nprocs": 2}, "cuda:0 cuda:1", "nccl"),
        (4, {"devices": "3,2"}, "cuda:3 cuda:2", "nccl"),
        (1, {"devices": "0,0"}, "cuda:0 cuda:0", "gloo"),
        (2, {"devices": "cpu"}, "cpu cpu", "gloo"),
        (2, {"backend": "GLOO"}, "cuda:0 cuda:1", "gloo"),
        (2, {"backend": "cpu:gloo,cuda:nccl"}, "cuda:0 cuda:1", "cpu:gloo,cuda:nccl"),
    ],
)
def test_the_shape_of_a_new_pool(gpus, wanted, devices, backend):
    assert resolve(PoolOptions(**wanted), None, machine(gpus)) == Layout(tuple(devices.split()), backend)


@pytest.mark.parametrize(
    ("gpus", "wanted", "why"),
    [
        (2, {"nprocs": 3}, "--devices 0,0"),
        (2, {"devices": "2"}, "only 2"),
        (0, {"devices": "0"}, "no GPU"),
        (2, {"devices": "a,b"}, "GPU numbers"),
        (2, {"devices": "0,1", "nprocs": 1}, "one per rank"),
        (2, {"devices": "0,0", "backend": "nccl"}, "GPU of its own"),
        (0, {"backend": "nccl"}, "no nccl backend"),
    ],
)
def test_what_cannot_work_is_refused(gpus, wanted, why):
    with pytest.raises(NbddpError, match=why):
        resolve(PoolOptions(**wanted), None, machine(gpus))


def test_a_running_pool_keeps_its_gpus():
    running = Layout(("cuda:3", "cuda:2"), "nccl")
    assert resolve(PoolOptions(nprocs=2), running, machine(4)) == running
