"""Start-up and warm cells on 2 CPU ranks, beside torchrun, Fabric, Accelerate and ipyparallel."""

from __future__ import annotations

import itertools
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from harness import IMPORTS, Kernel, judge, kernel, ratio, show

STEP = """
def step(wrap=nn.parallel.DistributedDataParallel):
    net = wrap(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net(torch.ones(4, 8)).sum().backward()
    optimizer.step()
"""
RESTART = "%ddp restart\nget_ipython().run_cell_magic('ddp', '', 'step()')"
#: Each part of a restart, and the words of the debug log's last line about it.
PHASES = {
    "ending the old ranks": "heard Exited",
    "forking the new ones": "heard Ready",
    "forming their group": "heard Joined",
    "the cell": "is collected",
}
ALL_REDUCE = "t = torch.ones(1); dist.all_reduce(t)"
FABRIC = """
import torch._dynamo
from lightning.fabric import Fabric
def launch():
    Fabric(accelerator="cpu", devices=2, strategy="ddp_notebook").launch(lambda fabric: step(fabric.setup_module))
"""
ACCELERATE = """
import torch._dynamo
from accelerate import Accelerator, notebook_launcher
os.environ["ACCELERATE_USE_CPU"] = "true"
def work():
    accelerator = Accelerator()
    assert accelerator.num_processes == 2
    step(accelerator.prepare)
def launch():
    notebook_launcher(work, num_processes=2)
"""
ENGINES = """
import ipyparallel
client = ipyparallel.Cluster(n=2, log_level=40).start_and_connect_sync(activate=True)
client[:].scatter("rank", [0, 1], flatten=True); client[:]["store"] = os.path.abspath("store")
"""


def warm_cell() -> None:
    print("A warm cell with one all-reduce")
    with kernel("%load_ext nbddp", IMPORTS, "%ddp start --devices cpu", ENGINES) as nb:
        nb.run(f"%%px\n{IMPORTS}\ndist.init_process_group('gloo', 'file://' + store, rank=rank, world_size=2)")
        cells = {"plain cell, no all-reduce": "u = torch.ones(1)", "%%px": f"%%px\n{ALL_REDUCE}"}
        cells["%%ddp, no all-reduce"] = "%%ddp\nu = torch.ones(1)"
        cells["%%ddp"] = f"%%ddp\n{ALL_REDUCE};"
        times: dict[str, list[float]] = {name: [] for name in cells}
        for _ in range(10):
            for name, cell in cells.items():
                times[name] += [nb.run(cell) for _ in range(21)][1:]
        nb.run("client.cluster.stop_cluster_sync()")
    for name, samples in times.items():
        show(name, samples)
    judge("%%ddp / %%px", ratio(times["%%ddp"], times["%%px"]), at_most=0.5)


def fresh_ranks() -> None:
    print("Fresh ranks and one DDP step")
    with (
        kernel("%load_ext nbddp", IMPORTS, STEP, "%ddp start --devices cpu") as ours,
        kernel(IMPORTS, STEP, FABRIC) as fabric,
        kernel(IMPORTS, STEP, ACCELERATE) as accelerate,
    ):
        turns = [(ours.run(RESTART), fabric.run("launch()"), accelerate.run("launch()")) for _ in range(12)][1:]
        ours.run("%config DDPMagics.log_file = 'debug.log'")
        phases = [phases_of_restart(ours) for _ in range(7)]
    columns = list(zip(*turns, strict=True))
    for name, samples in zip(
        ("%ddp restart, then %%ddp", "Fabric, ddp_notebook", "notebook_launcher"), columns, strict=True
    ):
        show(name, samples)
    judge("nbddp / Fabric", ratio(columns[0], columns[1]), at_most=1)
    for name, samples in zip(PHASES, zip(*phases, strict=True), strict=True):
        show(f"by nbddp's debug log: {name}", samples)


def phases_of_restart(nb: Kernel) -> list[float]:
    nb.run(RESTART)
    lines = Path(nb.folder, "debug.log").read_text().splitlines()[::-1]
    found = (next(line for line in lines if words in line) for words in ("Leave to ranks", *PHASES.values()))
    times = [datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f") for line in found]
    return [(end - start).total_seconds() for start, end in itertools.pairwise(times)]


def first_cell() -> None:
    print("The first cell: import torch, and one DDP step")
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "step.py")
        script.write_text(f"{IMPORTS}\n{STEP}\ndist.init_process_group('gloo')\nstep()\ndist.destroy_process_group()")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        for _ in range(5):
            with kernel() as nb:
                ours.append(nb.run("%load_ext nbddp") + nb.run(f"%%ddp --devices cpu\n{IMPORTS}\n{STEP}\nstep()"))
            start = time.perf_counter()
            subprocess.run([*torchrun, "--nproc-per-node=2", script], check=True, capture_output=True)
            theirs.append(time.perf_counter() - start)
    show("%load_ext nbddp, then %%ddp", ours, "s")
    show("torchrun", theirs, "s")
    judge("nbddp / torchrun", ratio(ours, theirs), at_most=0.7)


def idle_pool_and_errors() -> None:
    print("An idle pool, and an error on one rank while the other waits in a collective")
    with kernel("%load_ext nbddp", IMPORTS, STEP, "%%ddp --devices cpu\nstep(); pid = os.getpid()") as nb:
        nb.run("import nbddp")
        pids, processes = nb.value("nbddp.per_rank('pid')"), nb.descendants()
        time.sleep(1)
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(10)
        judge("% of a core, all processes", 10 * (sum(sum(p.cpu_times()[:2]) for p in processes) - before), at_most=1)
        judge(
            "private MB per rank", max(p.memory_full_info().uss for p in processes if p.pid in pids) / 1e6, at_most=100
        )
        delays = []
        for _ in range(7):
            nb.run("%%ddp\nif rank:\n    open('raised', 'w').close(); raise ValueError\ndist.barrier()", may_fail=True)
            shown = next(at for at, kind in nb.messages if kind == "error")
            delays.append(shown - Path(nb.folder, "raised").stat().st_mtime)
        judge("seconds from the error to its traceback, worst of 7", max(delays), at_most=1)


if __name__ == "__main__":
    warm_cell()
    fresh_ranks()
    first_cell()
    idle_pool_and_errors()
