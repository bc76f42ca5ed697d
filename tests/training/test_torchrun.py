"""The helpers in a script under torchrun, which initialises nothing and seeds nothing alike."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import copy, os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import nbddp

assert (nbddp.rank(), nbddp.world_size()) == (int(os.environ["RANK"]), 2) and not torch.distributed.is_initialized()
if sys.argv[1] == "mixed":  # a default group that is not plain gloo, so CPU values need a group of their own
    torch.distributed.init_process_group("cpu:gloo")

def train(net, batches):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    torch.manual_seed(1 if batches is loader else 1 + nbddp.rank())
    for _ in range(2):
        for x, y in batches:
            optimizer.zero_grad(); (net(x) - y).square().mean().backward(); optimizer.step()

with nbddp.first():
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(15, 4), torch.randn(15, 1)), 7, shuffle=True)
torch.seed()
model = nn.Linear(4, 1)
net, batches = nbddp.prepare(model, loader, higher_order=sys.argv[1] == "mixed")
single = copy.deepcopy(model)
train(single, loader)
train(net, batches)
with torch.no_grad():
    outputs = nbddp.gather(torch.cat([net(x) for x, _ in nbddp.shard(loader)]))
    assert torch.allclose(outputs, single(loader.dataset.tensors[0]), atol=1e-5)
assert nbddp.mean(nbddp.rank()) == 0.5
os.write(1, b"matched\\n")
"""


def run(tmp_path, mode):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, "--nproc-per-node=2", script, mode], env=environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("matched") == 2 and "nbddp:" not in done.stderr


@pytest.mark.slow
def test_the_helpers_initialise_the_group_and_match_one_process(tmp_path):
    run(tmp_path, "plain")


@pytest.mark.slow
def test_cpu_values_get_a_group_of_their_own(tmp_path):
    run(tmp_path, "mixed")
