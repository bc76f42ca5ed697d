"""NVML may be absent, broken or partial. That costs figures, and nothing else."""

import os
import types

import pynvml
import pytest

from nbddp._kernel.doctor import machine_checks
from nbddp._node import meters
from nbddp._protocol.messages import Inventory


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    def by_uuid(uuid):
        return uuid if uuid in ("GPU-whole", "MIG-slice") else failing(pynvml.NVML_ERROR_NOT_FOUND)()

    def load(handle):
        return types.SimpleNamespace(gpu=80) if handle == "GPU-whole" else failing(pynvml.NVML_ERROR_NOT_SUPPORTED)()

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "550.1",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": str,
        "nvmlDeviceGetName": lambda handle: "Tesla T4",
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetMemoryInfo": lambda handle: types.SimpleNamespace(used=3, total=16),
        "nvmlDeviceGetUtilizationRates": load,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    meters._nvml.cache_clear()
    yield lambda name, code: monkeypatch.setattr(pynvml, name, failing(code))
    meters._nvml.cache_clear()


def test_a_gpu_is_found_by_its_uuid_and_a_mig_slice_has_no_load(nvml):
    assert meters.gpu_figures("whole") == {"gpu_memory": 3, "gpu_capacity": 16, "gpu_load": 80}
    assert meters.gpu_figures("slice") == {"gpu_memory": 3, "gpu_capacity": 16}
    assert meters.gpu_figures("unknown") == meters.gpu_figures("") == {}


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        ("nvmlInit", pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH),
        ("nvmlDeviceGetMemoryInfo", pynvml.NVML_ERROR_GPU_IS_LOST),
    ],
)
def test_a_failure_leaves_the_hosts_figures(nvml, name, code):
    nvml(name, code)
    status = types.SimpleNamespace()
    meters.Meter(os.getpid(), "whole").fill(status)
    assert vars(status).keys() == {"memory"}


@pytest.mark.parametrize(
    ("count", "backends", "visible", "verdict", "words"),
    [
        (2, ["nccl"], None, "ok", "2 x Tesla T4, driver 550.1"),
        (0, ["gloo"], None, "FAIL", "Install a CUDA build"),
        (0, ["nccl"], "", "note", "unset it"),
        (0, ["nccl"], None, "FAIL", "driver is new enough"),
    ],
)
def test_the_doctor_says_why_torch_sees_no_gpu(nvml, monkeypatch, count, backends, visible, verdict, words):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (finding,) = machine_checks.gpus(Inventory(count, backends, "2"))
    assert finding.verdict == verdict
    assert words in finding.text + finding.fix


def test_broken_nvml_does_not_fail_the_doctor(nvml):
    nvml("nvmlInit", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    findings = list(machine_checks.gpus(Inventory(2, ["nccl"], "2")))
    assert [(finding.verdict, finding.subject) for finding in findings] == [("ok", "GPUs"), ("note", "NVML")]
