"""How many of `--profile`'s verdicts are right, on 2 CPU ranks, over loops with a planted cause and healthy ones."""

from __future__ import annotations

from harness import IMPORTS, kernel

LOOP = """
import nbddp
from IPython.utils.capture import capture_output
class Data(torch.utils.data.Dataset):
    def __len__(self): return 2 * self.rows * 16
    def __getitem__(self, i): time.sleep(self.load) if self.load else None; return torch.ones(self.width)
def train(prepared, width=256, rows=256, repeats=12, load=0, late=(0, 0), turns=0, workers=0):
    data, layer = Data(), nn.Linear(width, width); data.rows, data.width, data.load = rows, width, load
    model = nn.Sequential(*[layer, nn.Tanh()] * repeats)
    loader = torch.utils.data.DataLoader(data, 2 * rows, num_workers=workers)
    net, batches = nbddp.prepare(model, loader) if prepared else (nn.parallel.DistributedDataParallel(model), loader)
    opt = torch.optim.SGD(net.parameters(), 1e-3)
    for step, x in enumerate(batches):
        loss = net(x).mean()
        time.sleep(late[rank] + turns * ((step + rank) % 2))
        opt.zero_grad(); loss.backward(); opt.step()
def verdict(arguments):
    with capture_output() as shown:
        get_ipython().run_cell_magic("ddp", "--profile --quiet", f"train({arguments})")
    return shown.stdout.partition("Verdict: ")[2].partition("\\n")[0]
"""
CASES = {
    "": "nothing is wrong",
    "width=512, rows=128": "nothing is wrong",
    "rows=8, load=0.005": "the loader is too slow",
    "rows=8, load=0.005, workers=2": "the loader is too slow",
    "late=(0.06, 0)": "rank 0 is late",
    "late=(0, 0.06)": "rank 1 is late",
    "turns=0.06": "the ranks take turns",
    "width=2048, rows=1, repeats=1": "the step is too small",
    "late=(0.15, 0.15)": "most of the step is outside",
}

if __name__ == "__main__":
    print("Verdicts of --profile")
    right = 0
    with kernel("%load_ext nbddp", IMPORTS, LOOP, "%ddp start --devices cpu -n 2") as nb:
        for arguments in (f"{prepared}, {case}" for prepared in (True, False) for case in CASES):
            nb.run(f"found = verdict({arguments!r})")
            if (found := nb.value("found")).startswith(CASES[arguments.partition(", ")[2]]):
                right += 1
            else:
                print(f"  wrong for train({arguments}): {found}")
    print(f"  {right} of {2 * len(CASES)} right")
