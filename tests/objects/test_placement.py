"""A CUDA device means the receiver's own; and the digest that a GPU works out by itself."""

import pytest
import torch

from nbddp import _host
from nbddp._objects.buffers import blobs, devices
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import Namespace, Table


def send(value, monkeypatch, to):
    """Returns the value as a process with the device `to` gets it."""
    scan = Scan(Table(Namespace({"value": value}), in_notebook=False), 1)
    scan.visit(["value"])
    monkeypatch.setattr(_host.current, "device", to)
    patch = Patch(table := Table(Namespace({}), in_notebook=to is None), scan.changes(), blobs.Reader({}, {}, {}))
    patch.prepare()
    patch.finish(None)
    return table.namespace.get("value")


@pytest.mark.parametrize(("to", "expected"), [("cuda:3", "cuda:3"), ("cpu", "cpu"), (None, "cuda:1")])
def test_a_cuda_device_means_the_receivers_own(monkeypatch, to, expected):
    value = send([torch.device("cuda:1"), torch.device("cpu")], monkeypatch, to)
    assert list(map(str, value)) == [expected, "cpu"]


def test_a_ranks_own_device_reaches_the_notebook_without_its_number(monkeypatch):
    monkeypatch.setattr(_host.current, "device", "cuda:3")
    assert send(torch.device("cuda:3"), monkeypatch, None) == torch.device("cuda")


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr(devices, "_WORDS_AT_ONCE", 4)
    return torch.randint(256, (75,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_every_bit_and_every_length_changes_the_fingerprint(data):
    digests = [devices.fingerprint(data[:length]) for length in range(len(data) + 1)]
    for bit in range(8 * len(data)):
        changed = data.clone()
        changed[bit // 8] ^= 1 << bit % 8
        digests.append(devices.fingerprint(changed))
    assert len(set(digests)) == len(digests)


def test_changes_that_a_plain_sum_would_miss_change_the_fingerprint():
    values = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.float64)
    forms = [values, -values, values.flip(0), values * torch.tensor([-1, -1, 1, 1]), values * 0]
    assert len({devices.fingerprint(form.view(torch.uint8)) for form in forms}) == len(forms)


def test_the_fingerprint_does_not_depend_on_alignment(data):
    assert devices.fingerprint(data[3:]) == devices.fingerprint(data[3:].clone())


def test_a_full_gpu_gives_the_same_fingerprint(data, monkeypatch):
    expected, sums, failures = devices.fingerprint(data), devices._sums, [torch.OutOfMemoryError()]

    def once_short_of_memory(part):
        if failures:
            raise failures.pop()
        return sums(part)

    monkeypatch.setattr(devices, "_sums", once_short_of_memory)
    assert devices.fingerprint(data) == expected
