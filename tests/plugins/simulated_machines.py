"""Gives each xdist worker simulated GPUs of its own, so that no test finds another test's memory in use."""

import os
from pathlib import Path


def pytest_configure():
    machine, worker = os.environ.get("GPUSIM_STATE"), os.environ.get("PYTEST_XDIST_WORKER")
    if machine and worker:
        own = Path(machine, worker)
        own.mkdir()
        os.environ["GPUSIM_STATE"] = str(own)
