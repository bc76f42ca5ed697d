"""What keeps a run short: nothing is imported or compiled in vain, and the longest tests do not come last."""

import compileall
import gc
import os
import re
from pathlib import Path

import pytest

#: Slow tests that would leave one worker to finish alone, longest first.
LONGEST = ("clusters/test_two_machines", "browser/", "test_oracle", "test_soak", "test_the_objects_of_the_frameworks")
#: The tests of these files share machines or a server, which one worker is to start.
TOGETHER = ("test_two_machines", "test_jupyterlab")


def pytest_configure(config):
    # Idle threads would spin, on the cores that the other workers need. OpenBLAS's cost as much as starting a rank.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, every kernel, supervisor and fork server would compile the package again.
        compileall.compile_dir(config.rootpath / "nbddp", quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch, whose objects no collection of garbage need visit, then or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path: Path, config):
    """A file that is slow as a whole may import a framework, which takes longer than collecting all the rest."""
    if config.option.markexpr.startswith("not slow") and collection_path.match("test_*.py"):
        return bool(re.search(r"^pytestmark = pytest.mark.slow$", collection_path.read_text(), re.MULTILINE)) or None
    return None


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    def place(item):
        return next((index for index, words in enumerate(LONGEST) if words in item.nodeid), len(LONGEST))

    if config.option.markexpr == "slow":
        items.sort(key=place)
    for item in items:
        if item.path.stem in TOGETHER:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
