"""Scripts, magics and other launchers inside a cell."""

import pytest

SCRIPT = """
import argparse, sys, torch, torch.distributed as dist
from beside_the_script import Net

def report(): return args.lr

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(Net(1, 1, bias=False))
    net(torch.full((1,), dist.get_rank() + 1.0)).backward()
    dist.destroy_process_group()
    sys.exit(0)
"""


def test_a_script_runs_on_every_rank_and_leaves_its_variables(nb):
    (folder := nb.cwd / "my code").mkdir()
    (folder / "train.py").write_bytes(b"\xef\xbb\xbf" + SCRIPT.replace("\n", "\r\n").encode())
    (folder / "beside_the_script.py").write_text("import torch\nclass Net(torch.nn.Linear): pass")
    nb.run("lr = 0.25")
    assert nb.run("%%ddp\n%run 'my code/train.py' --lr $lr").said == ""
    assert nb.value("net.weight.grad.item(), type(net).__name__, report()") == (1.5, "Net", 0.25)
    assert nb.on_ranks("report(), sys.argv, '__file__' in vars()") == [(0.25, [""], False)] * 2


def test_a_module_and_a_script_that_reads_the_notebook(nb):
    (nb.cwd / "to_run").mkdir()
    (nb.cwd / "to_run/__init__.py").write_text("ONE = 1")
    (nb.cwd / "to_run/__main__.py").write_text("from . import ONE\ntotal = ONE")
    (nb.cwd / "more.py").write_text("total += extra")
    nb.run("extra = 2")
    nb.run("%%ddp\n%run -m to_run\n%run -i more")
    assert nb.value("total") == 3


def test_a_script_fails_stops_and_pauses_at_its_own_lines(nb):
    (nb.cwd / "bad.py").write_text("import nbddp\nkept = 1\nbreakpoint()\nnbddp.barrier()\nkept / 0")
    cell = nb.fail("%%ddp\n%run bad.py", answers=["p kept + 41", "c"])
    assert "42" in cell.text and "bad.py" in cell.text and "kept / 0" in cell.text and "running.py" not in cell.text
    (nb.cwd / "slow.py").write_text("import time\nbegun = True\nprint('begun')\ntime.sleep(600)")
    assert nb.fail("%%ddp\n%run slow.py", interrupt_on="[rank 0] begun").ename == "KeyboardInterrupt"
    assert nb.value("kept, begun") == (1, True)
    (nb.cwd / "leave.py").write_text("raise SystemExit(3)")
    assert "SystemExit" in nb.fail("%%ddp\n%run leave.py").text
    assert "no Python script 'missing.py'" in nb.fail("%%ddp\n%run missing.py").text


def test_env_and_cd_hold_in_the_notebook_too(nb):
    (nb.cwd / "inner").mkdir()
    nb.run("%%ddp\n%env GREETING=hello\n%cd inner\n%matplotlib inline")
    assert nb.value("os.environ['GREETING'], os.path.basename(os.getcwd())") == ("hello", "inner")


def test_timeit_runs_as_many_collectives_on_each_rank(nb):
    nb.run("def step():\n    dist.all_reduce(torch.ones(1), async_op=True); time.sleep(0.002 + 0.03 * nbddp.rank())")
    nb.run("%%ddp\ntiming = %timeit -o -q -r1 step()")
    assert nb.on_ranks("timing.loops") == [10, 10]


@pytest.mark.parametrize("cell", ["%prun -l 3 items.append(1)", "%%prun -l 3\nitems.append(1)"])
def test_prun_shows_a_profile(nb, cell):
    nb.run("items = []")
    assert "function calls" in nb.run(f"%%ddp\n{cell}").text
    assert nb.value("items") == [1]


def test_capture_keeps_output_displays_and_the_result(nb):
    cell = nb.run("%%ddp --quiet\n%%capture caught\nprint('of', rank); display('shown'); 5")
    assert cell.text == ""
    assert nb.on_ranks("caught.stdout, len(caught.outputs)") == [("of 0\n", 2), ("of 1\n", 2)]
    assert nb.value("caught.stdout") == "of 0\n"


def test_help_is_shown_once(nb):
    nb.run("def mine():\n    'What it does.'")
    assert nb.run("%%ddp\nmine?").text.count("What it does.") == 1


def test_spawn_runs_its_function_on_the_ranks_or_says_that_the_cell_is_the_launcher(nb):
    nb.run("""
        import torch.multiprocessing as mp
        seen = []
        def work(index, size):
            dist.init_process_group("gloo", rank=index, world_size=size)
            dist.all_reduce(total := torch.tensor(index + 1)); seen.append((index, total.item()))
    """)
    nb.run("%%ddp\nmp.spawn(work, args=(2,), nprocs=2)")
    assert nb.on_ranks("seen") == [[(0, 3)], [(1, 3)]]
    assert "this %%ddp cell is the launcher" in nb.fail("%%ddp\nmp.spawn(work, args=(3,), nprocs=3)").text


@pytest.mark.slow
def test_notebook_launcher_runs_its_function_on_the_ranks(nb):
    nb.run("from accelerate import Accelerator, notebook_launcher\nseen = []")
    nb.run("%%ddp\nnotebook_launcher(lambda n: seen.append((n, Accelerator().num_processes)), (5,), num_processes=2)")
    assert nb.value("seen") == [(5, 2)]
    assert "this %%ddp cell is the launcher" in nb.fail("%%ddp\nnotebook_launcher(print, num_processes=4)").text


def test_writing_a_script_reads_no_variable(nb):
    nb.run("%%ddp\na = rank")
    assert nb.run("%%writefile script.py\nprint(a)").notices == ""
    assert "differs by rank" in nb.run("%%time\nprint(a)").notices
