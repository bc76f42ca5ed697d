from types import SimpleNamespace

import pytest
from clusters import machines

IMPORTS = """
%load_ext nbddp
import os, socket, sys, time, nbddp, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
"""


@pytest.fixture(scope="module", params=["ipyparallel", "ray"])
def running(request):
    """A kernel on alpha, with a cluster of alpha and beta. It takes long to set up, so a module's tests share it."""
    pytest.importorskip("cryptography")
    pytest.importorskip(request.param)
    if reason := machines.why_not():
        pytest.skip(reason)
    site = machines.Site()
    try:
        nb = site.open_notebook()
        try:
            nb.run(IMPORTS)
            cluster = (machines.OnRay if request.param == "ray" else machines.OverSsh)(site, nb)
            yield SimpleNamespace(site=site, nb=nb, cluster=cluster, kind=request.param)
        finally:
            nb.close()
    finally:
        site.close()


@pytest.fixture
def site(running):
    return running.site


@pytest.fixture
def cluster(running):
    return running.cluster


@pytest.fixture
def nb(running):
    """The notebook, with two ranks on each machine."""
    if "on each of 2 nodes" not in running.nb.run("%ddp").text:
        running.nb.run(f"%ddp start {running.cluster.options} -n 2", timeout=200)
    return running.nb


@pytest.fixture
def on_beta(nb):
    """The ranks on beta. Ray puts the nodes in any order."""
    return [rank for rank, host in enumerate(nb.on_ranks("socket.gethostname()")) if host == "beta"]
