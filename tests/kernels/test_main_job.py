"""A `%%ddp` cell runs on every rank, in the notebook's world."""

import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest

TRAINING = """
    import copy
    class Net(nn.Module):
        def __init__(self):
            super().__init__(); self.layer = nn.Linear(3, 1)
        def forward(self, x): return self.layer(x) * SCALE
    def train(net, x):
        opt = torch.optim.Adam(net.parameters(), 0.1)
        for _ in range(5):
            opt.zero_grad(); (net(x) - 1).square().mean().backward(); opt.step()
    SCALE, model, x = 2, Net(), torch.randn(12, 3)
    alone = copy.deepcopy(model); train(alone, x)
"""


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_ddp_training_matches_one_process(nb, start_method):
    nb.run(f"%config DDPMagics.start_method = {start_method!r}")
    nb.run(TRAINING)
    nb.run("%%ddp\ntrain(DDP(model), x[rank::world_size])")
    assert nb.value("(model(x) - alone(x)).abs().max().item()") < 1e-5
    started_as = psutil.Process(nb.on_ranks("os.getpid()")[0]).cmdline()
    assert ("nbddp._rank.startup" in started_as) == (start_method == "spawn")


@pytest.mark.jupyter
def test_a_cell_runs_without_torch_in_the_kernel_and_leaves_nothing_at_a_restart(open_notebook):
    nb = open_notebook(imports=False)
    assert "[rank 1] 3" in nb.run("%%ddp\nprint(rank + world_size)").said
    assert nb.value("'torch' in __import__('sys').modules") is False
    before = nb.processes()
    nb.manager.restart_kernel()
    assert psutil.wait_procs(before, timeout=5)[1] == []


@pytest.mark.jupyter
def test_nothing_outlives_a_kernel_killed_in_the_middle_of_a_cell(open_notebook):
    nb = open_notebook()
    nb.run("persistent = DataLoader(range(9), num_workers=1, persistent_workers=True); list(persistent);")
    nb.run("%%ddp\nimport subprocess\nloose = subprocess.Popen(['sleep', '600'], start_new_session=True)")
    nb.run("%%ddp\nbatches = iter(DataLoader(range(99), num_workers=1))")
    folder = os.path.dirname(nb.value("nbddp._kernel.api.current.read_log(0).path"))
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    ours = [process for process in nb.processes() if "ipykernel_launcher" not in process.cmdline()]
    nb.client.execute("%%ddp\nimport ctypes; ctypes.PyDLL(None).sleep(600)")
    os.kill(nb.pid, signal.SIGKILL)
    assert len(ours) == 8 and not [
        p for p in psutil.wait_procs(ours, timeout=5)[1] if p.status() != psutil.STATUS_ZOMBIE
    ]
    assert not os.path.exists(folder)
    nb.survivors(after=10)  # the kernel's own loader worker takes its time


