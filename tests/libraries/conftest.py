"""Libraries that are too heavy for CI: see `make test-frameworks`. The tests of one file share a kernel."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from kernel import Notebook
from libraries.stories import OFFLINE, PRELUDE, Story, under_torchrun


@functools.cache
def launcher_for_gpus():
    """Nothing where there are two real GPUs, and otherwise the simulator."""
    code = "import torch; exit(torch.cuda.device_count() < 2)"
    real = subprocess.run([sys.executable, "-c", code]).returncode == 0
    return () if real else ("env", f"PYTHON={sys.executable}", str(Path(__file__).parents[1] / "gpusim/run"))


def place(gpus):
    """The environment, and the start of the command line, of a process on the CPU or with two GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1") if gpus else ""
    return {**OFFLINE, "CUDA_VISIBLE_DEVICES": visible}, launcher_for_gpus() if gpus else ()


@pytest.fixture(scope="module")
def library_kernels():
    kept = {}
    yield kept
    assert [process for notebook in kept.values() for process in notebook.close()] == []


@pytest.fixture
def open_story(library_kernels, tmp_path, request):
    """Gives an empty notebook with two new ranks, which has run the file's `IMPORTS`."""

    def open_(gpus=False):
        if gpus not in library_kernels:
            library_kernels[gpus] = Notebook(tmp_path, *place(gpus))
            library_kernels[gpus].run("%load_ext nbddp", timeout=600)
        story = Story(library_kernels[gpus])
        story.run(f"%reset -f\nimport os; os.chdir({str(tmp_path)!r})")
        story.run(f"%ddp restart -n 2 --devices {'0,1' if gpus else 'cpu'}")
        story.run(request.module.IMPORTS)
        story.run(PRELUDE)
        return story

    return open_


@pytest.fixture
def story(open_story):
    return open_story()


@pytest.fixture(scope="module")
def torchrun(request, tmp_path_factory):
    """Gives the result of one of the file's `RECIPES` as a script. One launch runs them all."""

    @functools.cache
    def results(gpus):
        recipes = {name: recipe for name, recipe in request.module.RECIPES.items() if recipe.gpus == gpus}
        return under_torchrun(request.module.IMPORTS, recipes, tmp_path_factory.mktemp("torchrun"), *place(gpus))

    return lambda name: results(request.module.RECIPES[name].gpus)[name]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(1800))  # a file's first test imports its library in several processes
