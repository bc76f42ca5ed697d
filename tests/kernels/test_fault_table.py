"""Every kind of fault, at every moment of a cell, on the first and the last rank; and a soak of random ones."""

import itertools
import os
import random
import signal
import tempfile

import psutil
import pytest
from kernel import wait_until

SETUP = """
import ctypes, signal
def fault(moment):
    if moment != plan["moment"] or os.environ.get("RANK") != str(plan["rank"]) or os.path.exists(plan["once"]): return
    open(plan["once"], "w").close()
    if plan["kind"] == "error": raise ValueError("planned")
    if plan["kind"] == "segfault": ctypes.string_at(0)
    if plan["kind"] == "kill": os.kill(os.getpid(), signal.SIGKILL)
    if plan["kind"] == "exit": os._exit(7)
    print("press " + "stop", flush=True); time.sleep(600)
class Parcel:
    def __getstate__(self):
        if "returning" in vars(self): fault("returning")
        return {"a": 1}
    def __setstate__(self, state): fault("sending")
model = nn.Linear(2, 1); opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
"""
CELL = """%%ddp
parcel; net = DDP(model)
for step in range(4):
    if step == 1: fault("running")
    loss = net(torch.full((2,), rank + 1.0)).square().sum()
    if step == 2: loss.register_hook(lambda _: fault("collective"))
    opt.zero_grad(); loss.backward(); opt.step()
result = Parcel(); result.returning = True
"""
KINDS = {"error": "planned", "segfault": "SIGSEGV", "kill": "SIGKILL", "exit": "code 7", "stop": "stopped"}
MOMENTS = ("sending", "running", "collective", "returning", "idle")


def suffer(nb, kind, moment, rank, size, token):
    nb.run(f"%%ddp -n {size}\nearlier = torch.full((70_000,), {token} + rank); pid = os.getpid()")
    nb.run(f"parcel = Parcel(); plan = dict(kind={kind!r}, moment={moment!r}, rank={rank}, once='once-{token}')")
    if moment == "idle":
        pid = nb.value(f"nbddp.per_rank('pid')[{rank}]")
        os.kill(
            pid, {"segfault": signal.SIGSEGV, "kill": signal.SIGKILL, "exit": signal.SIGTERM}.get(kind, signal.SIGINT)
        )
        wait_until(lambda: kind in ("error", "stop") or not psutil.pid_exists(pid))
    cell = nb.attempt(CELL, interrupt_on="press stop", timeout=60)
    if moment == "idle" or (moment, kind) == ("returning", "error"):
        assert cell.status == "ok", cell.text
    else:
        assert cell.status == "error" and KINDS[kind] in cell.said, cell.text
        assert kind == "stop" or nb.value("__import__('sys').last_value.ranks") == [rank], cell.text
    look = "dist.barrier(), int(earlier[-1]), model.weight.tolist(), [s['momentum_buffer'].tolist() for s in opt.state.values()]"
    found = nb.on_ranks(look)
    assert [own[1] for own in found] == [token + other for other in range(size)]
    assert all(own[2:] == found[0][2:] for own in found) and nb.value("model.weight.tolist()") == found[0][2]
    assert len(nb.processes()) == size + 2


@pytest.mark.parametrize("moment", MOMENTS)
def test_fault_table(nb, moment):
    nb.run(SETUP)
    for token, (kind, rank) in enumerate(itertools.product(KINDS, (0, 1))):
        suffer(nb, kind, moment, rank, 2, token)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_soak(open_notebook, tmp_path):
    """NBDDP_SOAK=500 makes it the long one."""
    scratch = tempfile.mkdtemp(dir=tmp_path)
    nb, draw = open_notebook(env={"TMPDIR": scratch}), random.Random(4)
    nb.run(SETUP)

    def resources():
        suffer(nb, "error", "running", 0, 2, draw.randrange(10**6, 10**7))
        files = [name for name in os.listdir(scratch) if name.startswith("nbddp")]
        oldest = sorted(nb.processes(), key=psutil.Process.create_time)[:2]  # the supervisor and the fork server
        return [process.num_fds() for process in (psutil.Process(nb.pid), *oldest)], files

    descriptors, files = resources()
    for token in range(int(os.environ.get("NBDDP_SOAK", "30"))):
        size = draw.choice([2, 2, 3, 4, 8])
        suffer(nb, draw.choice(list(KINDS)), draw.choice(MOMENTS), draw.randrange(size), size, token)
    after = resources()
    logs = 6  # the supervisor keeps one open for each rank that there has been
    assert after[1] == files
    assert all(now <= before + logs for now, before in zip(after[0], descriptors, strict=True)), (descriptors, after[0])
