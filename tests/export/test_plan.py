"""Which cells run where: cells in, places out. No process is started."""

import textwrap

import pytest

from nbddp._export.translate import writer
from nbddp._export.translate.notebook import Cell
from nbddp._export.translate.plan import plan


def planned(*sources):
    return plan([Cell(n, True, textwrap.dedent(source).strip("\n")) for n, source in enumerate(sources, 1)])


SETUP = "import os, sys, torch\nmodel, data, lr = torch.nn.Linear(1, 1), [1], 0.1"
TRAIN = "%%ddp\ntrain(model, data, lr)"


@pytest.mark.parametrize(
    "source",
    [
        "lr = 0.2",
        "lr *= 2",
        "if data: lr = 3",
        "del lr",
        "def train(*args): pass",
        "from helpers import train",
        "from helpers import *",
        "from helpers import train\nfrom helpers import train",
        "def train(): pass\nclass Other:\n    def train(self): pass",
        "import my_plugin",
        "data.append(2)",
        "data[0] = 5",
        "model.load_state_dict(torch.load('start.pt'))",
        "model.weight.data.zero_()",
        "torch.nn.init.zeros_(model.weight)",
        "for p in model.parameters(): p.requires_grad = False",
        "same = data\nsame.append(2)",
        "import random\nrandom.shuffle(data)",
        "def grow(): data.append(2)\ngrow()",
        "def grow(items): items.append(2)\ngrow(data)",
        "def halve():\n    global lr\n    lr /= 2\nhalve()",
        "class Tuner:\n    def tune(self): data.clear()\ntuner = Tuner()\ntuner.tune()",
        "os.chdir('runs')",
        "%cd runs",
        "%env CUBLAS_WORKSPACE_CONFIG=:4096:8",
        "%run helpers.py",
        "os.environ['MODE'] = 'fast'",
        "os.environ.setdefault('MODE', 'fast')",
        "sys.path.append('..')",
        "torch.set_default_dtype(torch.float64)",
        "torch.backends.cudnn.benchmark = True",
        "def configure(): torch.use_deterministic_algorithms(True)\nconfigure()",
        "from transformers import set_seed\nset_seed(0)",
        "globals()['lr'] = 3",
        "%time lr = 4",
        "%%time\nlr = 4",
    ],
)
def test_a_cell_that_training_depends_on_runs_on_every_rank(source):
    assert planned(SETUP, source, TRAIN)[1].place == "shared"


@pytest.mark.parametrize(
    "source",
    [
        "print(model, len(data))",
        "model.eval()\nscore = model(torch.ones(1))\nscore[0] = 1",
        "import torch\ntorch.save(model.state_dict(), 'untrained.pt')",
        "import matplotlib.pyplot as plt\nplt.rcParams['font.size'] = 9\nplt.plot(data)\nplt.savefig('data.png')",
        "results = []\nresults.append(lr)",
        "open('log.txt', 'a').write('started')",
        "def reset(): data.clear()",
        "torch.manual_seed(0)",
    ],
)
def test_any_other_cell_runs_on_rank_0(source):
    assert planned(SETUP, source, TRAIN)[1].place == "rank_0"


@pytest.mark.parametrize(
    "source",
    [
        "import urllib.request\nurllib.request.urlretrieve(url, 'x')",
        "from torchvision.datasets import MNIST\nMNIST('.', download=True)",
        "!tar xf data.tar",
        "torch.save(data, 'cache/data.pt')",
        "def keep(path): torch.save(data, path)\nkeep('data.pt')",
        "%%writefile helpers.py\nSIZE = 3",
    ],
)
def test_a_cell_that_makes_files_for_training_runs_on_each_node(source):
    assert planned(SETUP, source, "%%ddp\nimport helpers\ntorch.load('cache/data.pt')")[1].place == "node"


