"""The registry of kinds, and what happens when a kind cannot make an object as it was."""

import inspect
import subprocess
import sys
import threading

import pytest
import torch

from nbddp import _host
from nbddp._objects import dispatch
from nbddp._objects.buffers import blobs
from nbddp._objects.kinds.instances import Objects
from nbddp._objects.patch import Patch, PatchError
from nbddp._objects.scan import Scan
from nbddp._objects.table import Namespace, Table


class Sides:
    """A notebook and a rank, in this process."""

    def __init__(self):
        self.notebook, self.rank, self.notices = {}, {}, []
        self._sender = Table(Namespace(self.notebook), in_notebook=True)
        self._receiver = Table(Namespace(self.rank), in_notebook=False)
        self._epoch = 0

    def send(self, **values):
        self.notebook.update(values)
        self._epoch += 1
        scan = Scan(self._sender, self._epoch)
        scan.visit(values)
        changed = scan.changes()
        inline = {digest: source.read() for digest, source in scan.sources_of(changed).items()}
        patch = Patch(self._receiver, changed, blobs.Reader(inline, {}, {}))
        patch.prepare()
        patch.finish(self._epoch)
        scan.commit(changed)


@pytest.fixture
def sides(monkeypatch):
    sides = Sides()
    monkeypatch.setattr(_host.current, "notice", sides.notices.append)
    return sides


class Doubling:
    """A backend whose use shows in the result."""

    def __call__(self, graph, inputs):
        return lambda *args: [2 * output for output in graph(*args)]


class Locked(Doubling):
    def __init__(self):
        self.lock = threading.Lock()


class Unloadable(Doubling):
    def __reduce__(self):
        return int, ("no backend",)


def test_a_compiled_function_keeps_its_backend(sides):
    sides.send(step=torch.compile(lambda x: x + 1, backend=Doubling()))
    assert sides.rank["step"](torch.ones(())).item() == 4.0
    assert sides.notices == []


@pytest.mark.parametrize(("backend", "why"), [(Locked, "they cannot be pickled"), (Unloadable, "ValueError")])
def test_a_backend_that_cannot_travel_gives_a_notice(sides, backend, why):
    compile_ = inspect.unwrap(torch.compile)  # Lightning, if this process has it, would deep-copy the backend
    sides.send(net=compile_(torch.nn.Linear(1, 1), backend=backend()))
    (notice,) = sides.notices
    assert "`net`" in notice and why in notice and "defaults" in notice
    assert torch.equal(sides.rank["net"].weight, sides.notebook["net"].weight)


class Once:
    """It takes a state only while it has none, and never a count of 3."""

    def __setstate__(self, state):
        if vars(self) or state["count"] == 3:
            raise ValueError("it has a state already")
        vars(self).update(state)


def test_a_patch_that_cannot_be_undone_gives_a_notice(sides):
    value = Once()
    value.count = 1
    sides.send(value=value)
    value.count = 3
    with pytest.raises(PatchError):
        sides.send(value=value)
    (notice,) = sides.notices
    assert "could not be put back" in notice


def test_a_registered_kind_takes_a_class_and_its_subclasses_by_name(sides):
    class WithoutCache(Objects):
        def reduced(self, obj):
            make, args, state, *rest = super().reduced(obj)
            return make, args, {**state, "cache": None}, *rest

    engine = type("Engine", (), {"__module__": "some_framework.core"})
    value = type("Mine", (engine,), {})()
    value.steps, value.cache = 3, threading.Lock()
    dispatch.register({"some_framework.Engine": WithoutCache()})
    sides.send(value=value)
    assert vars(sides.rank["value"]) == {"steps": 3, "cache": None}


ANY_PROCESS = """
import importlib, pkgutil, sys
frameworks = ("accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics")
sys.modules.update(dict.fromkeys(frameworks))  # as if they were not installed

import nbddp._objects.patch
from nbddp._objects import dispatch
dispatch.for_class(object)
assert "torch" not in sys.modules and "numpy" not in sys.modules

import torch
print(type(dispatch.for_class(type("Trainer", (), {"__module__": "transformers.trainer"}))).__name__)
for module in pkgutil.walk_packages(nbddp._integrations.__path__, "nbddp._integrations."):
    importlib.import_module(module.name)
assert "torch._dynamo" not in sys.modules and "torch.distributed.fsdp" not in sys.modules
"""


def test_any_process_has_the_frameworks_kinds_once_it_has_torch_and_imports_nothing_for_them():
    done = subprocess.run([sys.executable, "-c", ANY_PROCESS], capture_output=True, text=True, timeout=120)
    assert done.stdout == "Trainers\n" and done.returncode == 0, done.stderr
