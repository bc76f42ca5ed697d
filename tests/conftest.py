import pytest
from kernel import Notebook

pytest_plugins = ["plugins.simulated_machines", "plugins.skips", "plugins.tiers"]

IMPORTS = """
import os, time, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset, DistributedSampler
"""
# Starting a kernel and importing torch twice takes seconds, so `nb` is one kernel that is wiped between tests.
WIPE = """
for _name in [name for name in globals() if not name.startswith("_") and name not in get_ipython().user_ns_hidden]:
    del globals()[_name]
import nbddp, os, random, sys, warnings, numpy, torch
_settings = get_ipython().magics_manager.registry["DDPMagics"]
for _name in _settings.trait_names(config=True):
    setattr(_settings, _name, _settings.trait_defaults(_name))
_before = globals().setdefault("_before", (dict(os.environ), list(sys.path)))
os.environ.clear(); os.environ.update(_before[0]); sys.path[:] = _before[1]
os.chdir({folder!r})
torch.manual_seed(0); numpy.random.seed(0); random.seed(0)
del random, sys, warnings, numpy, _settings
get_ipython().displayhook.flush()
for _name in ("_", "__", "___"):  # or IPython takes the flushed ones for the user's own, and sets them no more
    get_ipython().user_ns_hidden[_name] = globals().get(_name)
"""
# The flush collects garbage, which is quick if it need not visit what libraries made when they were imported. This runs
# on a wiped kernel with new ranks, so that no test's objects are frozen with them.
FREEZE = """
import gc as _gc, sys as _sys
if len(_sys.modules) > globals().get("_frozen_modules", 0) + 100:
    _gc.collect(); _gc.freeze(); _frozen_modules = len(_sys.modules)
"""


@pytest.fixture
def open_notebook(tmp_path):
    """Opens fresh kernels, and checks at the end that no process outlives them."""
    opened = []

    def open_(*, extension=True, imports=True, env=None):
        opened.append(notebook := Notebook(tmp_path, env))
        notebook.run("%load_ext nbddp\nimport nbddp" if extension else "pass")
        notebook.run(IMPORTS if imports else "pass")
        return notebook

    yield open_
    assert [process for notebook in opened for process in notebook.close()] == []


@pytest.fixture(scope="session")
def kernels():
    kept = {}
    yield kept
    assert [process for notebook in kept.values() for process in notebook.close()] == []


@pytest.fixture
def wiped(kernels, tmp_path, request):
    """Gives the kernel of some kind, with the usual imports and nothing else, and new ranks."""
    failures, used = request.session.testsfailed, []

    def open_(kind, pool, env=None):
        if kind not in kernels:
            kernels[kind] = Notebook(tmp_path, env)
            kernels[kind].run("%load_ext nbddp")
        notebook = kernels[kind]
        notebook.cwd = tmp_path
        try:
            notebook.run(WIPE.format(folder=str(tmp_path)))
            notebook.run(f"%ddp restart {pool}")
            notebook.run(IMPORTS + FREEZE)
        except BaseException:
            kernels.pop(kind).close()
            raise
        used.append(kind)
        return notebook

    yield open_
    for kind in used if request.session.testsfailed > failures else ():
        kernels.pop(kind).close()


@pytest.fixture
def nb(wiped):
    """A notebook with two new CPU ranks."""
    return wiped("cpu", "--devices cpu -n 2 --backend gloo")
