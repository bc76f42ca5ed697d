"""An exported script's variables on GPUs: what plain cells see, and what each rank has afterwards."""

import subprocess
import sys

from export.scripts import IMPORTS, export

CELLS = [
    IMPORTS,
    "model = nn.Linear(2, 1); noise = torch.tensor(np.random.default_rng().random(2)).cuda()",
    """
    %%ddp
    net = DDP(model.to(device)); opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    def step(): opt.zero_grad(); net(torch.ones(2, device=device) + rank).sum().backward(); opt.step()
    step(); mine, uneven = torch.full((1,), rank, device=device), torch.zeros(rank + 1, device=device)
    """,
    """
    assert model.weight.is_cpu and mine.is_cpu and (mine.item(), len(uneven)) == (0, 1)
    assert [value.item() for value in nbddp.per_rank("mine")] == [0, 1]
    nn.init.ones_(model.weight); opt.param_groups[0]["lr"] = 0.2
    """,
    "%%ddp --on 1\nmade = mine + nbddp.mean(4); model.bias.data.fill_(7)",
    """
    %%ddp
    assert {value.device for value in (made, mine, uneven, noise, model.weight)} == {device}
    assert (made.item(), mine.item(), len(uneven), model.bias.item()) == (5, rank, rank + 1, 7)
    step()
    for value in (model.weight.detach(), noise[None]):
        assert torch.equal(*nbddp.gather(value))
    """,
]


def test_values_stay_on_each_ranks_own_gpu(two_gpus, tmp_path):
    export(tmp_path, *CELLS)
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    done = subprocess.run([sys.executable, "-m", *torchrun], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
