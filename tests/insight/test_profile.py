"""`--profile`. The causes are sleeps, far longer than all else in a step."""

import gzip
import json
import re

import pytest

from nbddp._kernel.views.profile.verdict import verdict
from nbddp._protocol.messages import Profiled

LOOP = """
class Data(torch.utils.data.Dataset):
    def __len__(self): return self.length
    def __getitem__(self, i): time.sleep(self.delay); return torch.ones(8)
class Net(nn.Linear):
    def forward(self, x): time.sleep(self.delay); return super().forward(x)
def train(load=0.0, late=0.0, work=0.0, steps=10):
    data, model = Data(), Net(8, 1); data.delay, data.length, model.delay = load, 2 * steps, work
    net, batches = nbddp.prepare(model, DataLoader(data, 2))
    opt = torch.optim.SGD(net.parameters(), 0.01)
    for x in batches:
        loss = net(x).sum()
        if nbddp.rank() == 1: time.sleep(late)
        opt.zero_grad(); loss.backward(); opt.step()
"""


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ("load=0.2", "the loader is too slow"),
        ("late=0.2", r"rank 1 is late, at In\[\d+\]:12 `if nbddp.rank"),
        ("work=0.4", "nothing is wrong"),
        ("steps=1", "none, since"),
    ],
)
def test_the_planted_cause_is_named(nb, cause, expected):
    nb.run(LOOP)
    cell = nb.run(f"%%ddp --profile\ntrain({cause})")
    assert re.search(f"Verdict: {expected}", cell.text), cell.text
    assert "[rank" not in cell.said and cell.notices == ""


def test_a_long_run_has_a_short_trace_of_both_ranks_on_one_clock(nb):
    nb.run(LOOP)
    text = nb.run("%%ddp --profile\ntrain(steps=300)").text
    events = json.loads(gzip.decompress((nb.cwd / re.search(r"\S+\.json\.gz", text)[0]).read_bytes()))["traceEvents"]
    names = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    assert "of 30 measured" in text and names.keys() == {
        f"rank {r} {kind}" for r in (0, 1) for kind in ("CPU", "phases")
    }

    def spans(process, name):
        return [
            (e["ts"], e["ts"] + e["dur"]) for e in events if e["pid"] == names[process] and e["name"].startswith(name)
        ]

    for rank in (0, 1):
        phases, traced = spans(f"rank {rank} phases", "optimizer"), spans(f"rank {rank} CPU", "aten::addmm")
        assert len(phases) == 35 and len(traced) == 3
        assert spans(f"rank {1 - rank} phases", "backward")[0][0] < traced[0][0] < phases[1][0]


def measured(together, **phases):
    steps = [{"forward": 0.01, "backward": 0.02, "together": wait, **phases} for wait in together]
    return Profiled(0, steps, steps, stalls=[("train.py", 7, "loss.item()", 0.01)])


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([measured([0.03] * 4)] * 2, "too small for its gradients.* 50% .* 2.0 times"),
        ([measured([0.04, 0] * 4), measured([0, 0.04] * 4)], "take turns"),
        ([measured([0] * 9 + [5]), measured([0] * 10)], "nothing is wrong"),
    ],
)
def test_verdicts_on_given_times(ranks, expected):
    assert re.search(expected, verdict(dict(enumerate(ranks))))


def test_a_host_that_waits_for_the_gpu_is_named_only_if_the_gpu_then_idles():
    for rest, expected in ((0.02, "host synchronises .* train.py:7 `loss.item"), (0.001, "nothing is wrong")):
        report = measured([0] * 4, rest=rest)
        report.on_host = [{"stalled": 0.025, "rest": rest}] * 4
        assert re.search(expected, verdict({0: report}))
