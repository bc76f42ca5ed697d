"""What nbddp adds to a cell that holds a model, on 2 CPU ranks; and to each item of a map."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator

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
START = ("%load_ext nbddp", IMPORTS, "%ddp start --devices cpu -n 2")


def turns_with(nb: Kernel, setup: str) -> Iterator[tuple[float, float, float]]:
    """What is added to a step, a cell that reads the model, and the floor; without end, after two turns to warm up."""
    nb.run("net = None\n" + setup + COMMON)
    nb.run("%%ddp\nnet = nn.parallel.DistributedDataParallel(model)")
    for turn in itertools.count():
        added = nb.run(STEP) - nb.value("took")
        times = added, nb.run("%%ddp\nmodel.training;"), nb.run("floor()") - nb.run("pass")
        if turn >= 2:
            yield times


def report(name: str, turns: Iterable[tuple[float, float, float]], is_judged: bool = False) -> list[float]:
    print(name)
    added, reading, floors = zip(*turns, strict=True)
    show("torch.save and load of both state dicts", floors)
    for what, samples, target in (("added to one step", added, 1), ("a cell that reads the model", reading, 0.25)):
        show(what, samples)
        if is_judged:
            judge(f"{what} / floor", ratio(samples, floors), at_most=target)
    return list(added)


def mapping(nb: Kernel) -> None:
    print("nbddp.map with an unchanged 100 MB model in reach")
    nb.run(
        "import nbddp; big = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))\ndef job(k): return len(big)"
    )
    turns = [(nb.run("nbddp.map(job, range(102));") - nb.run("nbddp.map(job, range(2));")) / 50 for _ in range(4)]
    judge("ms of a rank for each item", 1000 * statistics.median(turns[1:]), at_most=20)


if __name__ == "__main__":
    with kernel(*START) as nb:
        mapping(nb)
        with kernel(*START) as other:
            both = zip(turns_with(nb, LAYERS.format(250)), turns_with(other, LAYERS.format(2500)), strict=True)
            small, large = zip(*itertools.islice(both, 11), strict=True)
        added = report("250 layers with Adam", small, is_judged=True), report("2,500 layers", large)
        judge("ten times the tensors", ratio(added[1], added[0]), at_most=12)
        report("ResNet-50 with Adam", itertools.islice(turns_with(nb, RESNET), 5))
        report("GPT-2 with LoRA", itertools.islice(turns_with(nb, GPT2), 5))
