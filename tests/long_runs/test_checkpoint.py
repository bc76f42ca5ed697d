"""A run that is cut off and taken up again ends where one that was never cut off does."""

import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

JOB = """
import random, contextlib
class Data(torch.utils.data.Dataset):
    x = torch.linspace(-1, 1, 44 * 4).double().view(44, 4).sin()
    def __len__(self): return 44
    def __getitem__(self, i): loaded.append(i); return self.x[i], self.x[i].sum(0, keepdim=True)
loaded = []
def train(folder, cut=None, drop=0.0, every=1, workers=0, shard=False, width=8, steps=1, stop=False):
    torch.manual_seed(0); random.seed(0); loaded.clear()
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(drop), nn.Linear(width, 1)).double()
    batches = nbddp.prepare(DataLoader(Data(), 12 if shard else 8, shuffle=True, num_workers=workers, drop_last=shard))
    if shard:
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh
        net = fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    else:
        net = nbddp.prepare(model)
    opt = torch.optim.Adam(net.parameters(), 0.01); sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
    notes = {"draws": [], "best": np.float32(1)}
    objects = {"model": net, "opt": opt, "sched": sched, "batches": batches, "notes": notes}
    run = nbddp.checkpoint(folder, objects, steps=steps)
    for epoch in run.epochs(3):
        for x, y in batches:
            if run.step == cut:
                if not stop: raise ValueError("cut off")
                print("press", "now")
                while not nbddp._host.current.stop_is_due: time.sleep(0.01)
            last = (run.step + 1) % every == 0
            with contextlib.nullcontext() if last else net.no_sync():
                (net(x) - y).square().mean().backward()
            if last: opt.step(); opt.zero_grad()
            notes["draws"].append(random.random())
        sched.step()
    whole = [p.full_tensor() if shard else p for p in model.parameters()]
    return [*torch.cat([p.flatten() for p in whole]).tolist(), len(notes["draws"]), run.step], notes["draws"]
"""


@pytest.mark.parametrize(
    ("options", "cut", "ranks"),
    [
        ("drop=0.3", 8, 2),
        ("drop=0.3", 6, 2),
        ("drop=0.3, workers=1", 9, 2),
        ("every=4", 9, 3),
        ("every=4, drop=0.3", 13, 2),
        ("", 14, 1),
        ("shard=True", 4, 3),
    ],
)
def test_the_weights_are_those_of_a_run_that_was_never_cut_off(nb, options, cut, ranks):
    nb.run(JOB)
    nb.run(f"%%ddp\nwhole = train('whole', {options})")
    assert "cut off" in nb.fail(f"%%ddp\ntrain('cut', {cut}, {options})").text
    nb.run("loaded = []")
    said = nb.run(f"%%ddp -n {ranks}\nresumed = train('cut', {options})").said
    assert said.count("resuming from") == 1 and f"at step {cut}" in said
    whole, resumed = nb.value("whole, resumed")
    assert resumed[0] == pytest.approx(whole[0], abs=1e-10)
    assert ranks != 2 or resumed[1] == whole[1]


def test_skipped_samples_are_not_loaded_and_a_finished_run_trains_no_more(nb):
    nb.run(JOB)
    nb.fail("train('a', 16)")
    nb.run("first = train('a')")
    assert nb.value("len(loaded)") == 44 - 4 * 8
    assert nb.value("train('a') == first, loaded") == (True, [])


def test_the_stop_button_saves_at_the_next_boundary(nb):
    nb.run(JOB)
    nb.run("%%ddp\nwhole = train('whole', drop=0.3)")
    nb.fail("%%ddp\ntrain('a', 2, drop=0.3, steps=None, stop=True)", interrupt_on="press now")
    assert "resuming from" in nb.run("%%ddp\nresumed = train('a', drop=0.3)").said
    assert nb.value("resumed == whole")


def test_another_model_is_refused_by_name_and_other_files_are_left(nb):
    (folder := nb.cwd / "a").mkdir()
    (folder / "checkpoint-00000001.pt").touch()
    nb.run(JOB + "train('a')")
    files = sorted(folder.iterdir())
    assert len(files) == 3 and files[0].name == "checkpoint-00000001.pt"
    assert "'model' it has 0.weight of shape (8, 4)" in nb.fail("%%ddp\ntrain('a', width=9)").text
    assert sorted(folder.iterdir()) == files
    assert torch.load(files[-1], weights_only=True)["objects"]["model"]["0.weight"].shape == (8, 4)


def test_a_disk_that_fills_leaves_the_last_checkpoint_whole(open_notebook):
    nb = open_notebook()
    nb.run(JOB + "whole = train('whole'); import resource; soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)")
    nb.fail("train('a', 5)")
    nb.run("nbddp._training.checkpoints.folder.wait(); get_ipython().history_manager.enabled = False")
    before = {file: file.read_bytes() for file in (nb.cwd / "a").iterdir()}
    limit = random.Random(0).randrange(1, min(map(len, before.values())))
    full = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, hard))\ntry: train('a')\n"
    assert (
        "could not be written" in nb.run(full + "finally: resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))").said
    )
    assert {file: file.read_bytes() for file in (nb.cwd / "a").iterdir()} == before
    assert nb.value("train('a') == whole")


KILLED = """
import os, random, signal, sys, threading, torch, nbddp
from torch.utils.data import DataLoader
torch.optim.SGD([torch.ones(1)])
for seed in range(13):
    if not (child := os.fork()):
        count = torch.zeros(500_000)
        batches = nbddp.prepare(DataLoader(range(20)))
        run = nbddp.checkpoint("a", {"count": count, "batches": batches}, steps=1, keep=1)
        assert count.unique().tolist() == [run.step]
        if seed == 12:
            print("reached", run.step, flush=True)
            os._exit(0)
        first = run.step
        for _ in run.epochs(10**6):
            for _ in batches:
                count += 1
                if run.step == first + 2:
                    threading.Timer(random.Random(seed).uniform(0, 0.05), os.kill, (os.getpid(), signal.SIGKILL)).start()
    print("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout.count(f"ended {-signal.SIGKILL}") == 12, done.stderr
    assert int(done.stdout.split("reached")[1].split()[0]) >= 12


def test_a_checkpoint_of_format_1_resumes(nb):
    shutil.copytree(Path(__file__).with_name("format_1"), nb.cwd / "stored")
    nb.run(JOB)
    said = nb.run("%%ddp\nresumed, whole = train('stored', every=4), train('whole', every=4)").said
    assert "at step 9" in said
    assert nb.value("resumed[0]") == pytest.approx(nb.value("whole[0]"), abs=1e-6)