@pytest.mark.parametrize(
    "definition, use",
    [
        ("def f(): return scale", "f()"),
        ("def g(): return scale\ndef f(): return g()", "f()"),
        ("class Net:\n    def forward(self): return scale\nnet = Net()", "net.forward()"),
        ("steps = {'a': lambda: scale}", "steps['a']()"),
        ("hooks = []\ndef f(): return scale\nhooks.append(f)", "hooks[0]()"),
        ("def make():\n    return lambda: scale\nf = make()", "f()"),
        ("name = 'scale'", "globals()[name]"),
    ],
)
def test_a_global_that_code_looks_up_later_is_followed(definition, use):
    assert planned(definition, "scale = 2", f"%%ddp\n{use}")[1].place == "shared"


def test_changing_what_a_needed_object_holds_is_followed():
    steps = planned("rows = []", "loader = Loader(rows)", "rows.append(1)", "%%ddp\nlist(loader)")
    assert [step.place for step in steps] == ["shared", "shared", "shared", "ddp"]


def test_importing_a_submodule_is_not_taken_for_a_repeated_import():
    steps = planned("import torch", "import torch\nimport torch.testing", "%%ddp\ntorch.testing")
    assert steps[1].place == "shared"


def test_a_value_that_is_replaced_before_training_is_not_needed():
    steps = planned("x = 1", "x = 2", "%%ddp\nprint(x)", "x = 3")
    assert [step.place for step in steps] == ["rank_0", "shared", "ddp", "rank_0"]


def test_an_alias_that_only_rank_0_has_is_watched_through_its_origin():
    steps = planned(SETUP, "layer = model.head", "%%ddp\npass", "prune(layer)", TRAIN)
    assert steps[3].place == "rank_0" and "model" in steps[3].uses


@pytest.mark.parametrize(
    "source, said",
    [
        ("lr = 1\nos.mkdir('runs')", "`os.mkdir('runs')` is repeated"),
        ("lr = 1\nopen('log', 'a')", "is repeated"),
        ("model = model.to('cuda:0')", "on one GPU"),
        ("import helpers\nhelpers.go_faster()", "`helpers.go_faster()` does not run on every rank"),
        ("lr = float(input())", "keyboard"),
        ("get_ipython().kernel", "only in IPython"),
        ("print(Out[1])", "only in IPython"),
        ("nbddp.per_rank(name)", "per_rank"),
        ("%%ddp -n 4\npass", None),
    ],
)
def test_what_may_differ_from_the_notebook_is_said_with_its_cell(source, said):
    steps = planned(SETUP, source, TRAIN.replace("%%ddp", "%%ddp -n 2"))
    if said is None:
        assert "`-n 2`, and cell 2 has `-n 4`" in steps[2].code.cell.notes[0]
    else:
        assert said in " ".join(steps[1].code.cell.notes)
    assert not steps[0].code.cell.notes


@pytest.mark.parametrize(
    "source, sets, text",
    [
        ("n = 0; m.n = d['a b'] = d[n + 1] = 0", {"n", "m.n", "d['a\\x20b']", "d[:]"}, None),
        ("m.reset(); d['a'].clear(); print(m)", {"d['a'].clear()"}, None),
        ("for k in d: d[k] = 0", set(), 'for k in d: d[k] = 0; script.wrote("d[k]")'),
        ("if m: n = 0  # why", set(), 'if m: n = 0; script.wrote("n")  # why'),
        ("m.n = 0\nm = d", {"m"}, 'm.n = 0; script.wrote("m.n")\nm = d'),
        ("for n in d: pass", set(), 'for n in d: script.wrote("n"); pass'),
        ("for n in d:\n  if m: pass", set(), 'for n in d:\n  script.wrote("n")\n  if m: pass'),
    ],
)
def test_a_write_is_named_where_it_is_sure_to_have_run(source, sets, text):
    steps = planned("%%ddp\nn = m = d = rank", source, "%%ddp\nn, m, d")
    assert steps[1].sets == sets
    assert f"\n{text or source}\n" in writer.script([step.code.cell for step in steps], steps, "a.ipynb", "a.py")
