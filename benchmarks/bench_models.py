"""What nbddp adds to a cell that holds a model, on 2 CPU ranks; and to each item of a map."""

from __future__ import annotations

import statistics

from harness import IMPORTS, Kernel, judge, kernel, ratio, show

LAYERS = """
model = nn.Sequential(*(nn.Linear(16, 16) for _ in range({})))
def loss(net): return net(torch.ones(2, 16)).sum()
"""
RESNET = """
from transformers import ResNetConfig, ResNetModel
model = ResNetModel(ResNetConfig())
def loss(net): return net(torch.ones(2, 3, 32, 32)).pooler_output.sum()
"""
GPT2 = """
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2Model
model = get_peft_model(GPT2Model(GPT2Config()), LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
def loss(net): return net(torch.arange(4)[None]).last_hidden_state.square().mean()
"""
COMMON = """
import io
opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-5)
def floor():
    torch.save((model.state_dict(), opt.state_dict()), file := io.BytesIO()); file.seek(0); torch.load(file)
%config DDPMagics.guards = False
"""
STEP = """%%ddp
began = time.perf_counter(); opt.zero_grad(); loss(net).backward(); opt.step(); took = time.perf_counter() - began
"""


def measure(nb: Kernel, name: str, setup: str, turns: int, is_judged: bool = False) -> float:
    print(name)
    nb.run("net = None\n" + setup + COMMON)
    nb.run("%%ddp\nnet = nn.parallel.DistributedDataParallel(model)")
    added, reading, floors = [], [], []
    for _ in range(turns + 2):
        added.append(nb.run(STEP) - nb.value("took"))
        reading.append(nb.run("%%ddp\nmodel.training;"))
        floors.append(nb.run("floor()") - nb.run("pass"))
    show("torch.save and load of both state dicts", floors[2:])
    for what, samples, target in (("added to one step", added, 1), ("a cell that reads the model", reading, 0.25)):
        show(what, samples[2:])
        if is_judged:
            judge(f"{what} / floor", ratio(samples[2:], floors[2:]), at_most=target)
    return statistics.median(added[2:])


def mapping(nb: Kernel) -> None:
    print("nbddp.map with an unchanged 100 MB model in reach")
    nb.run(
        "import nbddp; big = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))\ndef job(k): return len(big)"
    )
    turns = [(nb.run("nbddp.map(job, range(102));") - nb.run("nbddp.map(job, range(2));")) / 50 for _ in range(4)]
    judge("ms of a rank for each item", 1000 * statistics.median(turns[1:]), at_most=20)


if __name__ == "__main__":
    with kernel("%load_ext nbddp", IMPORTS, "%ddp start --devices cpu -n 2") as nb:
        mapping(nb)
        small = measure(nb, "250 layers with Adam", LAYERS.format(250), 15, is_judged=True)
        judge("ten times the tensors", measure(nb, "2,500 layers", LAYERS.format(2500), 3) / small, at_most=12)
        measure(nb, "ResNet-50 with Adam", RESNET, 3)
        measure(nb, "GPT-2 with LoRA", GPT2, 3)
