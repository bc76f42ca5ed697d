"""A model is whole, on one device, on each side."""

import os
import random

import pytest

SETUP = """
import copy
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 1)
    def forward(self, x): return self.head(self.norm(self.body(x)))
def train(m, o):
    like = m.body.weight
    if any(s["exp_avg"].dtype != like.dtype for s in o.state.values()): o.load_state_dict(o.state_dict())
    o.zero_grad(); m(torch.arange(12.0).view(4, 3).sin().to(like)).square().mean().backward(); o.step()
def move(m, o, device):
    m.to(device); o.load_state_dict(o.state_dict())
def new_head(m):
    m.head = nn.Linear(4, 1).to(m.body.weight); nn.init.ones_(m.head.weight); nn.init.ones_(m.head.bias)
def devices(m, o):
    state = [value for own in o.state.values() for name, value in own.items() if name != "step"]
    return {t.device.type for t in [*m.state_dict().values(), *(p.grad for p in m.parameters()), *state] if t is not None}
def values(m): return torch.cat([t.flatten().double().cpu() for t in m.state_dict().values()]).tolist()
model = Net(); twin = copy.deepcopy(model)
opt, twin_opt = (torch.optim.Adam(m.body.parameters(), 0.01) for m in (model, twin))
"""
#: Each is done to the model on either side, and to its twin in a plain cell on the CPU.
EDITS = [
    *["train({m}, {o})"] * 3,
    *("{m}.double()", "{m}.float()", "new_head({m})", "{m}.norm.reset_running_stats()"),
    "{m}.norm.running_mean = {m}.norm.running_mean + 1",
    "{m}.head.register_buffer('extra', torch.ones_like({m}.body.bias))",
    "{m}.body.weight.data = {m}.body.weight.data * 2",
    "{m}.load_state_dict(copy.deepcopy({m}.state_dict()))",
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("NBDDP_MOVES", "6"))))
def test_random_moves_on_both_sides(two_gpus, seed):
    """Each side is where it last moved the model; and a move to the notebook's GPU takes the ranks' there too."""
    nb, draw, log = two_gpus, random.Random(seed), []
    nb.run(SETUP)
    here = there = shared = "cpu"
    for _ in range(25):
        on_ranks, kind = draw.random() < 0.5, draw.choices(["move", "edit", "restart", "look"], [4, 6, 1, 2])[0]
        if kind == "move":
            target = draw.choice(["cpu", "cuda"])
            code = f"move(model, opt, {target!r})"
        else:
            code = draw.choice(EDITS) if kind == "edit" else "model, opt"
            nb.run(code.format(m="twin", o="twin_opt") + ";" if kind == "edit" else "pass")
        cell = "%ddp restart" if kind == "restart" else "%%ddp\n" * on_ranks + code.format(m="model", o="opt") + ";"
        if on_ranks and kind != "restart":
            cell = cell.replace("\n", "\nplaced = devices(model, opt)\n", 1)
            there, shared = "cuda" if (shared, here) == ("cpu", "cuda") else there, here
        log.append(cell)
        assert nb.run(cell).notices == "", log
        if on_ranks and kind != "restart":
            assert nb.value("nbddp.per_rank('placed')") == [{there}] * 2, log
        if kind == "move":
            here, there = (here, target) if on_ranks else (target, there)
        assert nb.value("devices(model, opt)") == {here}, log
        assert nb.value("values(model)") == pytest.approx(nb.value("values(twin)"), abs=0.02), log


def test_a_module_that_remembers_its_device_is_right_on_each_side(two_gpus):
    pytest.importorskip("torchmetrics")
    nb = two_gpus
    nb.run("""
        import lightning, torchmetrics
        lit = lightning.LightningModule(); lit.inner, lit.metric = nn.Linear(1, 1), torchmetrics.MeanMetric()
        look = lambda: {part.device.type for part in (lit, lit.inner.weight, lit.metric, lit.metric.mean_value)}
    """)
    nb.run("%%ddp\nlit.to(device).metric.update(torch.ones(2, device=device))")
    assert nb.value("look()") == {"cpu"}
    nb.run("lit.metric.reset(); lit.note = 1")
    nb.run("%ddp restart")
    assert nb.on_ranks("look()") == [{"cuda"}] * 2


def test_a_model_returns_to_the_gpus_after_a_spell_on_cpu_ranks(two_gpus):
    two_gpus.run(SETUP)
    two_gpus.run("%%ddp\ntrain(model.to(device), opt)")
    two_gpus.run("%%ddp --devices cpu\nnew_head(model.double()); train(model, opt)")
    two_gpus.run("%ddp start --devices 0,1")
    assert two_gpus.on_ranks("devices(model, opt)") == [{"cuda"}] * 2


def test_a_model_that_is_split_on_purpose_stays_so(two_gpus):
    two_gpus.run("%%ddp\nmodel = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).to(device))")
    two_gpus.run("model.double();")
    look = "[{t.device.type for t in part.state_dict().values()} for part in model]"
    assert two_gpus.on_ranks(look) == [[{"cpu"}, {"cuda"}]] * 2


def test_a_plain_cell_is_told_that_its_model_is_on_the_cpu(two_gpus):
    two_gpus.run("model, device = nn.Linear(1, 1), torch.device('cuda')")
    two_gpus.run("%%ddp\nmodel.to(device);")
    assert "model.to(device)" in two_gpus.fail("model(torch.ones(1, device=device))").notices


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_prepare_in_a_plain_cell_leaves_a_model_where_it_is(one_gpu, where):
    one_gpu.run(f"other, model = torch.ones(1).cuda(), nn.Linear(1, 1).to({where!r})")
    one_gpu.run("net, batches = nbddp.prepare(model, DataLoader(torch.ones(2, 1)))")
    assert one_gpu.value("{t.device.type for t in (model.weight, *batches, *nbddp.shard(batches))}") == {where}
