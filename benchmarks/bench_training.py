"""Training speed on 2 ranks with everything on (widget, `log`, guards, hang watch), in turns with torchrun."""

from __future__ import annotations

import statistics
import subprocess
import sys
from pathlib import Path

from harness import IMPORTS, Kernel, judge, kernel, show

HERE = Path(__file__).parent
ROUNDS, SECONDS = 15, 2
WATCHED = """%%ddp
import psutil, threading
ours = {{thread.native_id for thread in threading.enumerate() if thread.name.startswith("nbddp")}}
spent = lambda: sum(int(open(f"/proc/self/task/{{id}}/schedstat").read().split()[0]) for id in ours) / 1e9
before, start = spent(), time.perf_counter()
steps_a_second("MLP", {steps}, log=nbddp.log)
seconds, watching = time.perf_counter() - start, nbddp.mean(spent() - before)
loss, start = torch.ones(()), time.perf_counter()
for _ in range(1000): nbddp.log(loss=loss)
logging = nbddp.mean(time.perf_counter() - start) / 1000 * {steps}
"""


def compare(nb: Kernel, torchrun: subprocess.Popen[str], name: str) -> int:
    def under_torchrun(steps: int) -> float:
        print(name, steps, file=torchrun.stdin, flush=True)
        return float(torchrun.stdout.readline())

    def in_a_cell(steps: int) -> float:
        nb.run(f"%%ddp\nrate = steps_a_second({name!r}, {steps}, log=nbddp.log)")
        return nb.value("rate")

    print(f"Steps a second: {name}")
    steps = int(under_torchrun(20) * SECONDS)
    rates: dict[object, list[float]] = {under_torchrun: [], in_a_cell: []}
    for turn in range(ROUNDS):
        for run in list(rates)[:: 1 if turn % 2 else -1]:
            rates[run].append(run(steps))
    for how in ("one process", "DataParallel")[: 2 if nb.value("torch.cuda.device_count()") > 1 else 1]:
        show(how, [nb.value(f"steps_a_second({name!r}, {steps // 2}, {how!r})") for _ in range(3)], "")
    show("torchrun", rates[under_torchrun], "")
    show("%%ddp", rates[in_a_cell], "")
    paired = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    show("%%ddp / torchrun, turn by turn", paired, "")
    judge("%%ddp / torchrun", statistics.median(paired), at_least=0.98)
    return steps


def overheads(nb: Kernel, steps: int) -> None:
    """Differences of 1% drown in the noise of timings, so this counts the CPU time that each part takes instead."""
    print("CPU time beside 30 s of training, in % of the ranks' time")
    outside = [nb.process, nb.descendants()[0]]
    before = [sum(process.cpu_times()[:2]) for process in outside]
    nb.run(WATCHED.format(steps=steps))
    times = [at for at, _ in nb.messages]
    spent = [sum(process.cpu_times()[:2]) - then for process, then in zip(outside, before, strict=True)]
    seconds, watching, logging = nb.value("seconds, watching, logging")
    judge("watching for hangs, on the ranks", 100 * watching / seconds, at_most=1)
    judge("the widget (kernel and supervisor) and log", 100 * (sum(spent) / 2 + logging) / seconds, at_most=1)
    judge("messages a second", len(times) / (times[-1] - times[0]), at_most=20)


def main() -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    setup = f"import sys; sys.path.append({str(HERE)!r}); from workloads import steps_a_second"
    with (
        subprocess.Popen([*command, "--nproc-per-node=2", HERE / "workloads.py"], **pipes) as torchrun,
        kernel("%load_ext nbddp", IMPORTS, setup, "%ddp start -n 2") as nb,
    ):
        steps = [compare(nb, torchrun, name) for name in ("MLP", "CNN", "transformer")]
        overheads(nb, int(steps[0] * 30 / SECONDS))


if __name__ == "__main__":
    main()
