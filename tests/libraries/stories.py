"""A recipe is set up in a plain cell, trained in a %%ddp cell twice, and used in a plain cell; or is run by torchrun."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "KERAS_BACKEND": "torch",
    "USE_HUB_KERNELS": "NO",
    "WANDB_MODE": "disabled",
}
PRELUDE = """
import copy, os, random, nbddp, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
def numbers(*tensors):
    return [number for tensor in tensors for number in torch.as_tensor(tensor).detach().flatten()[:16].tolist()]
torch.manual_seed(0); np.random.seed(0); random.seed(0)
"""
SCRIPT = """
import json, os, sys, types, torch, torch.distributed as dist
rank, gpus = int(os.environ["RANK"]), torch.cuda.is_available()
device = torch.device("cuda", rank) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
else:
    os.environ["ACCELERATE_USE_CPU"] = "true"
dist.init_process_group("nccl" if gpus else "gloo")
results = {}
for name, (cells, result) in json.load(open("recipes.json")).items():
    names = {"__name__": "__main__", "rank": rank, "world_size": 2, "device": device}
    for cell in cells:
        exec(cell, names)
    results[name] = eval(result, names)
if rank == 0:
    json.dump(results, open("results.json", "w"))
dist.barrier()
os._exit(0)
"""


@dataclass(frozen=True)
class Recipe:
    setup: str
    train: str
    #: An expression for a list of numbers.
    result: str
    gpus: bool = False


class Story:
    """A notebook in which no cell may give a notice."""

    def __init__(self, notebook):
        self.notebook = notebook

    def run(self, code, **options):
        cell = self.notebook.run(code, timeout=900, **options)
        assert cell.notices == "", cell.notices
        return cell

    def ddp(self, code):
        return self.run("%%ddp\n" + textwrap.dedent(code).strip())

    def value(self, expression):
        return self._shown(self.run(self._showing(expression)))[0]

    def on_ranks(self, expression):
        return self._shown(self.run(f"%%ddp --show all\n{self._showing(expression)}"))

    def follow(self, recipe):
        """The result after the training cell's first run, and after its second."""
        self.run(recipe.setup)
        self.ddp(recipe.train)
        first = self.value(recipe.result)
        self.ddp(recipe.train)
        return first, self.value(recipe.result)

    @staticmethod
    def _showing(expression):
        return f"print('«%s»' % __import__('json').dumps(({expression})))"

    @staticmethod
    def _shown(cell):
        lines = sorted(line for line in cell.said.splitlines() if "«" in line)  # by rank
        return [json.loads(line[line.index("«") + 1 : line.index("»")]) for line in lines]


def under_torchrun(imports, recipes, folder, env, prefix):
    programs = {
        name: ([textwrap.dedent(cell) for cell in (imports, PRELUDE, r.setup, r.train, r.result, r.train)], r.result)
        for name, r in recipes.items()
    }
    (folder / "recipes.json").write_text(json.dumps(programs))
    (folder / "script.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*prefix, *torchrun, "--nproc-per-node=2", "script.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((folder / "results.json").read_text())
