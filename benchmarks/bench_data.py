"""What data costs in time and memory, each beside the least that the same bytes could cost."""

from __future__ import annotations

import itertools
import statistics

import psutil
from harness import IMPORTS, Kernel, judge, kernel, ratio, show

FLOORS = """
import gc, pickle, nbddp
def timed(work):
    start = time.perf_counter(); work(); return time.perf_counter() - start
def hashed(*tensors):
    for tensor in tensors: xxhash.xxh3_128_digest(tensor.detach().numpy())
def written(tensor):
    with open(os.memfd_create("floor"), "wb") as file:
        return timed(lambda: (file.write(tensor.numpy()), hashed(tensor)))
def saved(model, path="/dev/shm/nbddp-benchmark-%d" % os.getpid()):
    try: return timed(lambda: (torch.save(model.state_dict(), path), torch.load(path)))
    finally: os.remove(path)
def sized(megabytes): return nn.Sequential(*(nn.Linear(1000, 1250) for _ in range(megabytes // 5)))
"""
GIB = "torch.rand(1 << 28)"


def beside(name: str, ours: list[float], floor_name: str, floor: list[float], at_most: float) -> None:
    show(name, ours)
    show(floor_name, floor)
    judge("ratio", ratio(ours, floor), at_most=at_most)


def sending(nb: Kernel) -> None:
    print("Sending 1 GiB")
    ours, floor = [], []
    for _ in range(5):
        nb.run(f"data = {GIB}")
        floor.append(nb.value("written(data)"))
        ours.append(nb.run("%%ddp\ndata;"))
        nb.run("del data")
    beside("the first cell that reads it", ours, "one write to a memfd, and one hash", floor, 1.3)
    print("A warm cell that reads an unchanged 1 GiB and a 100 MB model")
    nb.run(f"data, model = {GIB}, sized(100)")
    nb.run("%%ddp\ndata.sum()\nfor p in model.parameters(): p.data += 1")
    turns = [
        (nb.run("%%ddp\ndata, model;"), nb.value("timed(lambda: hashed(data, *model.parameters()))")) for _ in range(9)
    ]
    beside("the cell", [turn[0] for turn in turns], "one xxh3 pass", [turn[1] for turn in turns], 1.5)
    show("a cell that does not reach them", [nb.run("%%ddp\npass") for _ in range(30)])
    nb.run("del data, model")


def returning(nb: Kernel) -> None:
    print("Bringing back a trained 500 MB model")
    nb.run("model = sized(500)")
    cell = "%%ddp\nfor p in model.parameters(): p.data += 1\ndist.barrier(); ended = time.time()"
    ours, floor = [], []
    for _ in range(6):
        nb.run(cell)
        ours.append(nb.messages[-1][0] - nb.value("ended"))
        floor.append(nb.value("saved(model)"))
    beside("from the cell's last line to its end", ours[1:], "torch.save and torch.load on tmpfs", floor[1:], 1)
    nb.run("del model")


def records(nb: Kernel) -> None:
    each = []
    for count, rounds in ((10**6, 3), (10**7, 1)):
        print(f"A list of {count:,} small records")
        ours, floor = [], []
        for _ in range(rounds):
            nb.run(f"rows = [{{'id': n, 'text': str(n), 'score': n / 2}} for n in range({count})]")
            floor.append(nb.value("timed(lambda: pickle.loads(pickle.dumps(rows)))"))
            ours.append(nb.run("%%ddp\nrows;"))
            nb.run("del rows")
            nb.run("%%ddp\npass")
        beside("the first cell that reads it", ours, "pickle.dumps and loads", floor, 3)
        each.append(statistics.median(ours) / count)
    print(f"  per record, ten million cost {each[1] / each[0]:.2f} times what one million do")


def in_use(nb: Kernel) -> float:
    """GiB of private memory in our processes, and of shared memory on the machine."""
    nb.run("gc.collect()")
    nb.run("%%ddp\npass")
    files = (open(f"/proc/{p.pid}/smaps_rollup").read() for p in (nb.process, *nb.descendants()))  # noqa: SIM115
    private = sum(int(text.split("Pss_Anon:")[1].split()[0]) for text in files) * 1024
    return (private + psutil.virtual_memory().shared) / 2**30


def memory(nb: Kernel) -> None:
    print("GiB above the notebook's own copy of 1 GiB, with every rank reading all of it")
    for size in (8, 2):
        nb.run(f"%%ddp -n {size}\ntorch.ones(9).sum();")
        for name, share, limit in (("as it is", "", 1.1), ("after share", "data = nbddp.share(data)", 0.1)):
            nb.run(f"data = {GIB}")
            before = in_use(nb)
            nb.run(share)
            nb.run("%%ddp\ndata.sum();")
            judge(f"{size} ranks, {name}", in_use(nb) - before, at_most=limit)
            nb.run("del data")


def leaks(nb: Kernel) -> None:
    print("1,000 cells that each replace an 8 MiB tensor")
    marks = []
    for count in (100, 500, 500):
        for turn in range(count):
            nb.run("big = torch.rand(1 << 21)" if turn % 4 == 0 else "%%ddp\nbig = big + rank + 1")
        marks.append((in_use(nb) * 1024, sum(process.num_fds() for process in (nb.process, *nb.descendants()))))
    for half, (before, after) in zip(("first", "second"), itertools.pairwise(marks), strict=True):
        print(f"  growth in the {half} 500: {after[0] - before[0]:.1f} MiB and {after[1] - before[1]} descriptors")


if __name__ == "__main__":
    with kernel("%load_ext nbddp", IMPORTS, FLOORS, "%ddp start --devices cpu") as notebook:
        for part in (sending, returning, memory, leaks, records):
            part(notebook)