def test_only_loopback_is_listened_on_and_torchruns_variables_are_set(nb):
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR"
    assert nb.on_ranks(f"[os.environ[name] for name in {names.split()}]")[1] == ["1", "1", "2", "2", "0", "127.0.0.1"]
    listening = [c.laddr.ip for p in nb.processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening and set(listening) == {"127.0.0.1"}


def test_the_cores_are_divided(nb):
    nb.run("os.environ.pop('OMP_NUM_THREADS', None);")
    cores = nb.value("nbddp._resources.permitted_cores()")
    assert nb.on_ranks("torch.get_num_threads()") == [max(cores // 2, 1)] * 2
    nb.run("%ddp start -n 1")
    assert nb.on_ranks("torch.get_num_threads()") == [cores]


@pytest.mark.jupyter
def test_ranks_follow_the_directory_path_and_environment(nb):
    nb.run("%%ddp\npass")
    (nb.cwd / "lib").mkdir()
    (nb.cwd / "lib" / "late_module.py").write_text("VALUE = 4")
    nb.run("import sys; sys.path.append(os.path.abspath('lib')); os.chdir('lib'); os.environ['ONE'] = 'é'")
    look = "__import__('late_module').VALUE, os.path.basename(os.getcwd()), os.environ.get('ONE')"
    assert nb.on_ranks(look) == [(4, "lib", "é")] * 2
    nb.run("del os.environ['ONE']")
    assert nb.on_ranks(look) == [(4, "lib", None)] * 2


def test_a_variable_that_torch_reads_once_restarts_the_ranks(nb):
    nb.run("%%ddp\nmine = rank")
    nb.run("os.environ['OMP_NUM_THREADS'] = '2'")
    assert "OMP_NUM_THREADS changed" in nb.run("%%ddp\npass").notices
    assert nb.on_ranks("torch.get_num_threads(), mine") == [(2, 0), (2, 1)]


@pytest.mark.jupyter
def test_notebook_classes_work_as_in_a_script(nb):
    nb.run(
        "class Squares(torch.utils.data.Dataset):\n    def __len__(self): return 3\n    def __getitem__(self, n): return n * n"
    )
    nb.run("class Net(nn.Linear): pass\ndata, model = Squares(), Net(1, 1)")
    nb.run("%%ddp --on 0\ntorch.save(model, 'whole.pt')")
    assert nb.on_ranks("[int(v) for v in DataLoader(data, num_workers=1)]") == [[0, 1, 4]] * 2
    assert nb.on_ranks("[__import__('inspect').getsource(type(v)).split('(')[0] for v in (data, model)]")[1] == [
        "class Squares",
        "class Net",
    ]
    nb.run("%ddp restart")
    nb.run("%%ddp\nloaded = torch.load('whole.pt', weights_only=False)")
    assert nb.value("type(loaded) is Net")


@pytest.mark.jupyter
def test_only_what_the_cell_reads_is_pickled(nb):
    nb.run("""
        class Loud:
            def __reduce__(self): print("pickled"); return int, ()
        unread, f, item = Loud(), open(os.devnull), Loud()
    """)
    cell = nb.run("%%ddp\nwith open(os.devnull) as f: f.read()\n[item for item in range(2)];")
    assert cell.said == ""


@pytest.mark.jupyter
def test_tutorial_code_runs_again_and_again(nb):
    nb.run("from torch.distributed import init_process_group, destroy_process_group")
    for _ in range(2):
        nb.run("""
            %%ddp
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12355"
            init_process_group("gloo", rank=rank, world_size=world_size)
            total = torch.ones(1); dist.all_reduce(total)
            destroy_process_group()
        """)
    assert nb.value("total.item(), os.environ.get('MASTER_PORT')") == (2, None)
    assert "world_size=4" in nb.fail("%%ddp\ninit_process_group('gloo', rank=rank, world_size=4)").text


@pytest.mark.jupyter
def test_input_is_asked_once_for_all_ranks(nb):
    cell = nb.run("%%ddp\nwords = [input('word? ') for _ in range(2)]", answers=["a", "b"])
    assert cell.text.count("word? ") == 2 and nb.on_ranks("words") == [["a", "b"]] * 2
    assert "cannot take input" in nb.fail("%%ddp\ninput()").text


@pytest.mark.jupyter
def test_launch_in_a_notebook(nb):
    nb.run("seen = []\ndef job(a, b): seen.append(a); return torch.tensor(a * b * nbddp.rank())")
    assert nb.value("[int(t) for t in nbddp.launch(job, 2, kwargs={'b': 3}, nprocs=3)], seen") == ([0, 6, 12], [2])


def test_launch_at_the_python_prompt(tmp_path):
    typed = """
import nbddp
def job(): return 1 // (nbddp.rank() - 1)

try: nbddp.launch(job, devices="cpu")
except nbddp.RankError as error: print("failed:", error.rank, error.ranks, error.type_name, "in job" in error.traceback)

print(nbddp.launch(lambda: nbddp.world_size()))
"""
    done = subprocess.run([sys.executable, "-iq"], input=typed, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "failed: 1 [1] ZeroDivisionError True\n[2, 2]\n", done.stderr


@pytest.mark.jupyter
def test_compare_reports_and_keeps_nothing(nb):
    nb.run("""
        model, loader = nn.Linear(2, 1), DataLoader(torch.randn(10, 2), batch_size=4, shuffle=True)
        def train(net, batches):
            opt = torch.optim.SGD(net.parameters(), 0.1)
            for x in batches: opt.zero_grad(); net(x).square().mean().backward(); opt.step()
    """)
    nb.run("%%ddp\nmodel, loader, train; mine = rank")
    before = nb.value("model.weight.tolist(), torch.get_rng_state().sum().item()"), nb.on_ranks("os.getpid()")

    def difference(cell):
        return float(cell.said.split("Largest weight difference: ")[1].split()[0])

    right = nb.run("%%ddp --compare\nnet, batches = nbddp.prepare(model, loader); train(net, batches); mine = 9")
    assert difference(right) < 1e-6 and "10 on one rank; 10 on 2 ranks (rank 0: 5, rank 1: 5)" in right.said
    assert "Speed-up" in right.said and any("one rank" in html for html in right.displays("text/html"))
    assert difference(nb.run("%%ddp --compare\ntrain(DDP(model), [loader.dataset[rank:]])")) > 1e-4
    assert (nb.value("model.weight.tolist(), torch.get_rng_state().sum().item()"), nb.on_ranks("os.getpid()")) == before
    assert nb.on_ranks("model.weight.tolist(), mine") == [(before[0][0], 0), (before[0][0], 1)]
    assert nb.value("'net' in globals()") is False
