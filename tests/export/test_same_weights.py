"""The promise itself: a notebook in a real kernel and its script under torchrun end with the same weights."""

import json

import nbclient
import nbformat
import pytest
from export.scripts import IMPORTS, Run, export

pytestmark = pytest.mark.slow

CELLS = [
    IMPORTS,
    "torch.manual_seed(0); np.random.seed(0); random.seed(0)",
    """
    data = TensorDataset(torch.randn(60, 4), torch.tensor(np.random.rand(60, 1), dtype=torch.float32))
    train, held_out = random_split(data, [50, 10])
    loader = DataLoader(train, batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    opt = torch.optim.AdamW(model.parameters(), 0.01)

    def epoch(net, batches):
        net.train()
        for x, y in batches:
            loss = nn.functional.mse_loss(net(x + noise * random.random()), y)
            opt.zero_grad(); loss.backward(); opt.step()
            nbddp.log(loss=loss)
        return loss.item()
    """,
    "print(next(iter(loader))[0].shape)",
    "noise = 0.1",
    "%%ddp -n 2\nmodel, batches = nbddp.prepare(model, loader)\nlast = epoch(model, batches)",
    "print(model(held_out[:][0]).mean(), nbddp.launch(nbddp.rank, nprocs=2))",
    "noise = last + np.mean(nbddp.history()['loss'])\nmodel[0].bias.requires_grad_(False)",
    "%%ddp --on 1\nwith torch.no_grad():\n    model.module[3].weight.mul_(1 + last)",
    "%%ddp\ntorch.manual_seed(rank)\nepoch(model, batches)",
    "model[3] = nn.Linear(8, 1)\nopt = torch.optim.SGD(model.parameters(), 0.1)",
    "%%ddp\nmodel(torch.randn(4, 4)).sum().backward()\nopt.step()",
    """
    import json
    with open("weights.json", "w") as file:
        json.dump({name: value.flatten().tolist() for name, value in model.state_dict().items()}, file)
    """,
]


def test_the_script_trains_to_the_notebooks_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    export(tmp_path, *CELLS)
    weights = tmp_path / "weights.json"
    nbclient.execute(nbformat.read(tmp_path / "train.ipynb", 4), cwd=str(tmp_path), timeout=120)
    expected = json.loads(weights.read_text())
    weights.unlink()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    Run(tmp_path, [{}], launcher).checked()
    assert json.loads(weights.read_text()) == {name: pytest.approx(value, abs=1e-6) for name, value in expected.items()}
